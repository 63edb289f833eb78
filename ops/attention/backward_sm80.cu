// The attention backward with mma.sync, for sm_80 and later.
//
// A thread block runs one job (backward_problem.cuh). For each tile of queries, its warps share
// out
//   1. s^T = k q^T and dp^T = v dout^T, from which p^T and ds^T go to shared memory;
//   2. dv += p^T dout and dk += ds^T q, after which the next tile's copies start;
//   3. ds k, which is added to dq's sums.
#include <algorithm>

#include "common/cuda/mma_sm80.cuh"
#include "ops/attention/backward_extras.cuh"
#include "ops/attention/backward_fragments.cuh"
#include "ops/attention/backward_semaphores.cuh"

namespace pk::attention {
namespace {

template <int kSlabs_, int kKeys_, int kQueries_, int kWarps_, bool kGeneral_>
struct Shared {
  static constexpr int kSlabs = kSlabs_, kKeys = kKeys_, kQueries = kQueries_, kWarps = kWarps_;
  static constexpr int kFeatures = kSlabs * kSlab, kThreads = kWarps * kWarp;
  static constexpr bool kGeneral = kGeneral_;
  static_assert(kWarps <= kMostReducers && kKeys <= kMostKeys);

  Tile<uint16_t, kKeys, kFeatures> k, v;
  Tile<uint16_t, kQueries, kFeatures> q, dout;
  Tile<uint16_t, kKeys, kQueries> weights, ds;
  RowTerms row_terms[kQueries];
  int job_index;
};

template <int kThreads, typename To>
__device__ void copy_head(To& tile, const pk_tensor& tensor, int64_t size, int batch, int head,
                          int first_row, int rows) {
  const auto row_address = [&](int row) {
    return address<uint16_t>(tensor, batch, first_row + row, head);
  };
  copy_tile<kThreads>(tile, row_address, tensor.stride[1], rows - first_row, size);
}

template <typename Product>
__device__ void add_row_terms(Product& product, const RowTerms* row_terms, Term which) {
  const uint32_t left = selector(which);
#pragma unroll
  for (int first = 0; first < Product::kWidth; first += 8) {
    const uint32_t right =
        reinterpret_cast<const uint32_t*>(row_terms + product.column() + first)[lane()];
#pragma unroll
    for (int row_tile = 0; row_tile < Product::kRowTiles; ++row_tile) {
      float* d = product.sums[row_tile] + first / 2;
      cute::SM80_16x8x8_F32BF16BF16F32_TN::fma(d[0], d[1], d[2], d[3], left, left, right, d[0],
                                               d[1], d[2], d[3]);
    }
  }
}

template <typename S>
__device__ void copy_queries(const Problem& p, S& s, const Span& span, int batch, int head,
                             int tile) {
  const int query = tile * S::kQueries, token = query + span.query_shift;
  copy_head<S::kThreads>(s.q, p.q, p.head_size, batch, head, token, span.end_query);
  copy_head<S::kThreads>(s.dout, p.dout, p.value_size, batch, head, token, span.end_query);
  if (const int own = threadIdx.x; own < S::kQueries)
    copy_async<16>(s.row_terms + own, p.terms_of(p.head_index(batch, head), query + own));
  commit_copies();
}

// Finishes what share_weights has started, where a cap, dropout or a mask's gradient comes between.
template <typename T, typename S, typename Scores>
__device__ void share_with_extras(const Problem& p, S& s, Scores& weights, const Corner& corner) {
  Scores products;
  products.template add_product<T, S::kFeatures, false, false>(s.k, s.q);
  add_capped(weights, products, p);
#pragma unroll
  for (auto& row_tile : weights.sums) to_weights(row_tile, p);
  Scores ds;
  ds.template add_product<T, S::kFeatures, false, false>(s.v, s.dout);
  const uint64_t dropped = p.dropout ? find_dropped<Scores>(p, corner) : 0;
  apply_dropout(ds, dropped, p);
  add_row_terms(ds, s.row_terms, kDeltaTerm);
#pragma unroll
  for (int row_tile = 0; row_tile < ds.kRowTiles; ++row_tile)
    to_score_gradients(ds.sums[row_tile], weights.sums[row_tile]);
  apply_dropout(weights, dropped, p);
  weights.template store_rounded<T>(s.weights);
  if (p.dmask.data) store_mask_gradient(ds, p, corner);
  if (p.softcap) {
    products = {};  // Computing them again saves their registers.
    products.template add_product<T, S::kFeatures, false, false>(s.k, s.q);
    multiply_by_slope_of_cap(ds, products, p);
  }
  ds.template store_rounded<T>(s.ds);
}

template <typename T, typename S>
__device__ void share_weights(const Problem& p, S& s, const Span& span, int batch, int head,
                              int plan, int block, int tile) {
  WarpTile<S::kKeys, S::kQueries, S::kWarps> weights, ds;
  if (Ranges(p.block_plan(plan, block).masked).contains(tile)) {
#pragma unroll
    for (int row_tile = 0; row_tile < weights.kRowTiles; ++row_tile) {
      start_from_mask<S::kGeneral>(weights.sums[row_tile], p, batch, head, plan, span,
                                   block * S::kKeys + weights.row(row_tile),
                                   tile * S::kQueries + weights.column());
    }
  }
  add_row_terms(weights, s.row_terms, kLseTerm);
  if constexpr (S::kGeneral) {
    if (has_extras(p)) {
      return share_with_extras<T>(p, s, weights,
                                  {span, batch, head, block * S::kKeys + span.key_shift,
                                   tile * S::kQueries + span.query_shift});
    }
  }
  add_row_terms(ds, s.row_terms, kDeltaTerm);
  weights.template add_product<T, S::kFeatures, false, false>(s.k, s.q);
#pragma unroll
  for (auto& row_tile : weights.sums) to_weights(row_tile, p);
  ds.template add_product<T, S::kFeatures, false, false>(s.v, s.dout);
#pragma unroll
  for (int row_tile = 0; row_tile < ds.kRowTiles; ++row_tile)
    to_score_gradients(ds.sums[row_tile], weights.sums[row_tile]);
  weights.template store_rounded<T>(s.weights);
  ds.template store_rounded<T>(s.ds);
}

template <typename T, typename S>
__device__ void add_dq(const Problem& p, S& s, int head_index, int plan, int block, int tile) {
  WarpTile<S::kQueries, S::kFeatures, S::kWarps> dq;
  dq.template add_product<T, S::kKeys, true, true>(s.ds, s.k);
  int* semaphore = semaphore_of(p, head_index, tile, threadIdx.x / kWarp);
  if (p.deterministic) acquire(semaphore, predecessor_of(p, plan, block, tile));
#pragma unroll
  for (int row_tile = 0; row_tile < dq.kRowTiles; ++row_tile) {
    float* to =
        p.dq_accumulator.fragment(head_index, tile * S::kQueries + dq.row(row_tile), dq.column()) +
        lane();
#pragma unroll
    for (int i = 0; i < dq.kWidth / 2; ++i) {
      // atomicAdd would wait for the old value.
      asm volatile("red.relaxed.gpu.global.add.f32 [%0], %1;" ::"l"(to + i * kWarp),
                   "f"(dq.sums[row_tile][i]));
    }
  }
  if (p.deterministic) release_after_warp(semaphore, block);
}

template <typename T, typename S>
__global__ __launch_bounds__(S::kThreads, 1) void mma_backward_kernel(const Problem p) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(1024) char memory[];
  S& s = *reinterpret_cast<S*>(memory);
  if (threadIdx.x == 0) s.job_index = atomicAdd(p.jobs_taken, 1);
  __syncthreads();
  const Job job = p.job(uniform(s.job_index));
  const int batch = p.batch_of(job), first_key = job.block * S::kKeys;
  const Span span = p.span_of<S::kGeneral>(job);
  const int key_head = p.key_head_of(job), token = first_key + span.key_shift;
  copy_head<S::kThreads>(s.k, p.k, p.head_size, batch, key_head, token, span.end_key);
  copy_head<S::kThreads>(s.v, p.v, p.value_size, batch, key_head, token, span.end_key);

  WarpTile<S::kKeys, S::kFeatures, S::kWarps> dk, dv;
  for (int head = p.first_head_of(job), end = head + p.job_heads; head < end; ++head) {
    const int plan = p.plan_of(batch, head);
    const Ranges& skipped = p.block_plan(plan, job.block).skipped;
    int tile = next_tile(skipped, p.tiles);
    copy_queries(p, s, span, batch, head, tile);
    while (tile >= 0) {
      const int next = next_tile(Ranges(skipped), tile);
      wait_for_batches<0>();
      __syncthreads();
      share_weights<T>(p, s, span, batch, head, plan, job.block, tile);
      __syncthreads();
      dv.template add_product<T, S::kQueries, false, true>(s.weights, s.dout);
      dk.template add_product<T, S::kQueries, false, true>(s.ds, s.q);
      __syncthreads();
      if (next >= 0) copy_queries(p, s, span, batch, head, next);
      add_dq<T>(p, s, p.head_index(batch, head), plan, job.block, tile);
      tile = next;
    }
  }
#pragma unroll
  for (int row_tile = 0; row_tile < dk.kRowTiles; ++row_tile) {
    const int key = first_key + dk.row(row_tile);
    store_row_tile<T, false>(dk.sums[row_tile], p.scale, p, p.dk, p.head_size, p.dk_accumulator,
                             job, span, key, dk.column());
    store_row_tile<T, false>(dv.sums[row_tile], 1, p, p.dv, p.value_size, p.dv_accumulator, job,
                             span, key, dv.column());
  }
#endif
}

template <typename T, typename S>
int launch_mma(const Problem& p, const pk_launch* context) {
  return launch(mma_backward_kernel<T, S>, {p.jobs(), S::kThreads, sizeof(S)}, context, p);
}

template <typename S>
Kernel with_sizes(int64_t dtype) {
  return {S::kKeys, S::kQueries, S::kSlabs, false,
          dtype == PK_FLOAT16 ? launch_mma<Half, S> : launch_mma<BFloat16, S>};
}

template <typename Large, typename Small>
Kernel that_fits(int64_t dtype, int shared_bytes) {
  return sizeof(Large) <= shared_bytes ? with_sizes<Large>(dtype) : with_sizes<Small>(dtype);
}

template <bool kGeneral>
Kernel for_size(int64_t size, int64_t dtype, int shared_bytes) {
  if (size <= kSlab)
    return that_fits<Shared<1, 128, 128, 8, kGeneral>, Shared<1, 128, 64, 8, kGeneral>>(
        dtype, shared_bytes);
  if (size <= 2 * kSlab)
    return that_fits<Shared<2, 128, 64, 8, kGeneral>, Shared<2, 64, 64, 8, kGeneral>>(dtype,
                                                                                      shared_bytes);
  return that_fits<Shared<4, 64, 64, 8, kGeneral>, Shared<4, 32, 32, 4, kGeneral>>(dtype,
                                                                                   shared_bytes);
}

}  // namespace

Kernel mma_kernel(const pk_attention_params& p, int shared_bytes) {
  const auto choose = is_general(p) ? for_size<true> : for_size<false>;
  return choose(std::max(p.head_size, p.value_size), p.q.dtype, shared_bytes);
}

}  // namespace pk::attention
