// The first and last steps of the forward kernels that use mma.sync.
#pragma once

#include "common/cuda/tile.cuh"
#include "ops/attention/forward_merge.cuh"
#include "ops/attention/forward_softmax.cuh"

namespace pk::attention::forward {

template <typename S>
__device__ void copy_queries(const Problem& p, const Job& job, S& s) {
  constexpr int kChunks = S::kFeatures / 8;
  const int feature = threadIdx.x % kChunks * 8;
#pragma unroll 4
  for (unsigned row = threadIdx.x / kChunks; row < S::kRows; row += S::kThreads / kChunks) {
    const int query = job.first_query + row / p.tile_heads,
              head = job.first_head + row % p.tile_heads;
    copy_async<16>(s.q.at(s.q.offset(row, feature)),
                   address<uint16_t>(p.q, job.sequence.batch, query, head) + feature,
                   query < p.end_query(job) && feature < p.head_size);
  }
}

template <typename T>
__device__ void merge_in_block(const Problem& p, const Job& job) {
  __syncthreads();
  const unsigned chunks = p.value_size / 8,
                 rows = (p.end_query(job) - job.first_query) * p.tile_heads;
  for (unsigned item = threadIdx.y * kWarp + lane(); item < rows * chunks;
       item += blockDim.y * kWarp) {
    const unsigned row = item / chunks;
    merge_splits<T>(p, job.sequence.batch, job.first_head + row % p.tile_heads,
                    job.first_query + row / p.tile_heads, item % chunks * 8, 1, true);
  }
}

}  // namespace pk::attention::forward
