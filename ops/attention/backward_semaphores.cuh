// The deterministic mode: blocks of keys add to a tile's dq in ascending order. A semaphore holds
// 1 + the block that added last. Jobs are taken in that order too, so a job waits only for ones
// that have started.
#pragma once

#include "ops/attention/backward_problem.cuh"

namespace pk::attention {

// 1 + the nearest earlier block that visits the tile, or 0. The whole warp must call.
__device__ inline int predecessor_of(const Problem& p, int plan, int block, int tile) {
  for (; block > 0; block -= kWarp) {
    const int earlier = block - 1 - threadIdx.x % kWarp;
    const bool visits = earlier >= 0 && !Ranges(p.block_plan(plan, earlier).skipped).contains(tile);
    if (const unsigned found = __ballot_sync(kAllLanes, visits)) return block + 1 - __ffs(found);
  }
  return 0;
}

__device__ inline int* semaphore_of(const Problem& p, int head_index, int tile, int reducer) {
  return p.semaphores + (int64_t{head_index} * p.tiles + tile) * kMostReducers + reducer;
}

__device__ inline void acquire(const int* semaphore, int predecessor) {
  int now;
  do {
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(now) : "l"(semaphore) : "memory");
  } while (now != predecessor);
}

__device__ inline void release(int* semaphore, int block) {
  asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(semaphore), "r"(block + 1) : "memory");
}

// Once every lane's additions are visible. The whole warp must call.
__device__ inline void release_after_warp(int* semaphore, int block) {
  __threadfence();
  __syncwarp();
  if (lane() == 0) release(semaphore, block);
}

}  // namespace pk::attention
