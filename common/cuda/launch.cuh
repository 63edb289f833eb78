// Checked launches, occupancy and dtype dispatch.
#pragma once

#include <cuda_runtime.h>

#include <climits>
#include <type_traits>

#include "common/cuda/warp.cuh"
#include "common/tensor.h"

namespace pk::cuda {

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

// A failure here gives 1 and resurfaces, with its cause, at the launch that follows.
inline int device_attribute(cudaDeviceAttr attribute) {
  int device = 0, value = 1;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&value, attribute, device);
  return value;
}

// Lets a kernel have what the grid asks for. The limit on shared memory is the most that fits, or
// host threads that launch different sizes could lower it under each other.
inline int permit(const void* kernel, const Grid& grid) {
  if (grid.shared_bytes > 40 << 10) {  // The default limit of 48 KB counts static memory too.
    cudaFuncAttributes compiled;
    PK_RETURN_IF_FAILED(cudaFuncGetAttributes(&compiled, kernel));
    const int most = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
    PK_RETURN_IF_FAILED(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                             most - compiled.sharedSizeBytes));
  }
#if PK_CLUSTERS
  if (grid.cluster > 8)
    return cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
#endif
  return PK_OK;
}

#if PK_CLUSTERS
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
#if PK_CLUSTERS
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
#if PK_CLUSTERS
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

inline int multiprocessor_count() { return device_attribute(cudaDevAttrMultiProcessorCount); }

// How many of a kernel's threads the GPU runs at once.
template <typename Kernel>
int64_t resident_threads(Kernel kernel, int block_threads) {
  int blocks = 1;
  cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, block_threads, 0);
  return int64_t{blocks} * block_threads * multiprocessor_count();
}

// Calls body(T{}) with the storage type of a float dtype that this build has.
template <typename Body>
int dispatch(int64_t dtype, const Body& body) {
  if constexpr (kHasBFloat16) {
    return dispatch_among<float, Half, BFloat16>(dtype, body);
  } else {
    return dispatch_among<float, Half>(dtype, body);
  }
}

__device__ inline int64_t global_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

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

}  // namespace pk::cuda
