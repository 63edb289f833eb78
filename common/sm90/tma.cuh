// The tensor memory accelerator (TMA): tensor maps on the host, and bulk copies, each of which one
// thread starts.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cute/arch/copy_sm90_tma.hpp>

#include "common/cuda/tile.cuh"

namespace pk::sm90 {

using cuda::Tile;
using CacheHint = cute::TMA::CacheHintSm90;

// Through the runtime, so that the library also loads where there is no driver.
inline auto* find_tensor_map_encoder() {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault);
#endif
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

struct Axis {
  int64_t size, stride;  // In elements.
};

// Describes a tensor for tiles of `tile_rows` rows. Its axes are the columns, which are dense, the
// rows, and then those that select a matrix. What lies beyond the tensor is read as zeros.
// With `fetches_pairs`, L2 fetches two neighbouring cache lines at a time.
template <typename T, int kRank>
int make_tensor_map(CUtensorMap& map, T* data, const Axis (&axes)[kRank], int tile_rows,
                    bool fetches_pairs = false) {
  static_assert(kRank >= 2 && kRank <= 5 && (sizeof(T) == 1 || sizeof(T) == 2 || sizeof(T) == 4));
  constexpr auto kType = std::is_same_v<T, Half>       ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16
                         : std::is_same_v<T, BFloat16> ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16
                         : sizeof(T) == 1              ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                         : sizeof(T) == 2              ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                       : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  static const auto encode = find_tensor_map_encoder();
  if (!encode) return cudaErrorSymbolNotFound;
  cuuint64_t sizes[kRank], strides[kRank];
  cuuint32_t box[kRank], steps[kRank];
  for (int i = 0; i < kRank; ++i) {
    sizes[i] = axes[i].size;
    strides[i] = axes[i].stride * sizeof(T);
    box[i] = steps[i] = 1;
  }
  box[0] = cuda::kSwizzleBytes / sizeof(T);
  box[1] = tile_rows;
  // The driver's error codes are the runtime's too.
  return encode(
      &map, kType, kRank, data, sizes, strides + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
      CU_TENSOR_MAP_SWIZZLE_128B,
      fetches_pairs ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

// `coordinates` are those of the tile's first element, in the order of the map's axes.
template <CacheHint kHint = CacheHint::EVICT_NORMAL, typename T, int kRows, int kColumns,
          typename... Coordinates>
__device__ void tma_load(Tile<T, kRows, kColumns>& tile, const CUtensorMap& map, uint64_t* barrier,
                         int column, Coordinates... coordinates) {
#pragma unroll
  for (int slab = 0; slab < tile.kSlabs; ++slab) {
    cute::SM90_TMA_LOAD::copy(&map, barrier, uint64_t(kHint), tile.slabs[slab],
                              column + slab * tile.kSlabColumns, coordinates...);
  }
}

// Starts a store of what lies within the tensor, and closes a batch of stores.
template <typename T, int kRows, int kColumns, typename... Coordinates>
__device__ void tma_store(Tile<T, kRows, kColumns>& tile, const CUtensorMap& map, int column,
                          Coordinates... coordinates) {
#pragma unroll
  for (int slab = 0; slab < tile.kSlabs; ++slab) {
    cute::SM90_TMA_STORE::copy(&map, tile.slabs[slab], column + slab * tile.kSlabColumns,
                               coordinates...);
  }
  cute::tma_store_arrive();
}

// Brings one slab to L2.
template <typename... Coordinates>
__device__ void tma_prefetch(const CUtensorMap& map, Coordinates... coordinates) {
  cute::SM90_TMA_LOAD::PREFETCH::copy(&map, coordinates...);
}

__device__ inline void bulk_load(void* shared, const void* global, int bytes, uint64_t* barrier) {
  cute::SM90_BULK_COPY_G2S::copy(global, barrier, shared, bytes);
}

__device__ inline void bulk_load(void* shared, const void* global, int bytes, uint64_t* barrier,
                                 uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4;" ::"r"(cuda::shared_address(shared)),
      "l"(global), "r"(bytes), "r"(cuda::shared_address(barrier)), "l"(policy)
      : "memory");
}

__device__ inline void bulk_prefetch(const void* global, int bytes, uint64_t policy) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(global),
               "r"(bytes), "l"(policy));
}

// Adds floats to global memory, and returns once shared memory has been read.
template <int kBytes>
__device__ void bulk_reduce_add(const float* global, const void* shared) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(global),
      "r"(cuda::shared_address(shared)), "n"(kBytes)
      : "memory");
  cute::tma_store_arrive();
  cute::tma_store_wait<0>();
}

// Orders this thread's bulk operations on global memory with its ordinary ones.
__device__ inline void fence_async_global() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

__device__ inline void wait_for_bulk_writes() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  fence_async_global();
}

}  // namespace pk::sm90
