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
  int cluster = 1;  // Consecutive blocks that share a cluster; more than 1 needs sm_90.
};

// Keeps a launch's arguments from taking part in template deduction.
template <typename T>
using Exactly = typename std::common_type<T>::type;

// Lets a kernel have what the grid asks for.
inline int permit(const void* kernel, const Grid& grid) {
  if (grid.shared_bytes > 40 << 10) {  // The default limit of 48 KB counts static memory too.
    PK_RETURN_IF_FAILED(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                             grid.shared_bytes));
  }
#if PK_NEWEST_SM >= 90
  if (grid.cluster > 8)
    return cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
#endif
  return PK_OK;
}

#if PK_NEWEST_SM >= 90
template <typename Body>
int with_cluster_config(const Grid& grid, cudaStream_t stream, const Body& body) {
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  const cudaLaunchConfig_t config{
      dim3(grid.blocks), grid.threads, grid.shared_bytes, stream, &cluster, 1};
  return body(&config);
}
#endif

template <typename... Args>
int launch(void (*typed_kernel)(Args...), Grid grid, const pk_launch* context,
           Exactly<Args>... args) {
  if (grid.blocks == 0) return PK_OK;
  if (grid.blocks > INT_MAX) return cudaErrorInvalidConfiguration;
  const auto* kernel = reinterpret_cast<const void*>(typed_kernel);
  const auto stream = static_cast<cudaStream_t>(context->stream);
  void* arguments[] = {&args...};
  PK_RETURN_IF_FAILED(permit(kernel, grid));
#if PK_NEWEST_SM >= 90
  if (grid.cluster > 1) {
    return with_cluster_config(
        grid, stream, [&](auto* config) { return cudaLaunchKernelExC(config, kernel, arguments); });
  }
#endif
  return cudaLaunchKernel(kernel, dim3(grid.blocks), grid.threads, arguments, grid.shared_bytes,
                          stream);
}

// How many of the grid's clusters run at once; 0 if the GPU or the compiled kernel has no clusters.
template <typename Kernel>
int resident_clusters(Kernel typed_kernel, const Grid& grid) {
  int clusters = 0;
#if PK_NEWEST_SM >= 90
  const auto* kernel = reinterpret_cast<const void*>(typed_kernel);
  const auto query = [&](auto* config) {
    return cudaOccupancyMaxActiveClusters(&clusters, kernel, config);
  };
  cudaFuncAttributes compiled{};
  cudaFuncGetAttributes(&compiled, kernel);
  if (compiled.ptxVersion >= 90 &&
      (permit(kernel, grid) || with_cluster_config(grid, nullptr, query))) {
    cudaGetLastError();  // Some GPUs refuse large clusters, and the caller has another way.
    return 0;
  }
#endif
  return clusters;
}

// A failure here gives 1 and resurfaces, with its cause, at the launch that follows.
inline int device_attribute(cudaDeviceAttr attribute) {
  int device = 0, value = 1;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&value, attribute, device);
  return value;
}

inline int multiprocessor_count() { return device_attribute(cudaDevAttrMultiProcessorCount); }

// How many of a kernel's threads the GPU runs at once.
template <typename Kernel>
int64_t resident_threads(Kernel kernel, int block_threads) {
  int blocks = 1;
  cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, block_threads, 0);
  return int64_t{blocks} * block_threads * multiprocessor_count();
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

constexpr int kSumThreads = 256, kSumRows = 8, kSumBlocks = 64;

// A block owns blockDim.x packs of kCount columns; the blockDim.y threads of a pack take its rows
// in turn.
template <int kCount, typename Store>
__global__ __launch_bounds__(kSumThreads) void sum_columns_kernel(const float* matrix, int64_t rows,
                                                                  int64_t columns, Store store) {
  struct alignas(4 * kCount) Sums {
    float values[kCount];
  };
  __shared__ Sums staged[kSumThreads];
  Sums own{};
  const int64_t first = global_thread() * kCount;
  for (int64_t row = threadIdx.y; row < rows && first < columns; row += kSumRows * blockDim.y) {
    Sums loaded[kSumRows] = {};
#pragma unroll
    for (int k = 0; k < kSumRows; ++k) {
      if (row + k * blockDim.y < rows)
        loaded[k] =
            *reinterpret_cast<const Sums*>(matrix + (row + k * blockDim.y) * columns + first);
    }
#pragma unroll
    for (int i = 0; i < kSumRows * kCount; ++i)
      own.values[i % kCount] += loaded[i / kCount].values[i % kCount];
  }
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, block_columns = blockDim.x * kCount;
  staged[thread] = own;
  __syncthreads();
  for (int index = thread; index < block_columns; index += kSumThreads) {
    const int64_t column = int64_t{blockIdx.x} * block_columns + index;
    if (column >= columns) return;
    float sum = 0;
#pragma unroll 8
    for (int row = 0; row < blockDim.y; ++row)
      sum += reinterpret_cast<float*>(staged)[row * block_columns + index];
    store(column, sum);
  }
}

// Calls store(column, sum) with the sum of each column of a dense matrix, added in a fixed order.
// The time is mostly latency, so a thread gets no more rows than it can load at once, and fewer if
// that leaves too few blocks.
template <typename Store>
int sum_columns(const float* matrix, int64_t rows, int64_t columns, const pk_launch* context,
                const Store& store) {
  const bool packs = columns % 4 == 0;
  const int64_t wide = ceil_div(columns, packs ? 4 : 1);
  int per_column = 1;
  while (per_column < (packs ? 64 : 32) && per_column < rows &&
         (per_column * kSumRows < rows || wide * per_column < kSumThreads * kSumBlocks)) {
    per_column *= 2;
  }
  const dim3 block(kSumThreads / per_column, per_column);
  return launch(packs ? sum_columns_kernel<4, Store> : sum_columns_kernel<1, Store>,
                {ceil_div(wide, block.x), block}, context, matrix, rows, columns, store);
}

}  // namespace pk::cuda
