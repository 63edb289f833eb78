// Checked launches, dtype dispatch, and two small kernels that every family uses.
#pragma once

#include <cuda_runtime.h>

#include <climits>
#include <type_traits>

#include "common/tensor.h"

namespace pk::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffff;
constexpr bool kHasBFloat16 = PK_NEWEST_SM >= 80;

struct Grid {
  int64_t blocks;
  dim3 threads;
  size_t shared_bytes = 0;
};

// Keeps a launch's arguments from taking part in template deduction.
template <typename T>
using Exactly = typename std::common_type<T>::type;

template <typename... Args>
int launch(void (*kernel)(Args...), Grid grid, const pk_launch* context, Exactly<Args>... args) {
  if (grid.blocks == 0) return PK_OK;
  if (grid.blocks > INT_MAX) return cudaErrorInvalidConfiguration;
  if (grid.shared_bytes > 48 << 10) {
    PK_RETURN_IF_FAILED(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                             grid.shared_bytes));
  }
  void* arguments[] = {&args...};
  return cudaLaunchKernel(kernel, dim3(grid.blocks), grid.threads, arguments, grid.shared_bytes,
                          static_cast<cudaStream_t>(context->stream));
}

// A failure here gives 1 and resurfaces, with its cause, at the launch that follows.
inline int multiprocessor_count() {
  int device = 0, count = 1;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device);
  return count;
}

// Calls body(T{}) with the storage type of a float dtype.
template <typename Body>
int dispatch(int64_t dtype, const Body& body) {
  if (dtype == PK_FLOAT32) return body(float{});
  if (dtype == PK_FLOAT16) return body(Half{});
  if constexpr (kHasBFloat16) {
    if (dtype == PK_BFLOAT16) return body(BFloat16{});
  }
  return PK_UNSUPPORTED_DTYPE;
}

__device__ inline int64_t global_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

// The sum over each aligned group of `lanes` lanes, a power of two. The whole warp must call.
__device__ inline float sum_lanes(float value, int lanes = kWarp) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    if (distance < lanes) value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

template <typename Body>
__global__ void for_each_kernel(int64_t count, Body body) {
  if (global_thread() < count) body(global_thread());
}

// Calls body(index) on one thread for each index below `count`.
template <typename Body>
int for_each(int64_t count, const pk_launch* context, const Body& body) {
  constexpr int kThreads = 128;
  return launch(for_each_kernel<Body>, {ceil_div(count, kThreads), kThreads}, context, count, body);
}

constexpr int kSumThreads = 256;

// A block owns blockDim.x columns; the blockDim.y threads of a column take its rows in turn.
template <typename Store>
__global__ void sum_columns_kernel(const float* matrix, int64_t rows, int64_t columns,
                                   Store store) {
  __shared__ float sums[kSumThreads];
  const int64_t column = global_thread();
  float sum = 0;
  if (column < columns) {
#pragma unroll 8
    for (int64_t row = threadIdx.y; row < rows; row += blockDim.y) {
      sum += matrix[row * columns + column];
    }
  }
  sums[threadIdx.y * blockDim.x + threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || column >= columns) return;
  for (int row = 1; row < blockDim.y; ++row) sum += sums[row * blockDim.x + threadIdx.x];
  store(column, sum);
}

// Calls store(column, sum) with the sum of each column of a dense matrix, added in a fixed order.
template <typename Store>
int sum_columns(const float* matrix, int64_t rows, int64_t columns, const pk_launch* context,
                const Store& store) {
  int per_column = 1;  // Up to 32, which leaves a block one 32-byte sector of each row.
  while (per_column < 32 && per_column * 16 < rows) per_column *= 2;
  const dim3 block(kSumThreads / per_column, per_column);
  return launch(sum_columns_kernel<Store>, {ceil_div(columns, block.x), block}, context, matrix,
                rows, columns, store);
}

}  // namespace pk::cuda
