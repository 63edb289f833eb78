// The attention backward on Hopper, for head sizes from 129 to 256.
//
// One thread block stays on each multiprocessor and runs jobs of 64 keys (backward_problem.cuh).
// A warpgroup has registers for only one of their dk and dv, so for each tile of 64 queries
//   the first computes s^T = k q^T, hands p^T to the second, and adds dv += p^T dout;
//   the second computes dp^T = v dout^T, shares ds^T, and adds dk += ds^T q.
// Each then computes some features of dq = ds k, and adds them to its accumulator from registers.
#include <cutlass/arch/reg_reconfig.h>

#include "ops/attention/backward_sm90.cuh"

namespace pk::attention {
namespace {

enum NamedBarriers { kWeightsReady, kDsReady };

template <int kSlabs>
struct Shared {
  static constexpr int kKeys = 64, kQueries = 64, kFeatures = kSlabs * kSlab;
  static_assert(kGroups * kWarpgroupWarps <= kMostReducers);

  Tile<uint16_t, kKeys, kFeatures> k, v;
  Tile<uint16_t, kQueries, kFeatures> q[kStages], dout[kStages];
  Tile<uint16_t, kKeys, kQueries> ds;
  float4 weights[kQueries / 8][kWarpgroupThreads];  // Each thread's accumulators.
  RowTerms row_terms[kStages][2 * kQueries];        // Twice the size, as in backward_sm90a.cu.
  Visit visits[kVisitRing];
  Pipeline<1> keys;
  Pipeline<kStages> queries;
};

__device__ void add_four(float* to, const float* values) {
#if CUDART_VERSION >= 12010
  asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to),
               "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
#else
#pragma unroll
  for (int i = 0; i < 4; ++i)
    asm volatile("red.relaxed.gpu.global.add.f32 [%0], %1;" ::"l"(to + i), "f"(values[i]));
#endif
}

template <typename T, int kSlabs, bool kGeneral, bool kIsFirst>
class Warpgroup {
  using S = Shared<kSlabs>;
  using Barrier = cutlass::arch::NamedBarrier;
  static constexpr int kScores = S::kQueries / 2, kSums = S::kFeatures / 2;  // For each thread.
  // Of three slabs the first warpgroup takes one, as it also has the exponentials.
  static constexpr int kFirstSlab = kIsFirst ? 0 : kSlabs - 2;
  static constexpr int kDq = (kIsFirst ? kSlabs - 2 : 2) * kSlab / 2;

 public:
  __device__ Warpgroup(const Problem& p, S& s) : p(p), s(s) {}

  __device__ void run() {
    for (unsigned jobs_done = 0;; ++jobs_done) {
      if (wait_for_flags() & kNoMoreJobs) break;
      float sums[kSums] = {};
      s.keys.consumer_wait(jobs_done);
      for (int flags = 0; !(flags & kLastOfJob); s.queries.consumer_release(step++)) {
        flags = wait_for_flags();
        kIsFirst ? visit_for_dv(sums, flags) : visit_for_dk(sums);
      }
      s.keys.consumer_release(jobs_done);
      const Job job = s.visits[(step - 1) % kVisitRing].job;
      store_row_tile<T, true>(sums, kIsFirst ? 1 : p.scale, p, kIsFirst ? p.dv : p.dk,
                              kIsFirst ? p.value_size : p.head_size,
                              kIsFirst ? p.dv_accumulator : p.dk_accumulator, job,
                              p.span_of<kGeneral>(job), job.block * S::kKeys + first_row(), 0);
    }
  }

 private:
  __device__ static int thread() { return threadIdx.x % kWarpgroupThreads; }
  __device__ static int first_row() { return thread() / kWarp * kMmaRows; }
  __device__ const Visit& visit() const { return s.visits[step % kVisitRing]; }

  __device__ int wait_for_flags() {
    s.queries.consumer_wait(step);
    return uniform(visit().flags);
  }

  __device__ void visit_for_dv(float (&dv)[kSums], int flags) {
    float weights[kScores] = {};
    if (flags & kMasked) {
      const Visit& own = visit();
      start_from_mask<kGeneral>(weights, p, own.batch, own.head, own.plan,
                                p.span_of<kGeneral>(own.job),
                                own.job.block * S::kKeys + first_row(), own.tile * S::kQueries);
    }
    start_row_terms(weights, s.row_terms[step % kStages], kLseTerm, true);
    wgmma_async<T, S::kFeatures>(weights, k_major(s.k), k_major(s.q[step % kStages]), true);
    wgmma_wait<0>(weights);
    to_weights(weights, p);
#pragma unroll
    for (int i = 0; i < kScores; i += 4)
      s.weights[i / 4][thread()] = {weights[i], weights[i + 1], weights[i + 2], weights[i + 3]};
    Barrier::arrive(kGroups * kWarpgroupThreads, kWeightsReady);
    auto rounded = Pack<T, kScores>::rounded(weights);
    wgmma_async(dv, rounded, mn_major(s.dout[step % kStages]));
    float dq[kDq] = {};
    start_dq(dq);
    wgmma_wait<0>(dq);
    fence_registers(dv);
    add_dq(dq);
  }

  // Each barrier also frees the other's buffer: no thread reaches it before it has read that.
  __device__ void visit_for_dk(float (&dk)[kSums]) {
    float ds[kScores] = {};
    start_row_terms(ds, s.row_terms[step % kStages], kDeltaTerm, false);
    wgmma_async<T, S::kFeatures>(ds, k_major(s.v), k_major(s.dout[step % kStages]), true);
    wgmma_wait<0>(ds);
    Barrier::sync(kGroups * kWarpgroupThreads, kWeightsReady);
#pragma unroll
    for (int i = 0; i < kScores; i += 4) {
      const float4 four = s.weights[i / 4][thread()];
      ds[i] *= four.x, ds[i + 1] *= four.y, ds[i + 2] *= four.z, ds[i + 3] *= four.w;
    }
    auto rounded = Pack<T, kScores>::rounded(ds);
    store_scores(s.ds, first_row(), rounded);
    cutlass::arch::fence_view_async_shared();
    float dq[kDq] = {};
    start_dq(dq);
    wgmma_async(dk, rounded, mn_major(s.q[step % kStages]));
    wgmma_wait<1>(dq);
    add_dq(dq);
    wgmma_wait<0>(dk);
  }

  __device__ void start_dq(float (&dq)[kDq]) {
    Barrier::sync(kGroups * kWarpgroupThreads, kDsReady);
    wgmma_async<T, S::kKeys>(dq, mn_major(s.ds), mn_major(s.k, kFirstSlab), false);
  }

  __device__ void add_dq(const float (&dq)[kDq]) {
    const Visit& own = visit();
    const int head_index = p.head_index(own.batch, own.head);
    int* semaphore = semaphore_of(p, head_index, own.tile, threadIdx.x / kWarp - kWarpgroupWarps);
    if (p.deterministic) acquire(semaphore, own.predecessor);
#pragma unroll
    for (int first = 0; first < kDq; first += kSlab / 2) {
      float* to = p.dq_accumulator.fragment(head_index, own.tile * S::kQueries + first_row(),
                                            kFirstSlab * kSlab + 2 * first);
#pragma unroll
      for (int i = 0; i < kSlab / 2; i += 4) add_four(to + i * kWarp + 4 * lane(), dq + first + i);
    }
    if (p.deterministic) release_after_warp(semaphore, own.job.block);
  }

  const Problem& p;
  S& s;
  unsigned step = 0;
};

template <typename T, int kSlabs, bool kGeneral>
__global__ __launch_bounds__(kThreads, 1) void wide_backward_kernel(
    const __grid_constant__ Problem p, const __grid_constant__ TensorMaps<kGeneral> maps) {
  extern __shared__ __align__(1024) char memory[];
  auto& s = *reinterpret_cast<Shared<kSlabs>*>(memory);
  const int warp = uniform(threadIdx.x / kWarp);
  if (threadIdx.x == 0) {
    s.keys.init(1, kGroups * kWarpgroupWarps);
    s.queries.init(1, kGroups * kWarpgroupWarps);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  if (warp < kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<24>();
    if (warp == 0) run_producer(p, maps, s);
  } else {
    cutlass::arch::warpgroup_reg_alloc<240>();
    warp < 2 * kWarpgroupWarps ? Warpgroup<T, kSlabs, kGeneral, true>(p, s).run()
                               : Warpgroup<T, kSlabs, kGeneral, false>(p, s).run();
  }
}

template <typename T, int kSlabs, bool kGeneral>
int launch_wide(const Problem& p, const pk_launch* context) {
  return launch_persistent<Shared<kSlabs>>(wide_backward_kernel<T, kSlabs, kGeneral>, p, context);
}

template <int kSlabs, bool kGeneral>
Kernel with_slabs(int64_t dtype) {
  return {Shared<kSlabs>::kKeys, Shared<kSlabs>::kQueries, kSlabs, true,
          dtype == PK_FLOAT16 ? launch_wide<Half, kSlabs, kGeneral>
                              : launch_wide<BFloat16, kSlabs, kGeneral>};
}

}  // namespace

Kernel wide_wgmma_kernel(const pk_attention_params& p) {
  if (p.head_size <= 3 * kSlab && p.value_size <= 3 * kSlab)
    return is_general(p) ? with_slabs<3, true>(p.q.dtype) : with_slabs<3, false>(p.q.dtype);
  return is_general(p) ? with_slabs<4, true>(p.q.dtype) : with_slabs<4, false>(p.q.dtype);
}

}  // namespace pk::attention
