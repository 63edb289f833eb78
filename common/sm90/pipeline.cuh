// Synchronisation between the warps of a warp-specialised kernel.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>

#include "common/cuda/warp.cuh"

namespace pk::sm90 {

constexpr int kWarpgroupWarps = 4, kWarpgroupThreads = kWarpgroupWarps * cuda::kWarp;

// Barrier 0 is the thread block's.
__device__ inline void sync_warpgroup(int warpgroup) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + warpgroup), "n"(kWarpgroupThreads) : "memory");
}

// A cluster's barrier that publishes no writes.
__device__ inline void meet_cluster() {
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
}

// An mbarrier pipeline: a ring of kStages buffers that producers fill and consumers empty. Use n
// is of buffer n % kStages, in phase n / kStages.
template <int kStages>
class Pipeline {
  using Barrier = cutlass::arch::ClusterTransactionBarrier;

 public:
  // The arrivals that fill a buffer, and those that empty it.
  __device__ void init(int producers, int consumers) {
    for (int i = 0; i < kStages; ++i) full_[i].init(producers), empty_[i].init(consumers);
  }

  // Waits for the consumers of the phase before; a fresh barrier lets the first phase through.
  __device__ void producer_acquire(unsigned use) {
    empty_[use % kStages].wait(~(use / kStages) % 2);
  }
  __device__ void consumer_wait(unsigned use) { full_[use % kStages].wait(use / kStages % 2); }

  // A whole warp calls each of these, and arrives once.
  __device__ void producer_commit(unsigned use) { arrive(full_[use % kStages]); }
  __device__ void consumer_release(unsigned use) { arrive(empty_[use % kStages]); }

  // One thread calls each of these. The first returns the barrier that its copies must complete on.
  __device__ uint64_t* producer_expect(unsigned use, int bytes) {
    full_[use % kStages].arrive_and_expect_tx(bytes);
    return reinterpret_cast<uint64_t*>(&full_[use % kStages]);
  }
  __device__ void consumer_release_by_thread(unsigned use) { empty_[use % kStages].arrive(); }

  // A whole warp arrives once in each block of a cluster of two.
  __device__ void consumer_release_in_pair(unsigned use) {
    __syncwarp();
    empty_[use % kStages].arrive(cuda::lane(), cuda::lane() < 2);
  }

  // This thread arrives once its cp.async copies have.
  __device__ void producer_commit_copies(unsigned use) {
    cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(&full_[use % kStages]));
  }

 private:
  __device__ static void arrive(Barrier& barrier) {
    __syncwarp();
    if (cuda::lane() == 0) barrier.arrive();
  }

  Barrier full_[kStages], empty_[kStages];
};

// Warpgroups run a section of their code in turn, each waiting on the named barrier of its number.
template <int kWarpgroups>
struct RoundRobin {
  __device__ static void wait(int warpgroup) {
    cutlass::arch::NamedBarrier::sync(2 * kWarpgroupThreads, warpgroup);
  }
  __device__ static void pass(int warpgroup) {
    const int next = kWarpgroups == 2 ? 1 - warpgroup : (warpgroup + 1) % kWarpgroups;
    cutlass::arch::NamedBarrier::arrive(2 * kWarpgroupThreads, next);
  }
};

// What one warpgroup wrote to shared memory before `pass` is visible to the other's wgmma after
// `wait`.
struct PingPong : RoundRobin<2> {
  __device__ static void pass(int warpgroup) {
    cutlass::arch::fence_view_async_shared();
    RoundRobin::pass(warpgroup);
  }
};

}  // namespace pk::sm90
