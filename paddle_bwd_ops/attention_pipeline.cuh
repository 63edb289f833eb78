// The Hopper kernel's shared memory, and the warps that move its data: a loader, which takes jobs
// and fetches their tiles, and for each warpgroup an adder, which adds its dq to the sums.
#pragma once

#include <cuda.h>
#include <cutlass/arch/barrier.h>

#include <cute/arch/copy_sm90_tma.hpp>

#include "paddle_bwd_ops/attention_fragments.cuh"
#include "paddle_bwd_ops/attention_tile.cuh"
#include "paddle_bwd_ops/attention_turns.cuh"

namespace pk::attention {

constexpr int kGroupThreads = 128, kGroupWarps = 4, kGroups = 2, kGroupKeys = 64;
constexpr int kKeys = kGroups * kGroupKeys, kThreads = (1 + kGroups) * kGroupThreads;
constexpr int kStages = 2;
constexpr int kVisitRing = 8;  // More than the loader can be ahead of the adders.

using Barrier = cutlass::arch::ClusterTransactionBarrier;

struct TensorMaps {
  CUtensorMap q, k, v, dout;
};

enum VisitFlags { kMasked = 1, kLastOfJob = 2, kNoMoreJobs = 4 };

struct alignas(16) Visit {
  Job job;
  int batch, head, plan, tile, turn, flags;
};

// kCount buffers that are filled and emptied in turn; use n is of buffer n % kCount.
template <int kCount>
struct Channel {
  Barrier full[kCount], empty[kCount];

  __device__ void init(int fillers, int emptiers) {
    for (int i = 0; i < kCount; ++i) full[i].init(fillers), empty[i].init(emptiers);
  }
  __device__ void wait_until_full(unsigned use) { full[use % kCount].wait(use / kCount % 2); }
  __device__ void wait_until_empty(unsigned use) { empty[use % kCount].wait(~(use / kCount) % 2); }

  // Each of these counts once for the warp.
  __device__ void filled(unsigned use) { arrive(full[use % kCount]); }
  __device__ void emptied(unsigned use) { arrive(empty[use % kCount]); }

  // For one thread. Returns the barrier on which the copies must complete.
  __device__ uint64_t* expect(unsigned use, int bytes) {
    full[use % kCount].arrive_and_expect_tx(bytes);
    return reinterpret_cast<uint64_t*>(&full[use % kCount]);
  }

 private:
  __device__ static void arrive(Barrier& barrier) {
    __syncwarp();
    if (lane() == 0) barrier.arrive();
  }
};

template <int kSlabs>
struct Shared {
  static constexpr int kFeatures = kSlabs * kSlab, kQueries = 128 / kSlabs;

  Tile<kKeys, kFeatures> k, v;
  Tile<kQueries, kFeatures> q[kStages], dout[kStages];
  Tile<kKeys, kQueries> ds[2];
  float4 dq[kGroups][kSlab * kSlab / 4];
  // wgmma reads the first half twice, but compute-sanitizer takes it to read on.
  Offsets offsets[kStages][2 * kQueries];
  Visit visits[kVisitRing];
  Channel<1> keys, dq_parts[kGroups];
  Channel<kStages> queries;

  // A warpgroup's part of a tile's dq is 64 queries by 64 features.
  __device__ static int dq_query_slab(int group) { return kSlabs == 1 ? group : 0; }
  __device__ static int dq_feature_slab(int group) { return kSlabs == 1 ? 0 : group; }
};

template <int kRows, int kColumns>
__device__ void load_tile(Tile<kRows, kColumns>& tile, const CUtensorMap& map, uint64_t* barrier,
                          int batch, int head, int row) {
#pragma unroll
  for (int slab = 0; slab < kColumns / kSlab; ++slab) {
    cute::SM90_TMA_LOAD_4D::copy(&map, barrier, uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                 tile.slabs[slab], slab * kSlab, row, head, batch);
  }
}

template <int kSlabs>
__device__ void load_keys(const Problem& p, const TensorMaps& maps, Shared<kSlabs>& s, Job job,
                          unsigned use) {
  const int batch = p.batch_of(job), head = p.key_head_of(job), key = job.block * kKeys;
  if (lane() == 0) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      cute::SM90_TMA_LOAD_4D::PREFETCH::copy(&maps.k, slab * kSlab, key, head, batch);
      cute::SM90_TMA_LOAD_4D::PREFETCH::copy(&maps.v, slab * kSlab, key, head, batch);
    }
    s.keys.wait_until_empty(use);
    uint64_t* barrier = s.keys.expect(use, sizeof(s.k) + sizeof(s.v));
    load_tile(s.k, maps.k, barrier, batch, head, key);
    load_tile(s.v, maps.v, barrier, batch, head, key);
  }
  __syncwarp();
}

template <int kSlabs>
__device__ void load_queries(const Problem& p, const TensorMaps& maps, Shared<kSlabs>& s,
                             const Visit& visit, unsigned step) {
  constexpr int kOffsetBytes = Shared<kSlabs>::kQueries * sizeof(Offsets);
  if (lane() == 0) {
    const int stage = step % kStages, query = visit.tile * s.kQueries;
    s.queries.wait_until_empty(step);
    s.visits[step % kVisitRing] = visit;
    uint64_t* barrier = s.queries.expect(step, 2 * sizeof(s.q[0]) + kOffsetBytes);
    load_tile(s.q[stage], maps.q, barrier, visit.batch, visit.head, query);
    load_tile(s.dout[stage], maps.dout, barrier, visit.batch, visit.head, query);
    cute::SM90_BULK_COPY_G2S::copy(p.offsets_of(p.head_index(visit.batch, visit.head), query),
                                   barrier, s.offsets[stage], kOffsetBytes);
  }
  __syncwarp();
}

template <int kSlabs>
__device__ void run_loader(const Problem& p, const TensorMaps& maps, Shared<kSlabs>& s) {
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
        if (p.deterministic) visit.turn = turn_of(p, visit.plan, visit.job.block, visit.tile);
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
  s.queries.wait_until_empty(step);
  if (lane() == 0) s.visits[step % kVisitRing].flags = kNoMoreJobs;
  s.queries.filled(step);
}

// For one thread.
template <int kSlabs>
__device__ void run_adder(const Problem& p, Shared<kSlabs>& s, int group) {
  for (unsigned step = 0;; ++step) {
    s.dq_parts[group].wait_until_full(step);
    const Visit visit = s.visits[step % kVisitRing];
    if (visit.flags & kNoMoreJobs) break;
    const int head_index = p.head_index(visit.batch, visit.head);
    int* counter = turn_counter(p, head_index, visit.tile, group);
    if (p.deterministic) {
      wait_for_turn(counter, visit.turn);
      asm volatile("fence.proxy.async.global;" ::: "memory");
    }
    // Here and not in the writers, where it would wait for their stores.
    cutlass::arch::fence_view_async_shared();
    const float* sums =
        p.dq_sums.fragment(head_index, visit.tile * s.kQueries + s.dq_query_slab(group) * kSlab,
                           s.dq_feature_slab(group) * kSlab);
    asm volatile(
        "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(sums),
        "r"(shared_address(s.dq[group])), "n"(int{sizeof(s.dq[0])})
        : "memory");
    cute::tma_store_arrive();
    cute::tma_store_wait<0>();  // Only until shared memory has been read.
    s.dq_parts[group].empty[0].arrive();
    if (p.deterministic) {
      asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global;" ::: "memory");
      pass_turn(counter, visit.job.block);
    }
  }
}

}  // namespace pk::attention
