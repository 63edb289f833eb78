// Copies from global to shared memory: asynchronous from sm_80, and plain before.
#pragma once

#include "common/cuda/pack.cuh"

namespace pk::cuda {

template <typename T>
__device__ T& at_byte(void* base, unsigned offset) {
  return *reinterpret_cast<T*>(static_cast<char*>(base) + offset);
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// Also brings the rest of the cache line to L2. Unless `wanted`, reads nothing and writes zeros.
template <int kBytes>
__device__ void copy_async(void* shared, const void* global, bool wanted = true) {
#if __CUDA_ARCH__ >= 800
  const uint32_t to = shared_address(shared), ignored = !wanted;
  if constexpr (kBytes == 16) {
    asm volatile(
        "{ .reg .pred zero; setp.ne.u32 zero, %2, 0;\n"
        "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, zero; }" ::"r"(to),
        "l"(global), "r"(ignored)
        : "memory");
  } else {
    asm volatile(
        "{ .reg .pred zero; setp.ne.u32 zero, %3, 0;\n"
        "cp.async.ca.shared.global.L2::128B [%0], [%1], %2, zero; }" ::"r"(to),
        "l"(global), "n"(kBytes), "r"(ignored)
        : "memory");
  }
#else
  using Words = Pack<float, kBytes / 4>;
  *static_cast<Words*>(shared) = wanted ? *static_cast<const Words*>(global) : Words{};
#endif
}

// How L2 treats what is read: such data may displace each other before anything else.
__device__ inline uint64_t cache_policy(bool evicts_first) {
  uint64_t first = 0, normal = 0;
#if __CUDA_ARCH__ >= 800
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
#endif
  return evicts_first ? first : normal;
}

// `copy_async<16>` with a policy, from sm_80. If ptxas sees a warp-uniform term in `shared`, it
// emits an illegal instruction: hide that with `keep_in_register`.
__device__ inline void copy_async(uint32_t shared, const void* global, bool wanted,
                                  uint64_t policy) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "{ .reg .pred zero; setp.ne.u32 zero, %2, 0;\n"
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, zero, %3; }" ::"r"(shared),
      "l"(global), "r"(uint32_t{!wanted}), "l"(policy)
      : "memory");
#endif
}

// Closes a batch of this thread's copies.
__device__ inline void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's batches but the newest kPending.
template <int kPending>
__device__ void wait_for_batches() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

}  // namespace pk::cuda
