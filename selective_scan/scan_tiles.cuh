// Moves tiles of (batch, channel, step) tensors between global memory, shared memory and the
// threads that do the elementwise work.
//
// In that work lane 4g + q of a warp owns channel g of the warp's eight, and steps 2q and 2q + 1
// of each octet. This is the layout of ldmatrix, which can also transpose.
#pragma once

#include "common/cuda/copy.cuh"
#include "selective_scan/scan_pass.cuh"

#define FOR_OWN_STEPS(i) _Pragma("unroll") for (int i = 0; i < kOwnSteps; ++i)

namespace pk::scan {

using cuda::at_byte;

constexpr int kOwnSteps = 2 * kTileOctets;
using OwnValues = float[kOwnSteps];

__device__ inline unsigned own_channel() { return threadIdx.x / kChannelLanes; }
__device__ inline unsigned own_pair() { return threadIdx.x % kChannelLanes; }
__device__ inline int own_step(int i) { return i / 2 * kOctetSteps + 2 * own_pair() + i % 2; }

template <typename T>
__device__ T load_and_fetch_line(const void* global) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(T) == 2) {
    T value;
    asm volatile("ld.global.L2::256B.b16 %0, [%1];" : "=h"(value.bits) : "l"(global));
    return value;
  }
#endif
  return *static_cast<const T*>(global);
}

__device__ inline void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  __syncthreads();
}

// One float for each channel and step of a tile. Each warp touches only its own channels.
class StepValues {
 public:
  // Byte offsets: of a channel's first quad, and of one pair of steps of its first octet.
  __device__ static unsigned quad_offset(unsigned channel) { return channel * sizeof(Four<float>); }
  __device__ static unsigned pair_offset(unsigned channel, unsigned pair) {
    return quad_offset(channel) + pair / 2 * sizeof(Row) + pair % 2 * sizeof(float2);
  }

  __device__ Four<float>& quad(int index, unsigned offset) {
    return at_byte<Four<float>>(rows_[index], offset);
  }
  __device__ float2& pair(int octet, unsigned offset) {
    return at_byte<float2>(rows_[2 * octet], offset);
  }

  __device__ void write(unsigned offset, const OwnValues& values) {
#pragma unroll
    for (int octet = 0; octet < kTileOctets; ++octet)
      pair(octet, offset) = {values[2 * octet], values[2 * octet + 1]};
  }

  __device__ void read(unsigned offset, OwnValues& values) {
#pragma unroll
    for (int octet = 0; octet < kTileOctets; ++octet) {
      const float2 both = pair(octet, offset);
      values[2 * octet] = both.x, values[2 * octet + 1] = both.y;
    }
  }

 private:
  using Row = Four<float>[kStripChannels + 4];  // Padded against bank conflicts.
  Row rows_[kTileQuads];
};

// A tile of one tensor, oriented as in memory.
template <typename T>
struct alignas(128) TileBuffer {
  static_assert(kStripChannels == kTileSteps);
  static constexpr int kSide = kTileSteps, kVector = 16 / sizeof(T), kRowVectors = kSide / kVector;

  // A row's vectors are permuted so that one column of eight rows spreads over all banks.
  __device__ static unsigned offset(unsigned row, unsigned column) {
    return sizeof(T) * (row * kSide + (column ^ row * kRowVectors / 8 % kRowVectors * kVector));
  }

  __device__ T& at(unsigned row, unsigned column) {
    return at_byte<T>(elements, offset(row, column));
  }

  T elements[kSide * kSide];
};

// Copies one tile of each tensor element by element: any strides, and any part of a tile, the rest
// of which is loaded as zero. Not inlined: its addresses would crowd the recurrence out of its
// registers. `tensors` lie in shared memory and start at the strip.
template <bool kLoad, typename T, TensorId... kIds>
__device__ __noinline__ void copy_elements(const Tiled* tensors, TileBuffer<T>* buffers, int tile,
                                           int channels, int steps) {
  constexpr int kCount = sizeof...(kIds), kEach = kTileSteps / kWarps;
  constexpr TensorId ids[] = {kIds...};
  __builtin_assume(__isShared(tensors));
  __builtin_assume(__isShared(buffers));
  const int first = threadIdx.x / kTileSteps * kEach, column = threadIdx.x % kTileSteps;
  T values[kCount][kEach] = {};  // All loads are issued before the first is waited for.
#pragma unroll
  for (int k = 0; k < kCount; ++k) {
    const Tiled& tensor = tensors[ids[k]];
    const bool last = tensor.channel_last;
    const int channel = last ? column : first, step = last ? first : column;
    const bool exists = tensor.present && channel < channels && step < steps;
    const int count = exists ? (last ? steps : channels) - first : 0;
    const int64_t row_bytes = sizeof(T) * (last ? tensor.step_stride : tensor.channel_stride);
    auto* global =
        reinterpret_cast<char*>(static_cast<T*>(tensor.data) + channel * tensor.channel_stride +
                                (int64_t{tile} * kTileSteps + step) * tensor.step_stride);
    __builtin_assume(__isGlobal(global));
#pragma unroll
    for (int i = 0; i < kEach; ++i, global += row_bytes) {
      if (kLoad && i < count) values[k][i] = load_and_fetch_line<T>(global);
      if (!kLoad && i < count) *reinterpret_cast<T*>(global) = buffers[k].at(first + i, column);
    }
  }
#pragma unroll
  for (int k = 0; k < kCount && kLoad; ++k) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) buffers[k].at(first + i, column) = values[k][i];
  }
}

// One thread's access to tile buffers.
template <typename T>
class TileAccess {
  using Buffer = TileBuffer<T>;
  static constexpr int kRowsAtOnce = kThreads / Buffer::kRowVectors;

 public:
  __device__ TileAccess()
      : row_(cuda::keep_in_register(threadIdx.x / Buffer::kRowVectors)),
        column_bytes_(cuda::keep_in_register(threadIdx.x % Buffer::kRowVectors * 16)),
        vector_(cuda::keep_in_register(Buffer::offset(row_, column_bytes_ / sizeof(T)))) {
    // Each lane names one row of four 8 x 8 matrices, one matrix for each octet.
    const unsigned lane = threadIdx.x % cuda::kWarp, channel = threadIdx.x / cuda::kWarp * 8;
    matrix_row_[0] = cuda::keep_in_register(Buffer::offset(channel + lane % 8, lane / 8 * 8));
    matrix_row_[1] = cuda::keep_in_register(Buffer::offset(lane, channel));
  }

  __device__ void read(Buffer& buffer, const Tiled& tensor, OwnValues& values) const {
#if __CUDA_ARCH__ >= 750
    if constexpr (sizeof(T) == 2) {
      cuda::Pack<T, kOwnSteps> pack;
      auto& w = pack.words;
      asm volatile(
          "{ .reg .pred last; setp.ne.u32 last, %6, 0;\n"
          "@!last ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];\n"
          "@last ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%5]; }"
          : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
          : "r"(matrix_row(buffer, 0)), "r"(matrix_row(buffer, 1)), "r"(tensor.channel_last)
          : "memory");
      return pack.unpack(values);
    }
#endif
    FOR_OWN_STEPS(i) values[i] = to_float(own(buffer, tensor, i));
  }

  __device__ void write(Buffer& buffer, const Tiled& tensor, const OwnValues& values) const {
    const auto pack = cuda::Pack<T, kOwnSteps>::rounded(values);
    __syncwarp();
#if __CUDA_ARCH__ >= 900
    if constexpr (sizeof(T) == 2) {
      const auto& w = pack.words;
      asm volatile(
          "{ .reg .pred last; setp.ne.u32 last, %6, 0;\n"
          "@!last stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};\n"
          "@last stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%5], {%0, %1, %2, %3}; }" ::"r"(
              w[0]),
          "r"(w[1]), "r"(w[2]), "r"(w[3]), "r"(matrix_row(buffer, 0)), "r"(matrix_row(buffer, 1)),
          "r"(tensor.channel_last)
          : "memory");
      return;
    }
#endif
    FOR_OWN_STEPS(i) own(buffer, tensor, i) = pack.element(i);
  }

  // A whole tile, if Pass::vectors; `origin` is the strip's first element.
  template <bool kLoad>
  __device__ void copy_vectors(Buffer& buffer, const Tiled& tensor, void* origin, int tile) const {
    char* corner = static_cast<char*>(origin) + int64_t{tile} * tensor.tile_bytes;
#pragma unroll
    for (int first = 0; first < Buffer::kSide; first += kRowsAtOnce) {
      auto* shared = &at_byte<uint4>(buffer.elements + first * Buffer::kSide, vector_);
      auto* global =
          reinterpret_cast<uint4*>(corner + int((first + row_) * tensor.row_bytes + column_bytes_));
      __builtin_assume(__isGlobal(global));
      if (kLoad) cuda::copy_async<16>(shared, global);
      if (!kLoad) *global = *shared;
    }
  }

 private:
  __device__ static T& own(Buffer& buffer, const Tiled& tensor, int i) {
    return tensor.channel_last ? buffer.at(own_step(i), own_channel())
                               : buffer.at(own_channel(), own_step(i));
  }

  __device__ uint32_t matrix_row(Buffer& buffer, int channel_last) const {
    return cuda::shared_address(buffer.elements) + matrix_row_[channel_last];
  }

  const unsigned row_, column_bytes_, vector_;
  unsigned matrix_row_[2];
};

}  // namespace pk::scan
