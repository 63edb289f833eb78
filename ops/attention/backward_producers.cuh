// The Hopper kernel's shared memory, and the warps that move its data: a producer, which takes jobs
// and fetches their tiles, and for each warpgroup a reducer, which adds its dq to the accumulator.
#pragma once

#include "common/sm90/pipeline.cuh"
#include "common/sm90/tma.cuh"
#include "ops/attention/backward_fragments.cuh"
#include "ops/attention/backward_semaphores.cuh"

namespace pk::attention {

using namespace pk::sm90;

constexpr int kGroups = 2, kGroupKeys = 64;
constexpr int kKeys = kGroups * kGroupKeys, kThreads = (1 + kGroups) * kWarpgroupThreads;
constexpr int kStages = 2;
constexpr int kVisitRing = 8;  // More than the producer can be ahead of the reducers.

static_assert(kGroups <= kMostReducers && kKeys <= kMostKeys);

struct TensorMaps {
  CUtensorMap q, k, v, dout;
};

enum VisitFlags { kMasked = 1, kLastOfJob = 2, kNoMoreJobs = 4 };

struct alignas(16) Visit {
  Job job;
  int batch, head, plan, tile, predecessor, flags;
};

template <int kSlabs>
struct Shared {
  static constexpr int kFeatures = kSlabs * kSlab, kQueries = 128 / kSlabs;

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

template <int kSlabs>
__device__ void load_keys(const Problem& p, const TensorMaps& maps, Shared<kSlabs>& s, Job job,
                          unsigned use) {
  const int batch = p.batch_of(job), head = p.key_head_of(job), key = job.block * kKeys;
  if (lane() == 0) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      tma_prefetch(maps.k, slab * kSlab, key, head, batch);
      tma_prefetch(maps.v, slab * kSlab, key, head, batch);
    }
    s.keys.producer_acquire(use);
    uint64_t* barrier = s.keys.producer_expect(use, sizeof(s.k) + sizeof(s.v));
    tma_load(s.k, maps.k, barrier, 0, key, head, batch);
    tma_load(s.v, maps.v, barrier, 0, key, head, batch);
  }
  __syncwarp();
}

template <int kSlabs>
__device__ void load_queries(const Problem& p, const TensorMaps& maps, Shared<kSlabs>& s,
                             const Visit& visit, unsigned step) {
  constexpr int kTermBytes = Shared<kSlabs>::kQueries * sizeof(RowTerms);
  if (lane() == 0) {
    const int stage = step % kStages, query = visit.tile * s.kQueries;
    s.queries.producer_acquire(step);
    s.visits[step % kVisitRing] = visit;
    uint64_t* barrier = s.queries.producer_expect(step, 2 * sizeof(s.q[0]) + kTermBytes);
    tma_load(s.q[stage], maps.q, barrier, 0, query, visit.head, visit.batch);
    tma_load(s.dout[stage], maps.dout, barrier, 0, query, visit.head, visit.batch);
    bulk_load(s.row_terms[stage], p.terms_of(p.head_index(visit.batch, visit.head), query),
              kTermBytes, barrier);
  }
  __syncwarp();
}

template <int kSlabs>
__device__ void run_producer(const Problem& p, const TensorMaps& maps, Shared<kSlabs>& s) {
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

// For one thread.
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

}  // namespace pk::attention
