// The attention forward on Hopper: out = softmax(scores) v.
//
// One thread block stays on each multiprocessor. Its producer warp takes jobs (forward_problem.cuh)
// and fetches their tiles. Each warpgroup owns 64 of a job's queries. It starts a block's q k^T
// together with the previous block's p v, and works out the softmax while the second runs, also
// from one job to the next. The warpgroups start their products in turn, so that one's also hide
// the others' exponentials.
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>

#include "common/sm90/pipeline.cuh"
#include "common/sm90/wgmma.cuh"
#include "ops/attention/forward_softmax.cuh"
#include "ops/attention/token_map.cuh"

namespace pk::attention::forward {
namespace {

using namespace pk::sm90;

constexpr int kGroupRows = 64;
constexpr int kJobRing = 4;  // A job is stored after its q has been released.

struct TensorMaps {
  TokenMap<true> q, k, v;
};

enum VisitFlags { kMasked = 1, kHasRanges = 2, kFirstOfJob = 4, kLastOfJob = 8, kNoMoreJobs = 16 };

struct alignas(8) Visit {
  int first_key, flags;
};

template <int kFeatures_, int kValues_, int kGroups_, int kKeys_, bool kExtras_>
struct Shared {
  static constexpr int kFeatures = kFeatures_, kValues = kValues_, kGroups = kGroups_;
  static constexpr int kKeys = kKeys_, kRows = kGroups * kGroupRows;
  static constexpr int kThreads = (1 + kGroups) * kWarpgroupThreads;
  static constexpr bool kExtras = kExtras_;
  static constexpr int kStages = kFeatures == 64 ? 4 : 2, kQueryStages = kFeatures <= 128 ? 2 : 1;

  Tile<uint16_t, kRows, kFeatures> q[kQueryStages];
  Tile<uint16_t, kKeys, kFeatures> k[kStages];
  Tile<uint16_t, kKeys, kValues> v[kStages];
  Ranges hidden[2 * kStages][kKeys];  // These come with k, and are read after its release.
  Visit visits[kStages];              // These come with k,
  Job jobs[kJobRing];                 // and these with q.
  Pipeline<kQueryStages> queries;
  Pipeline<kStages> keys, values;
};

// The whole warp finds the blocks, and one lane loads them. Each v follows the next k.
template <typename S>
class Producer {
 public:
  __device__ Producer(const Problem& p, const TensorMaps& maps, S& s) : p(p), maps(maps), s(s) {}

  __device__ void run() {
    for (int index = blockIdx.x; index < p.jobs(); index = uniform(index)) {
      Job job;
      if (!p.find(index, job)) {
        index = take_job();
        continue;
      }
      int block = p.next_block(job, job.end_block);
      // A job that sees nothing visits the keys beyond its sequence, which are zeros and hidden.
      int flags = kFirstOfJob | (block < 0 ? kMasked : 0);
      if (S::kQueryStages > 1) load_queries(job);
      do {
        const int next = block < 0 ? block : p.next_block(job, block);
        if (next < 0) flags |= kLastOfJob, index = take_job();
        if (block >= 0 && p.is_masked(job, block))
          flags |= kMasked | (p.row_bounds.data ? kHasRanges : 0);
        load_keys(job, block < 0 ? job.sequence.end_key : p.first_key(job, block), flags);
        if (S::kQueryStages == 1 && flags & kFirstOfJob) load_queries(job);
        block = next, flags = 0;
      } while (block >= 0);
    }
    s.keys.producer_acquire(step);
    if (lane() == 0) s.visits[step % S::kStages].flags = kNoMoreJobs;
    s.keys.producer_commit(step);
    load_previous_values();
  }

 private:
  struct Block {
    int batch, head, first_key, end_key;
  };

  // In the first lane.
  __device__ int take_job() const {
    return lane() == 0 ? gridDim.x + atomicAdd(p.jobs_taken, 1) : 0;
  }

  __device__ void load_queries(const Job& job) {
    s.queries.producer_acquire(jobs_done);
    if (cute::elect_one_sync()) {
      s.jobs[jobs_done % kJobRing] = job;
      maps.q.template load<CacheHint::EVICT_FIRST>(
          s.q[jobs_done % S::kQueryStages], s.queries.producer_expect(jobs_done, sizeof(s.q[0])),
          job.sequence.batch, job.first_head, job.first_query, job.sequence.end_query);
    }
    ++jobs_done;
  }

  __device__ void load_keys(const Job& job, int first_key, int flags) {
    const Block own{job.sequence.batch, p.key_head_of(job), first_key, job.sequence.end_key};
    const int range_bytes = flags & kHasRanges ? sizeof(s.hidden[0]) : 0;
    s.keys.producer_acquire(step);
    if (cute::elect_one_sync()) {
      s.visits[step % S::kStages] = {first_key, flags};
      uint64_t* barrier = s.keys.producer_expect(step, sizeof(s.k[0]) + range_bytes);
      maps.k.load(s.k[step % S::kStages], barrier, own.batch, own.head, first_key, own.end_key);
      if (range_bytes) {
        bulk_load(s.hidden[step % (2 * S::kStages)], p.hidden_from(job, first_key), range_bytes,
                  barrier);
      }
    }
    load_previous_values();
    previous = own, ++step;
  }

  __device__ void load_previous_values() const {
    if (step == 0) return;
    s.values.producer_acquire(step - 1);
    if (cute::elect_one_sync()) {
      maps.v.load(s.v[(step - 1) % S::kStages], s.values.producer_expect(step - 1, sizeof(s.v[0])),
                  previous.batch, previous.head, previous.first_key, previous.end_key);
    }
  }

  const Problem& p;
  const TensorMaps& maps;
  S& s;
  Block previous{};
  unsigned step = 0, jobs_done = 0;
};

template <typename T, typename S>
class Warpgroup {
  using Scores = float[S::kKeys / 2];
  using Out = float[S::kValues / 2];
  using Weights = Pack<T, S::kKeys / 2>;
  using Turns = RoundRobin<S::kGroups>;

 public:
  __device__ Warpgroup(const Problem& p, S& s, int group) : p(p), s(s), group(group) {}

  __device__ void run() {
    Visit visit = wait_for_visit(0);
    if (visit.flags & kNoMoreJobs) return;
    if (group == S::kGroups - 1) Turns::pass(group);
    Softmax softmax;
    Scores scores = {};
    Out out = {};
    s.queries.consumer_wait(job);
    start_scores(scores);
    Turns::pass(group);
    wgmma_wait<0>(scores);
    to_weights(softmax, scores, visit);
    Weights weights = Weights::rounded(scores);
    bool adds = false;
    for (visit = wait_for_visit(1); !(visit.flags & kNoMoreJobs);) {
      const bool starts_job = visit.flags & kFirstOfJob;
      ++step;
      if (starts_job) s.queries.consumer_wait(++job);
      start_scores(scores);
      start_values(out, weights, step - 1, adds);
      Turns::pass(group);
      Normalizer finished{};
      if (starts_job) finished = softmax.finish(rows(job - 1)), softmax = {};
      wgmma_wait<1>(scores);
      const bool rescales = to_weights(softmax, scores, visit);
      fence_registers(scores);
      // Waiting ends the basic block, or ptxas would wait for p v before the exponentials.
      visit = wait_for_visit(step + 1);
      wgmma_wait<0>(out);
      s.values.consumer_release(step - 1);
      fence_registers(scores);  // The product that has just ended was reading `weights`.
      weights = Weights::rounded(scores);
      if (starts_job) {
        finished.store<T>(out, rows(job - 1));
      } else if (rescales) {
        softmax.rescale(out);
      }
      adds = !starts_job;
    }
    start_values(out, weights, step, adds);
    const Normalizer finished = softmax.finish(rows(job));
    wgmma_wait<0>(out);
    finished.store<T>(out, rows(job));
    if (group == 0) Turns::wait(group);
  }

 private:
  __device__ Rows rows(unsigned use) const {
    return {p, s.jobs[use % kJobRing], (threadIdx.x - kWarpgroupThreads) / kWarp * kMmaRows, 1};
  }

  __device__ Visit wait_for_visit(unsigned use) const {
    s.keys.consumer_wait(use);
    const Visit visit = s.visits[use % S::kStages];
    return {visit.first_key, uniform(visit.flags)};
  }

  __device__ void start_scores(Scores& scores) {
    Turns::wait(group);
    wgmma_async<T, S::kFeatures>(scores, k_major(s.q[job % S::kQueryStages], group * kGroupRows),
                                 k_major(s.k[step % S::kStages]), false);
  }

  __device__ void start_values(Out& out, Weights& weights, unsigned use, bool adds) {
    s.values.consumer_wait(use);
    fence_registers(out);
    wgmma_async(out, weights, mn_major(s.v[use % S::kStages]), adds);
  }

  // Returns whether the outputs must be rescaled.
  __device__ bool to_weights(Softmax& softmax, Scores& scores, const Visit& visit) {
    s.keys.consumer_release(step);
    if (visit.flags & kLastOfJob) s.queries.consumer_release(job);
    mask_scores<S::kExtras>(scores, rows(job), visit.first_key, visit.flags & kMasked,
                            visit.flags & kHasRanges, s.hidden[step % (2 * S::kStages)]);
    const bool rescales = softmax.raise_peaks(scores, p.scale_in_base_2);
    softmax.to_weights<S::kExtras>(scores, rows(job), visit.first_key);
    return rescales;
  }

  const Problem& p;
  S& s;
  const int group;
  unsigned step = 0, job = 0;
};

template <typename T, typename S>
__global__ __launch_bounds__(S::kThreads,
                             1) void wgmma_forward_kernel(const __grid_constant__ Problem p,
                                                          const __grid_constant__ TensorMaps maps) {
  extern __shared__ __align__(1024) char memory[];
  S& s = *reinterpret_cast<S*>(memory);
  const int warp = uniform(threadIdx.x / kWarp);
  if (threadIdx.x == 0) {
    s.queries.init(1, S::kGroups * kWarpgroupWarps);
    s.keys.init(1, S::kGroups * kWarpgroupWarps);
    s.values.init(1, S::kGroups * kWarpgroupWarps);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  if (warp < kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<S::kGroups == 2 ? 40 : 32>();
    if (warp == 0) Producer<S>(p, maps, s).run();
  } else {
    cutlass::arch::warpgroup_reg_alloc<S::kGroups == 2 ? 232 : 160>();
    Warpgroup<T, S>(p, s, warp / kWarpgroupWarps - 1).run();
  }
}

template <typename T, typename S>
int launch_wgmma(const Problem& p, const pk_launch* context) {
  static_assert(sizeof(S) <= 227 << 10 && S::kKeys <= kMostKeys);
  TensorMaps maps;
  PK_RETURN_IF_FAILED(maps.q.describe(p.q, p.batch, p.queries, p.heads, p.head_size, S::kRows));
  PK_RETURN_IF_FAILED(maps.k.describe(p.k, p.batch, p.keys, p.key_heads, p.head_size, S::kKeys));
  PK_RETURN_IF_FAILED(maps.v.describe(p.v, p.batch, p.keys, p.key_heads, p.value_size, S::kKeys));
  const Grid grid{lesser(p.jobs(), multiprocessor_count()), S::kThreads, sizeof(S)};
  return launch(wgmma_forward_kernel<T, S>, grid, context, p, maps);
}

template <typename S>
Kernel with_sizes(int64_t dtype) {
  return {S::kRows, S::kKeys, 1, true,
          dtype == PK_FLOAT16 ? launch_wgmma<Half, S> : launch_wgmma<BFloat16, S>};
}

template <bool kExtras>
Kernel for_sizes(int64_t size, int64_t value_size, int64_t dtype) {
  constexpr int kKeys = kExtras ? 64 : 128;
  if (size <= 64 && value_size <= 64) return with_sizes<Shared<64, 64, 3, kKeys, kExtras>>(dtype);
  if (size <= 128 && value_size <= 128)
    return with_sizes<Shared<128, 128, 2, kKeys, kExtras>>(dtype);
  if (size <= 192 && value_size <= 128)
    return with_sizes<Shared<192, 128, 2, kKeys, kExtras>>(dtype);
  return with_sizes<Shared<256, 256, 2, 64, kExtras>>(dtype);
}

}  // namespace

Kernel wgmma_kernel(const pk_attention_params& p) {
  const auto choose = has_extras(p) ? for_sizes<true> : for_sizes<false>;
  return choose(p.head_size, p.value_size, p.q.dtype);
}

}  // namespace pk::attention::forward
