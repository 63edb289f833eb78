// How the GPU kernels divide an attention backward, and what lies in its workspace.
//
// A job is one block of keys of one key head. It keeps their dk and dv in registers while it visits
// the tiles of queries that can see them, last tile first, for each query head in turn. Every visit
// adds to that tile's dq in fp32. If there would be too few jobs, a key head's query heads are
// split among several, whose dk and dv are added up afterwards.
#pragma once

#include "ops/attention/plan.cuh"

namespace pk::attention {

constexpr int kMostReducers = 8;  // The parts of a tile's dq that are added independently.

// An fp32 matrix for each of several heads, stored as (head, slab, row tile, fragment), so that a
// warp writes its accumulators as they are. A fragment is (lane, 4) if `by_lane`, and else (4,
// lane).
struct Accumulator {
  float* data;
  int row_tiles, slabs;

  PK_INLINE int64_t floats_per_head() const {
    return int64_t{row_tiles} * slabs * kMmaRows * kSlab;
  }

  __device__ float* fragment(int64_t head, int row, int feature) const {
    const int64_t row_tile = (head * slabs + feature / kSlab) * row_tiles + row / kMmaRows;
    return data + row_tile * kMmaRows * kSlab + feature % kSlab * kMmaRows;
  }
};

// What a query adds to its q k^T and dout v^T: -lse / scale, and -delta = dlse - dout . out.
// Each is the sum of three bf16 terms and a zero, so that one more step of the product can add it.
// Reading them into registers would wait behind the products' own use of shared memory.
struct alignas(16) RowTerms {
  BFloat16 lse[4], delta[4];
};

struct Job {
  int head_split;  // (batch, key head, split)
  int block;
};

struct Problem : Tiling {
  using Tiling::Tiling;

  int splits, job_heads, splits_per_batch, head_splits, section_splits;
  bool by_lane;

  RowTerms* row_terms;                         // (batch, heads, query)
  Accumulator dq_accumulator;                  // For each (batch, head).
  Accumulator dk_accumulator, dv_accumulator;  // For each head split, if splits > 1.
  int* semaphores;  // (batch, heads, tile, reducer): 1 + the block that added last, if
                    // deterministic.

  PK_INLINE int jobs() const { return head_splits * blocks; }

  // Head splits run a section at a time, which keeps their queries in L2. Within a section the
  // first blocks start first: under a causal mask they are the longest, and deterministic sums
  // start with them.
  __device__ Job job(int index) const {
    const unsigned left = jobs() - 1 - index, section_jobs = section_splits * blocks;
    const unsigned first = left / section_jobs * section_splits, within = left % section_jobs;
    const unsigned width = min(section_splits, head_splits - first);
    return {static_cast<int>(first + within % width),
            static_cast<int>(blocks - 1 - within / width)};
  }

  __device__ int batch_of(Job job) const { return unsigned(job.head_split) / splits_per_batch; }
  __device__ int first_head_of(Job job) const {
    return unsigned(job.head_split) % splits_per_batch * job_heads;
  }
  __device__ int key_head_of(Job job) const {
    return unsigned(job.head_split) % splits_per_batch / splits;
  }
  template <bool kGeneral>
  __device__ Span span_of(Job job) const {
    if constexpr (!kGeneral) return {0, 0, int(keys), int(keys), int(queries)};
    return spans[int64_t{plan_of(batch_of(job), 0)} * blocks + job.block];
  }
  __device__ int head_index(int batch, int head) const { return batch * int(heads) + head; }
  __device__ RowTerms* terms_of(int head_index, int query) const {
    return row_terms + int64_t{head_index} * dq_accumulator.row_tiles * kMmaRows + query;
  }
};

// A kernel and the sizes that it was compiled for.
struct Kernel {
  int block_keys, tile_queries, slabs;
  bool by_lane;
  int (*launch)(const Problem&, const pk_launch*);
};

// The general kernels also serve these. The others are compiled without, to keep their registers.
PK_INLINE bool has_extras(const pk_attention_params& p) {
  return p.softcap || p.dropout || p.dmask.data;
}
inline bool is_general(const pk_attention_params& p) {
  return is_packed(p) || p.key_lengths.data || (p.mask.data && p.mask.dtype == PK_UINT8) ||
         has_extras(p);
}

// These two are for sizes up to 128 and above it, without the extras.
Kernel wgmma_kernel(const pk_attention_params& p);
Kernel wide_wgmma_kernel(const pk_attention_params& p);
Kernel mma_kernel(const pk_attention_params& p, int shared_bytes);

}  // namespace pk::attention
