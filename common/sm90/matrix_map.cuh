// TMA for any matrix of one shape and row stride, wherever it lies.
//
// Two more axes spell out a matrix's distance from the described one, modulo 2^64. A matrix can
// also be made to end early: it is then placed so that its last wanted row is the map's last.
#pragma once

#include "common/sm90/tma.cuh"

namespace pk::sm90 {

// Coordinates of a matrix's first row.
struct Origin {
  int row, low, high;
};

__device__ inline Origin uniform(Origin origin) {
  return {cuda::uniform(origin.row), cuda::uniform(origin.low), cuda::uniform(origin.high)};
}

class MatrixMap {
 public:
  // `data` must be a real matrix, since TMA touches it for each zero that it fills in.
  template <typename T>
  int describe(T* data, int64_t rows, int64_t columns, int64_t row_stride, int tile_rows) {
    constexpr int64_t kChunk = kChunkBytes / sizeof(T);
    data_ = data, rows_ = rows, row_bytes_ = row_stride * sizeof(T);
    const Axis axes[] = {
        {columns, 1}, {rows, row_stride}, {kDigits, kChunk}, {kDigits, kDigits * kChunk}};
    return make_tensor_map(map_, data, axes, tile_rows);
  }

  // Another matrix, aligned to 16 bytes.
  __device__ Origin at(const void* data) const {
    return moved(0, static_cast<const char*>(data) - static_cast<const char*>(data_));
  }

  // The described matrix, up to that row.
  __device__ Origin ending_at(int end) const {
    return moved(rows_ - end, (end - rows_) * row_bytes_);
  }

  // One slab. With `to_pair` it arrives in both blocks of the cluster, on each one's barrier.
  __device__ void load(void* slab, uint64_t* barrier, Origin origin, int row, int column,
                       bool to_pair = false) const {
    constexpr auto kHint = uint64_t(CacheHint::EVICT_NORMAL);
    if (to_pair) {
      cute::SM90_TMA_LOAD_MULTICAST::copy(&map_, barrier, 3, kHint, slab, column, origin.row + row,
                                          origin.low, origin.high);
    } else {
      cute::SM90_TMA_LOAD::copy(&map_, barrier, kHint, slab, column, origin.row + row, origin.low,
                                origin.high);
    }
  }

  template <typename From>
  __device__ void store(From& tile, Origin origin, int row, int column) const {
    tma_store(tile, map_, column, origin.row + row, origin.low, origin.high);
  }

  // Adds one slab to the matrix, in the type with which that was described.
  __device__ void add(const void* slab, Origin origin, int row, int column) const {
    cute::SM90_TMA_REDUCE_ADD::copy(&map_, slab, column, origin.row + row, origin.low, origin.high);
    cute::tma_store_arrive();
  }

 private:
  static constexpr int64_t kChunkBytes = 16, kDigits = 1 << 30;  // 16 * 2^30 * 2^30 = 2^64

  __device__ static Origin moved(int row, uint64_t bytes) {
    return {row, int(bytes / kChunkBytes % kDigits), int(bytes / kChunkBytes / kDigits)};
  }

  CUtensorMap map_;
  const void* data_;
  int64_t row_bytes_;
  int rows_;
};

}  // namespace pk::sm90
