// The attention backward on Hopper, for head sizes up to 128.
//
// One thread block stays on each multiprocessor and runs jobs of 128 keys (backward_problem.cuh).
// Each of its two warpgroups owns 64 of them, and for each tile of queries computes
//   1. s^T = k q^T and dp^T = v dout^T, and from them p^T and ds^T in registers;
//   2. dv += p^T dout and dk += ds^T q, and half of the previous tile's dq = ds k.
// dq needs both warpgroups' ds; being a tile late, it lets them run half a tile apart. They
// ping-pong at step 2, so that one's products hide the other's exponentials.
#include <cutlass/arch/reg_reconfig.h>

#include "ops/attention/backward_sm90.cuh"

namespace pk::attention {
namespace {

constexpr int kGroupKeys = 64;

template <int kSlabs>
struct Shared {
  static constexpr int kKeys = kGroups * kGroupKeys;
  static constexpr int kFeatures = kSlabs * kSlab, kQueries = 128 / kSlabs;
  static_assert(kGroups <= kMostReducers && kKeys <= kMostKeys);

  Tile<uint16_t, kKeys, kFeatures> k, v;
  Tile<uint16_t, kQueries, kFeatures> q[kStages], dout[kStages];
  Tile<uint16_t, kKeys, kQueries> ds[2];
  float4 dq[kGroups][kSlab * kSlab / 4];
  // Twice the size that is used: the wgmma of start_row_terms reads these bytes twice, which
  // compute-sanitizer takes for a read of as many more.
  RowTerms row_terms[kStages][2 * kQueries];
  Visit visits[kVisitRing];
  Pipeline<1> keys, dq_parts[kGroups];
  Pipeline<kStages> queries;

  // A warpgroup's part of a tile's dq is 64 queries by 64 features.
  __device__ static int dq_query_slab(int group) { return kSlabs == 1 ? group : 0; }
  __device__ static int dq_feature_slab(int group) { return kSlabs == 1 ? 0 : group; }
};

// One thread adds a warpgroup's dq to the accumulator.
template <int kSlabs>
__device__ void run_reducer(const Problem& p, Shared<kSlabs>& s, int group) {
  for (unsigned step = 0;; ++step) {
    s.dq_parts[group].consumer_wait(step);
    const Visit visit = s.visits[step % kVisitRing];
    if (visit.flags & kNoMoreJobs) break;
    const int head_index = p.head_index(visit.batch, visit.head);
    int* semaphore = semaphore_of(p, head_index, visit.tile, group);
    if (p.deterministic) {
      acquire(semaphore, visit.predecessor);
      fence_async_global();
    }
    // Here and not in the writers, where it would wait for their stores.
    cutlass::arch::fence_view_async_shared();
    const float* sums = p.dq_accumulator.fragment(
        head_index, visit.tile * s.kQueries + s.dq_query_slab(group) * kSlab,
        s.dq_feature_slab(group) * kSlab);
    bulk_reduce_add<sizeof(s.dq[0])>(sums, s.dq[group]);
    s.dq_parts[group].consumer_release_by_thread(step);
    if (p.deterministic) {
      wait_for_bulk_writes();
      release(semaphore, visit.job.block);
    }
  }
}

template <typename T, int kSlabs, bool kGeneral>
class Warpgroup {
  using S = Shared<kSlabs>;
  static constexpr int kScores = S::kQueries / 2, kSums = S::kFeatures / 2;  // For each thread.
  // dq is stored while the products after it run. With 128 queries, registers leave room for one.
  static constexpr bool kDvAfterDq = kSlabs == 2;

 public:
  __device__ Warpgroup(const Problem& p, S& s, int group) : p(p), s(s), group(group) {}

  __device__ void run() {
    if (group == 1) PingPong::pass(group);
    for (unsigned jobs_done = 0;; ++jobs_done) {
      int flags = flags_of(step);
      if (flags & kNoMoreJobs) break;
      float dk[kSums] = {}, dv[kSums] = {};
      s.keys.consumer_wait(jobs_done);
      bool more = visit<false>(dk, dv, flags);
      while (more) more = visit<true>(dk, dv, flags);

      float dq[kSlab / 2] = {};
      PingPong::wait(group);
      start_previous_dq(dq);
      PingPong::pass(group);
      wgmma_wait<0>(dq);
      s.keys.consumer_release(jobs_done);
      hand_over_previous_dq(dq);
      const Job job = s.visits[(step - 1) % kVisitRing].job;
      const int key = job.block * S::kKeys + first_row();
      const Span span = p.span_of<kGeneral>(job);
      store_row_tile<T, true>(dv, 1, p, p.dv, p.value_size, p.dv_accumulator, job, span, key, 0);
      store_row_tile<T, true>(dk, p.scale, p, p.dk, p.head_size, p.dk_accumulator, job, span, key,
                              0);
    }
    if (group == 0) PingPong::wait(group);
    s.dq_parts[group].producer_acquire(step);
    s.dq_parts[group].producer_commit(step);  // The reducer finds kNoMoreJobs.
  }

 private:
  __device__ int first_row() const { return (threadIdx.x - kWarpgroupThreads) / kWarp * kMmaRows; }

  __device__ int flags_of(unsigned of_step) {
    s.queries.consumer_wait(of_step);
    return uniform(s.visits[of_step % kVisitRing].flags);
  }

  // Says whether the job has another visit, and if so replaces `flags` with that one's.
  template <bool kAfterAnother>
  __device__ bool visit(float (&dk)[kSums], float (&dv)[kSums], int& flags) {
    auto &q = s.q[step % kStages], &dout = s.dout[step % kStages];
    // With accumulators left uninitialised, ptxas 12.6 runs out of registers and serialises wgmma.
    float weights[kScores] = {}, ds[kScores] = {};
    if (flags & kMasked) {
      const Visit& visit = s.visits[step % kVisitRing];
      start_from_mask<kGeneral>(weights, p, visit.batch, visit.head, visit.plan,
                                p.span_of<kGeneral>(visit.job),
                                visit.job.block * S::kKeys + first_row(), visit.tile * S::kQueries);
    }
    start_row_terms(weights, s.row_terms[step % kStages], kLseTerm, true);
    wgmma_async<T, S::kFeatures>(weights, k_major(s.k, group * kGroupKeys), k_major(q), true);
    start_row_terms(ds, s.row_terms[step % kStages], kDeltaTerm, false);
    wgmma_async<T, S::kFeatures>(ds, k_major(s.v, group * kGroupKeys), k_major(dout), true);
    wgmma_wait<1>(weights);
    to_weights(weights, p);
    wgmma_wait<0>(ds);
    to_score_gradients(ds, weights);
    auto rounded_ds = Pack<T, kScores>::rounded(ds);
    auto rounded_weights = Pack<T, kScores>::rounded(weights);
    rounded_weights.keep_packed();  // Rounds now, not while the other warpgroup waits.
    rounded_ds.keep_packed();

    if constexpr (!kDvAfterDq) wgmma_async(dv, rounded_weights, mn_major(dout));
    PingPong::wait(group);
    share_ds(rounded_ds);
    float dq[kSlab / 2] = {};
    if constexpr (kAfterAnother) start_previous_dq(dq);
    if constexpr (kDvAfterDq) wgmma_async(dv, rounded_weights, mn_major(dout));
    wgmma_async(dk, rounded_ds, mn_major(q));
    if constexpr (kAfterAnother) wgmma_wait<1 + kDvAfterDq>(dq);
    PingPong::pass(group);
    if constexpr (kAfterAnother) hand_over_previous_dq(dq);
    const bool more = !(flags & kLastOfJob);
    if (more) flags = flags_of(step + 1);
    wgmma_wait<0>(dk);
    fence_registers(dv);
    s.queries.consumer_release(step++);
    return more;
  }

  // The ping-pong also guards ds: a warpgroup passes only after it has written its rows of this
  // tile's ds, and has finished reading the previous tile's.
  __device__ void share_ds(const Pack<T, kScores>& ds) {
    store_scores(s.ds[step % 2], first_row(), ds);
  }

  __device__ void start_previous_dq(float (&dq)[kSlab / 2]) {
    wgmma_async<T, S::kKeys>(dq, mn_major(s.ds[(step - 1) % 2], S::dq_query_slab(group)),
                             mn_major(s.k, S::dq_feature_slab(group)), false);
  }

  __device__ void hand_over_previous_dq(const float (&dq)[kSlab / 2]) {
    const int own = threadIdx.x % kWarpgroupThreads / kWarp * (kMmaRows * kSlab / 4) + lane();
    s.dq_parts[group].producer_acquire(step - 1);
#pragma unroll
    for (int i = 0; i < kSlab / 2; i += 4)
      s.dq[group][own + i / 4 * kWarp] = {dq[i], dq[i + 1], dq[i + 2], dq[i + 3]};
    s.dq_parts[group].producer_commit(step - 1);
  }

  const Problem& p;
  S& s;
  const int group;
  unsigned step = 0;
};

template <typename T, int kSlabs, bool kGeneral>
__global__ __launch_bounds__(kThreads, 1) void wgmma_backward_kernel(
    const __grid_constant__ Problem p, const __grid_constant__ TensorMaps<kGeneral> maps) {
  extern __shared__ __align__(1024) char memory[];
  auto& s = *reinterpret_cast<Shared<kSlabs>*>(memory);
  const int warp = uniform(threadIdx.x / kWarp);
  if (threadIdx.x == 0) {
    s.keys.init(1, kGroups * kWarpgroupWarps);
    s.queries.init(1, kGroups * kWarpgroupWarps);
    for (auto& part : s.dq_parts) part.init(kWarpgroupWarps, 1);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  if (warp < kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<24>();
    if (warp == 0) run_producer(p, maps, s);
    if (warp > 0 && warp <= kGroups && lane() == 0) run_reducer(p, s, warp - 1);
  } else {
    cutlass::arch::warpgroup_reg_alloc<240>();
    Warpgroup<T, kSlabs, kGeneral>(p, s, warp / kWarpgroupWarps - 1).run();
  }
}

template <typename T, int kSlabs, bool kGeneral>
int launch_wgmma(const Problem& p, const pk_launch* context) {
  return launch_persistent<Shared<kSlabs>>(wgmma_backward_kernel<T, kSlabs, kGeneral>, p, context);
}

template <int kSlabs, bool kGeneral>
Kernel with_slabs(int64_t dtype) {
  return {Shared<kSlabs>::kKeys, Shared<kSlabs>::kQueries, kSlabs, true,
          dtype == PK_FLOAT16 ? launch_wgmma<Half, kSlabs, kGeneral>
                              : launch_wgmma<BFloat16, kSlabs, kGeneral>};
}

}  // namespace

Kernel wgmma_kernel(const pk_attention_params& p) {
  if (p.head_size <= kSlab && p.value_size <= kSlab)
    return is_general(p) ? with_slabs<1, true>(p.q.dtype) : with_slabs<1, false>(p.q.dtype);
  return is_general(p) ? with_slabs<2, true>(p.q.dtype) : with_slabs<2, false>(p.q.dtype);
}

}  // namespace pk::attention
