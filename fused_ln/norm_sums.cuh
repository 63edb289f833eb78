// Sums over the threads of a line, which may be part of a warp, several warps or a cluster.
#pragma once

#include "common/cuda/copy.cuh"
#include "common/cuda/reduce.cuh"
#include "fused_ln/norm_access.cuh"

namespace pk::norm {

constexpr int kLargestCluster = 16;

// Sums over the blocks of a cluster. Each block sends its values into the shared memory of all. A
// cluster barrier would also wait for earlier stores, and empty L1.
template <int kCount>
class ClusterSum {
 public:
  __device__ explicit ClusterSum(int blocks) : blocks_(blocks) {
#if PK_CLUSTERS && __CUDA_ARCH__ >= 900
    if (blocks_ == 1) return;
    if (threadIdx.x == 0) {
      asm volatile(
          "mbarrier.init.shared.b64 [%0], 1; mbarrier.init.shared.b64 [%1], 1;\n"
          "fence.mbarrier_init.release.cluster;" ::"r"(shared_address(&inbox(0).arrived)),
          "r"(shared_address(&inbox(1).arrived))
          : "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
  }

  // The block must pass a barrier between calls, which are numbered from 0.
  __device__ void operator()(float (&values)[kCount], unsigned call) const {
#if PK_CLUSTERS && __CUDA_ARCH__ >= 900
    if (blocks_ == 1) return;
    Inbox& own = inbox(call & 1);
    const uint32_t barrier = shared_address(&own.arrived);
    if (call == 0) asm volatile("barrier.cluster.wait;" ::: "memory");  // All inboxes are ready.
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier),
                   "r"(blocks_ * kCount * 4)
                   : "memory");
    }
    if (threadIdx.x < blocks_) {
      FOR_EACH(i, kCount) {
        asm volatile(
            "{ .reg .b32 to, barrier;\n"
            "mapa.shared::cluster.u32 to, %0, %3; mapa.shared::cluster.u32 barrier, %1, %3;\n"
            "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %2, [barrier]; }" ::
                "r"(shared_address(&own.values[i][blockIdx.x & (blocks_ - 1)])),
            "r"(barrier), "r"(__float_as_uint(values[i])), "r"(threadIdx.x)
            : "memory");
      }
    }
    for (unsigned arrived = 0; !arrived;) {
      asm volatile(
          "{ .reg .pred done; mbarrier.try_wait.parity.shared.b64 done, [%1], %2; selp.u32 %0, 1, "
          "0, done; }"
          : "=r"(arrived)
          : "r"(barrier), "r"(call >> 1 & 1)
          : "memory");
    }
    const int lane = threadIdx.x % kLargestCluster;
    FOR_EACH(i, kCount)
    values[i] = sum_lanes(lane < blocks_ ? own.values[i][lane] : 0.f, kLargestCluster);
#endif
  }

 private:
  struct Inbox {
    uint64_t arrived;
    float values[kCount][kLargestCluster];
  };

  // A block can be one call ahead of another, and no more.
  __device__ static Inbox& inbox(unsigned index) {
    __shared__ Inbox inboxes[2];
    return inboxes[index];
  }

  const int blocks_;
};

// For lines of up to a warp.
template <int kCount>
__device__ void sum_within_warp(float (&values)[kCount]) {
#pragma unroll 1
  for (int distance = blockDim.x / 2; distance > 0; distance /= 2) {
    FOR_EACH(i, kCount) values[i] += __shfl_xor_sync(kAllLanes, values[i], distance);
  }
}

// threadIdx.x runs along a line. The whole block, or cluster, must construct this and call it.
template <int kCount>
class LineSum {
  static constexpr int kLanes = kWarp / kCount;  // For each value; also the most warps in a line.

 public:
  __device__ explicit LineSum(int cluster = 1) : cluster_sum_(cluster) {}

  __device__ void operator()(float (&values)[kCount]) {
    if (blockDim.x < kWarp) return sum_within_warp(values);
    // With two values, each half of the warp goes on with one.
    const bool upper = threadIdx.x & kLanes;
    float sum = values[0];
    if constexpr (kCount == 2)
      sum = (upper ? values[1] : values[0]) +
            __shfl_xor_sync(kAllLanes, upper ? values[0] : values[1], kLanes);
    sum = sum_lanes(sum, kLanes);
    if (blockDim.x > kWarp) {
      // Calls alternate between two buffers, which saves a barrier before each reuse.
      __shared__ float warp_sums[2][kCount][kWarp];
      const unsigned warps = blockDim.x / kWarp, lane = threadIdx.x % kLanes;
      float* sums = warp_sums[calls_ & 1][kCount == 2 && upper] + threadIdx.y * warps;
      if (lane == 0) sums[threadIdx.x / kWarp] = sum;
      __syncthreads();
      sum = sum_lanes(lane < warps ? sums[lane] : 0.f, kLanes);
    }
    FOR_EACH(i, kCount) values[i] = kCount == 1 ? sum : __shfl_sync(kAllLanes, sum, i * kLanes);
    cluster_sum_(values, calls_++);
  }

  __device__ float operator()(float value) {
    float values[] = {value};
    (*this)(values);
    return values[0];
  }

 private:
  const ClusterSum<kCount> cluster_sum_;
  unsigned calls_ = 0;
};

}  // namespace pk::norm
