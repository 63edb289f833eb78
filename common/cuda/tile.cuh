// A matrix in shared memory with the 128-byte swizzle, as TMA writes it and tensor cores read it.
#pragma once

#include "common/cuda/copy.cuh"
#include "common/cuda/warp.cuh"

namespace pk::cuda {

constexpr int kSwizzleBytes = 128;
constexpr int kMmaRows = 16;  // The rows of a tensor-core fragment; its columns are 8.

// Columns come in slabs of 128 bytes. Within each 8 rows, a row's 16-byte chunks are permuted by
// XOR with its number, so that neither a row nor a column of chunks has a bank conflict.
template <typename T, int kRows, int kColumns>
struct alignas(8 * kSwizzleBytes) Tile {
  static constexpr int kElementBytes = sizeof(T), kSlabColumns = kSwizzleBytes / kElementBytes;
  static constexpr int kSlabs = ceil_div(kColumns, kSlabColumns);
  static constexpr int kSlabBytes = kRows * kSwizzleBytes;
  char slabs[kSlabs][kSlabBytes];

  __device__ static unsigned offset(unsigned row, unsigned column) {
    return column / kSlabColumns * kSlabBytes + row * kSwizzleBytes +
           (column % kSlabColumns * kElementBytes ^ row % 8 * 16);
  }

  // The offset moved by whole groups of 8 rows, and by columns whose bits its own column lacks.
  // With constant steps, most of this goes into the instruction's immediate.
  __device__ static unsigned moved(unsigned offset, unsigned rows, unsigned columns) {
    return (offset ^ columns % kSlabColumns * kElementBytes) + rows * kSwizzleBytes +
           columns / kSlabColumns * kSlabBytes;
  }

  __device__ char* at(unsigned offset) { return slabs[0] + offset; }
};

// Starts a block's cp.async copy of a matrix into a tile, with zeros beyond its rows and columns.
// row_address(row) gives a row, which must be dense and aligned to 16 bytes.
template <int kThreads, bool kHasPolicy = false, typename T, int kRows, int kColumns,
          typename RowAddress>
__device__ void copy_tile(Tile<T, kRows, kColumns>& tile, const RowAddress& row_address,
                          int64_t row_stride, int rows, int64_t columns, uint64_t policy = 0) {
  constexpr int kChunk = 16 / sizeof(T), kChunks = kColumns / kChunk;
  constexpr int kRowsAtOnce = kThreads / kChunks;
  const int row = threadIdx.x / kChunks, column = threadIdx.x % kChunks * kChunk;
  const int rows_left = column < columns ? rows - row : 0;
  const T* from = row_address(row) + column;
  const uint32_t start = kHasPolicy ? keep_in_register(shared_address(&tile)) : 0;
#pragma unroll
  for (int down = 0; down < kRows; down += kRowsAtOnce, from += kRowsAtOnce * row_stride) {
    const unsigned offset = tile.offset(row + down, column);
    kHasPolicy ? copy_async(start + offset, from, down < rows_left, policy)
               : copy_async<16>(tile.at(offset), from, down < rows_left);
  }
}

}  // namespace pk::cuda
