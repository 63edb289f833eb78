// How the GPU kernels divide an attention backward, and what lies in its workspace.
//
// A job is one block of keys of one key head. It keeps their dk and dv in registers while it visits
// the tiles of queries that can see them, last tile first, for each query head in turn. Every visit
// adds to that tile's dq in fp32. If there would be too few jobs, a key head's query heads are
// split among several, whose dk and dv are added up afterwards.
#pragma once

#include "common/launch.cuh"
#include "paddle_bwd_ops/attention_hidden.h"

namespace pk::attention {

using namespace pk::cuda;
using Ranges = TwoRanges<int>;

constexpr int kSlab = 64;       // Features are padded to slabs, whose rows are 128 bytes.
constexpr int kBand = 16;       // The rows of a tensor-core fragment; its columns are 8.
constexpr int kMostAdders = 8;  // The parts of a tile's dq that are added independently.

// In tiles of queries.
struct BlockPlan {
  Ranges skipped;  // No key of the block is seen. At least one tile is always left.
  Ranges masked;   // Some score may be hidden or have a term added.
};

// The tile to visit after `tile`, or a negative number.
__device__ inline int next_tile(const Ranges& skipped, int tile) {
  --tile;
#pragma unroll
  for (int range : {0, 1, 0}) {
    if (skipped.in_range(range, tile)) tile = skipped.begin[range] - 1;
  }
  return tile;
}

// An fp32 matrix for each of several heads, stored as (head, slab, band, fragment), so that a warp
// writes its accumulators as they are. A fragment is (lane, 4) if `by_lane`, and else (4, lane).
struct Sums {
  float* data;
  int bands, slabs;

  PK_INLINE int64_t floats_per_head() const { return int64_t{bands} * slabs * kBand * kSlab; }

  __device__ float* fragment(int64_t head, int row, int feature) const {
    const int64_t band = (head * slabs + feature / kSlab) * bands + row / kBand;
    return data + band * kBand * kSlab + feature % kSlab * kBand;
  }
};

// What a query adds to its q k^T and dout v^T: -lse * sqrt(head_size), and -(dout . out). Each is
// the sum of three bf16 terms and a zero, so that one more step of the product can add it. Reading
// them into registers would wait behind the products' own use of shared memory.
struct alignas(16) Offsets {
  BFloat16 score[4], product[4];
};

struct Job {
  int stream;  // (batch, key head, split)
  int block;
};

struct Problem : pk_attention_params {
  int tile_queries, block_keys, tiles, blocks;
  int splits, job_heads, streams_per_batch, streams, section_streams;
  int plan_heads, plan_batch_stride, plans;  // `plan_heads` consecutive heads share a plan.
  float scale, scale_in_base_2;
  bool by_lane;

  Offsets* offsets;        // (batch, heads, query)
  Ranges* hidden;          // (plan, key), in queries
  BlockPlan* block_plans;  // (plan, block)
  Sums dq_sums;            // For each (batch, head).
  Sums dk_sums, dv_sums;   // For each stream, if splits > 1.
  int* jobs_taken;
  int* turns;  // (batch, heads, tile, adder): 1 + the block that added last, if deterministic.

  PK_INLINE int jobs() const { return streams * blocks; }

  // Streams run a section at a time, which keeps their queries in L2. Within a section the first
  // blocks start first: under a causal mask they are the longest, and in turns they add first.
  __device__ Job job(int index) const {
    const unsigned left = jobs() - 1 - index, section_jobs = section_streams * blocks;
    const unsigned first = left / section_jobs * section_streams, within = left % section_jobs;
    const unsigned width = min(section_streams, streams - first);
    return {static_cast<int>(first + within % width),
            static_cast<int>(blocks - 1 - within / width)};
  }

  __device__ int batch_of(Job job) const { return unsigned(job.stream) / streams_per_batch; }
  __device__ int first_head_of(Job job) const {
    return unsigned(job.stream) % streams_per_batch * job_heads;
  }
  __device__ int key_head_of(Job job) const {
    return unsigned(job.stream) % streams_per_batch / splits;
  }
  __device__ int plan_of(int batch, int head) const {
    return batch * plan_batch_stride + unsigned(head) / plan_heads;
  }
  __device__ const BlockPlan& block_plan(int plan, int block) const {
    return block_plans[int64_t{plan} * blocks + block];
  }
  __device__ int head_index(int batch, int head) const { return batch * int(heads) + head; }
  __device__ Offsets* offsets_of(int head_index, int query) const {
    return offsets + int64_t{head_index} * dq_sums.bands * kBand + query;
  }
};

// A kernel and the sizes that it was compiled for.
struct Kernel {
  int block_keys, tile_queries, slabs;
  bool by_lane;
  int (*launch)(const Problem&, const pk_launch*);
};

Kernel wgmma_kernel(const pk_attention_params& p);  // For head sizes up to 128.
Kernel mma_kernel(const pk_attention_params& p, int shared_bytes);

// Fills `hidden` and `block_plans`.
int plan_blocks(const Problem& p, const pk_launch* context);

}  // namespace pk::attention
