// The attention forward on Hopper: out = softmax(scores) v.
//
// One thread block stays on each multiprocessor. Its producer warp takes jobs (forward_problem.cuh)
// and fetches their tiles. Each warpgroup owns 64 of a job's queries. It starts a block's q k^T
// together with the previous block's p v, and works out the softmax while the second runs. The
// warpgroups start their products in turn, so that one's also hide the others' exponentials.
#include <cutlass/arch/reg_reconfig.h>

#include "common/sm90/pipeline.cuh"
#include "common/sm90/wgmma.cuh"
#include "ops/attention/forward_softmax.cuh"
#include "ops/attention/token_map.cuh"

namespace pk::attention::forward {
namespace {

using namespace pk::sm90;

constexpr int kStages = 2, kGroupRows = 64;

struct TensorMaps {
  TokenMap<true> q, k, v;
};

enum VisitFlags { kMasked = 1, kLastOfJob = 2 };
enum JobState { kHasBlocks, kSeesNothing, kNoMoreJobs };

struct alignas(8) Visit {
  int first_key, flags;
};

template <int kFeatures_, int kValues_, int kGroups_, int kKeys_, bool kExtras_>
struct Shared {
  static constexpr int kFeatures = kFeatures_, kValues = kValues_, kGroups = kGroups_;
  static constexpr int kKeys = kKeys_, kRows = kGroups * kGroupRows;
  static constexpr int kThreads = (1 + kGroups) * kWarpgroupThreads;
  static constexpr bool kExtras = kExtras_;

  Tile<uint16_t, kRows, kFeatures> q;
  Tile<uint16_t, kKeys, kFeatures> k[kStages];
  Tile<uint16_t, kKeys, kValues> v[kStages];
  // These two come with q, which is released before its job's results are stored.
  Job jobs[2];
  JobState state;
  Visit visits[kStages];  // Each comes with its k.
  Pipeline<1> queries;
  Pipeline<kStages> keys, values;
};

template <typename S>
class Producer {
 public:
  __device__ Producer(const Problem& p, const TensorMaps& maps, S& s) : p(p), maps(maps), s(s) {}

  __device__ void run() {
    Job job;
    for (int index = blockIdx.x; index < p.jobs(); index = take_job()) {
      if (!p.find(index, job)) continue;
      int block = p.next_block(job, job.end_block);
      if (block < 0) {
        publish(job, kSeesNothing);
        continue;
      }
      // k comes before q, whose buffer the previous job frees later, and a block ahead of v.
      int next = load_keys(job, block, step);
      publish(job, kHasBlocks);
      for (; block >= 0; ++step) {
        const int after = next < 0 ? next : load_keys(job, next, step + 1);
        if (lane() == 0) load(s.values, s.v, maps.v, job, block, step);
        block = next, next = after;
      }
    }
    publish(job, kNoMoreJobs);
  }

 private:
  __device__ int take_job() const {
    return uniform(lane() == 0 ? gridDim.x + atomicAdd(p.jobs_taken, 1) : 0);
  }

  __device__ void publish(const Job& job, JobState state) {
    if (lane() == 0) {
      s.queries.producer_acquire(jobs_done);
      s.jobs[jobs_done % 2] = job;
      s.state = state;
      uint64_t* barrier =
          s.queries.producer_expect(jobs_done, state == kHasBlocks ? sizeof(s.q) : 0);
      if (state == kHasBlocks) {
        maps.q.load(s.q, barrier, job.sequence.batch, job.first_head, job.first_query,
                    job.sequence.end_query, p.queries);
      }
    }
    ++jobs_done;
    __syncwarp();
  }

  // Returns the next block.
  __device__ int load_keys(const Job& job, int block, unsigned use) {
    const int next = p.next_block(job, block);
    if (lane() == 0) {
      const int flags = (p.is_masked(job, block) ? kMasked : 0) | (next < 0 ? kLastOfJob : 0);
      s.keys.producer_acquire(use);
      s.visits[use % kStages] = {p.first_key(job, block), flags};
      load(s.keys, s.k, maps.k, job, block, use);
    }
    __syncwarp();
    return next;
  }

  // For one thread.
  template <typename To>
  __device__ void load(Pipeline<kStages>& pipeline, To (&tiles)[kStages], const TokenMap<true>& map,
                       const Job& job, int block, unsigned use) const {
    pipeline.producer_acquire(use);
    map.load(tiles[use % kStages], pipeline.producer_expect(use, sizeof(To)), job.sequence.batch,
             p.key_head_of(job), p.first_key(job, block), job.sequence.end_key, p.keys);
  }

  const Problem& p;
  const TensorMaps& maps;
  S& s;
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
    if (group == S::kGroups - 1) Turns::pass(group);
    for (;; ++jobs_done) {
      s.queries.consumer_wait(jobs_done);
      const int state = uniform(s.state);
      if (state == kNoMoreJobs) break;
      Softmax softmax;
      Out out = {};
      if (state == kHasBlocks) {
        visit_blocks(softmax, out);
      } else {
        s.queries.consumer_release(jobs_done);
      }
      softmax.store<T>(out, rows());
    }
    if (group == 0) Turns::wait(group);
  }

 private:
  __device__ Rows rows() const {
    return {p, s.jobs[jobs_done % 2], (threadIdx.x - kWarpgroupThreads) / kWarp * kMmaRows, 1};
  }

  __device__ void visit_blocks(Softmax& softmax, Out& out) {
    Scores scores = {};
    s.keys.consumer_wait(step);
    Visit visit = start_scores(scores);
    Turns::pass(group);
    wgmma_wait<0>(scores);
    to_weights(softmax, scores, visit);
    Weights weights = Weights::rounded(scores);
    if (!(visit.flags & kLastOfJob)) s.keys.consumer_wait(step + 1);
    while (!(visit.flags & kLastOfJob)) {
      ++step;
      visit = start_scores(scores);
      start_values(out, weights, step - 1);
      Turns::pass(group);
      wgmma_wait<1>(scores);
      to_weights(softmax, scores, visit);
      fence_registers(scores);
      // Waiting ends the basic block, or ptxas would wait for p v before the exponentials.
      if (!(visit.flags & kLastOfJob)) s.keys.consumer_wait(step + 1);
      wgmma_wait<0>(out);
      s.values.consumer_release(step - 1);
      fence_registers(scores);  // The product that has just ended was reading `weights`.
      weights = Weights::rounded(scores);
      softmax.rescale(out);
    }
    start_values(out, weights, step);
    wgmma_wait<0>(out);
    s.values.consumer_release(step++);
  }

  __device__ Visit start_scores(Scores& scores) {
    const Visit visit = s.visits[step % kStages];
    Turns::wait(group);
    wgmma_async<T, S::kFeatures>(scores, k_major(s.q, group * kGroupRows),
                                 k_major(s.k[step % kStages]), false);
    return {visit.first_key, uniform(visit.flags)};
  }

  __device__ void start_values(Out& out, Weights& weights, unsigned use) {
    s.values.consumer_wait(use);
    fence_registers(out);
    wgmma_async(out, weights, mn_major(s.v[use % kStages]));
  }

  __device__ void to_weights(Softmax& softmax, Scores& scores, const Visit& visit) {
    s.keys.consumer_release(step);
    if (visit.flags & kLastOfJob) s.queries.consumer_release(jobs_done);
    softmax.update<S::kExtras>(scores, rows(), visit.first_key, visit.flags & kMasked);
  }

  const Problem& p;
  S& s;
  const int group;
  unsigned step = 0, jobs_done = 0;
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

// The extras need more registers, and so get fewer keys.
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
  const auto choose = p.mask.data || p.softcap || p.dropout ? for_sizes<true> : for_sizes<false>;
  return choose(p.head_size, p.value_size, p.q.dtype);
}

}  // namespace pk::attention::forward
