// What the Hopper kernels for the backward share: the producer warp, which takes jobs and fetches
// their tiles, the product that adds the row terms, and the launch.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "common/sm90/pipeline.cuh"
#include "common/sm90/wgmma.cuh"
#include "ops/attention/backward_fragments.cuh"
#include "ops/attention/backward_semaphores.cuh"
#include "ops/attention/token_map.cuh"

namespace pk::attention {

using namespace pk::sm90;

constexpr int kGroups = 2, kThreads = (1 + kGroups) * kWarpgroupThreads;
constexpr int kStages = 2;
constexpr int kVisitRing = 8;  // More than the producer can be ahead of the reducers.

template <bool kGeneral>
struct TensorMaps {
  TokenMap<kGeneral> q, k, v, dout;

  int describe(const Problem& p) {
    PK_RETURN_IF_FAILED(q.describe(p.q, p.batch, p.queries, p.heads, p.head_size, p.tile_queries));
    PK_RETURN_IF_FAILED(k.describe(p.k, p.batch, p.keys, p.key_heads, p.head_size, p.block_keys));
    PK_RETURN_IF_FAILED(v.describe(p.v, p.batch, p.keys, p.key_heads, p.value_size, p.block_keys));
    return dout.describe(p.dout, p.batch, p.queries, p.heads, p.value_size, p.tile_queries);
  }
};

enum VisitFlags { kMasked = 1, kLastOfJob = 2, kNoMoreJobs = 4 };

struct alignas(16) Visit {
  Job job;
  int batch, head, plan, tile, predecessor, flags;
};

template <typename S, bool kGeneral>
__device__ void load_keys(const Problem& p, const TensorMaps<kGeneral>& maps, S& s, Job job,
                          unsigned use) {
  const Span span = p.span_of<kGeneral>(job);
  const int batch = p.batch_of(job), head = p.key_head_of(job);
  const int key = job.block * S::kKeys + span.key_shift;
  if (lane() == 0) {
#pragma unroll
    for (int slab = 0; slab < s.k.kSlabs; ++slab) {
      maps.k.prefetch(slab * kSlab, batch, head, key);
      maps.v.prefetch(slab * kSlab, batch, head, key);
    }
    s.keys.producer_acquire(use);
    uint64_t* barrier = s.keys.producer_expect(use, sizeof(s.k) + sizeof(s.v));
    maps.k.load(s.k, barrier, batch, head, key, span.end_key);
    maps.v.load(s.v, barrier, batch, head, key, span.end_key);
  }
  __syncwarp();
}

template <typename S, bool kGeneral>
__device__ void load_queries(const Problem& p, const TensorMaps<kGeneral>& maps, S& s,
                             const Visit& visit, unsigned step) {
  constexpr int kTermBytes = S::kQueries * sizeof(RowTerms);
  if (lane() == 0) {
    const int stage = step % kStages, query = visit.tile * s.kQueries;
    const Span span = p.span_of<kGeneral>(visit.job);
    const int token = query + span.query_shift;
    s.queries.producer_acquire(step);
    s.visits[step % kVisitRing] = visit;
    uint64_t* barrier = s.queries.producer_expect(step, 2 * sizeof(s.q[0]) + kTermBytes);
    maps.q.load(s.q[stage], barrier, visit.batch, visit.head, token, span.end_query);
    maps.dout.load(s.dout[stage], barrier, visit.batch, visit.head, token, span.end_query);
    bulk_load(s.row_terms[stage], p.terms_of(p.head_index(visit.batch, visit.head), query),
              kTermBytes, barrier);
  }
  __syncwarp();
}

template <typename S, bool kGeneral>
__device__ void run_producer(const Problem& p, const TensorMaps<kGeneral>& maps, S& s) {
  unsigned step = 0;
  for (unsigned jobs_done = 0;; ++jobs_done) {
    const int index = uniform(lane() == 0 ? atomicAdd(p.jobs_taken, 1) : 0);
    if (index >= p.jobs()) break;
    Visit visit{p.job(index)};
    visit.batch = p.batch_of(visit.job);
    visit.head = p.first_head_of(visit.job);
    const unsigned first_step = step;
    for (int heads_left = p.job_heads; heads_left > 0; --heads_left, ++visit.head) {
      visit.plan = p.plan_of(visit.batch, visit.head);
      const BlockPlan& plan = p.block_plan(visit.plan, visit.job.block);
      for (visit.tile = next_tile(plan.skipped, p.tiles); visit.tile >= 0; ++step) {
        if (p.deterministic)
          visit.predecessor = predecessor_of(p, visit.plan, visit.job.block, visit.tile);
        visit.flags = Ranges(plan.masked).contains(visit.tile) ? kMasked : 0;
        const int next = next_tile(Ranges(plan.skipped), visit.tile);
        if (next < 0 && heads_left == 1) visit.flags |= kLastOfJob;
        load_queries(p, maps, s, visit, step);
        // After the first queries, whose buffer the previous job frees sooner.
        if (step == first_step) load_keys(p, maps, s, visit.job, jobs_done);
        visit.tile = next;
      }
    }
  }
  s.queries.producer_acquire(step);
  if (lane() == 0) s.visits[step % kVisitRing].flags = kNoMoreJobs;
  s.queries.producer_commit(step);
}

// Starts sums = one of the queries' row terms, or adds that. The next product must continue it.
template <int kCount>
__device__ void start_row_terms(float (&sums)[kCount], const RowTerms* row_terms, Term which,
                                bool adds) {
  using Atom = typename Atoms<BFloat16, 2 * kCount>::template RS<gmma::Major::K>;
  // Not swizzled. The second half of the inner dimension repeats the first, and meets zeros.
  const uint64_t right = uint64_t{8 * sizeof(RowTerms) / 16} << 32 | shared_address(row_terms) / 16;
  Pack<BFloat16, 8> left{{selector(which), selector(which)}};
  left.keep_packed();
  if (adds) fence_registers(sums);
  cute::warpgroup_arrive();
  issue_wgmma<Atom>(sums, adds, std::make_index_sequence<kCount>(), left.words[0], left.words[1],
                    left.words[2], left.words[3], right);
}

// Stores a warp's row tile.
template <typename T, int kCount, typename To>
__device__ void store_scores(To& tile, int first_row, const Pack<T, kCount>& scores) {
  const unsigned own = tile.offset(first_row + lane() % 16, lane() / 16 * 8);
#pragma unroll
  for (int i = 0; i < kCount / 2; i += 4) {
    cute::SM90_U32x4_STSM_N::copy(
        scores.words[i], scores.words[i + 1], scores.words[i + 2], scores.words[i + 3],
        *reinterpret_cast<cute::uint128_t*>(tile.at(tile.moved(own, 0, 4 * i))));
  }
}

// One thread block for each multiprocessor.
template <typename S, bool kGeneral>
int launch_persistent(void (*kernel)(Problem, TensorMaps<kGeneral>), const Problem& p,
                      const pk_launch* context) {
  static_assert(sizeof(S) <= 227 << 10);
  TensorMaps<kGeneral> maps;
  PK_RETURN_IF_FAILED(maps.describe(p));
  const Grid grid{lesser(p.jobs(), multiprocessor_count()), kThreads, sizeof(S)};
  return launch(kernel, grid, context, p, maps);
}

}  // namespace pk::attention
