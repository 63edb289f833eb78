// The attention backward with mma.sync, for sm_80 and later.
//
// A thread block runs one job (attention_problem.cuh). For each tile of queries, its warps share
// out
//   1. s^T = k q^T and dp^T = v dout^T, from which p^T and ds^T go to shared memory;
//   2. dv += p^T dout and dk += ds^T q, after which the next tile's copies start;
//   3. ds k, which is added to dq's sums.
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "paddle_bwd_ops/attention_fragments.cuh"
#include "paddle_bwd_ops/attention_tile.cuh"
#include "paddle_bwd_ops/attention_turns.cuh"

namespace pk::attention {
namespace {

// One warp's rectangle of a kRows x kColumns product.
template <int kRows, int kColumns, int kWarps>
struct Share {
  static constexpr int kArea = kRows * kColumns / kWarps;
  static constexpr int kBands = kArea >= 1024 ? 2 : 1, kWidth = kArea / (kBands * kBand);
  float sums[kBands][kWidth / 2] = {};

  __device__ static int row(int band = 0) {
    return (threadIdx.x / kWarp / (kColumns / kWidth) * kBands + band) * kBand;
  }
  __device__ static int column() { return threadIdx.x / kWarp % (kColumns / kWidth) * kWidth; }

  // Adds a b^T. An operand's inner dimension is along its rows, or if transposed down its columns.
  template <typename T, int kInner, bool kTransposedA, bool kTransposedB, typename A, typename B>
  __device__ void add_product(A& a, B& b) {
    using Atom = std::conditional_t<std::is_same_v<T, Half>, cute::SM80_16x8x16_F32F16F16F32_TN,
                                    cute::SM80_16x8x16_F32BF16BF16F32_TN>;
    // ldmatrix takes the rows of four 8 x 8 matrices from the four eighths of the warp.
    const int within = lane() % 8, second = lane() / 8 % 2 * 8, third = lane() / 16 * 8;
    const unsigned own_a = kTransposedA ? a.offset(within + third, row() + second)
                                        : a.offset(row() + within + second, third);
    const unsigned own_b = kTransposedB ? b.offset(within + second, column() + third)
                                        : b.offset(column() + within + third, second);
#pragma unroll
    for (int inner = 0; inner < kInner; inner += 16) {
      uint32_t x[kBands][4], y[4];
#pragma unroll
      for (int band = 0; band < kBands; ++band)
        load<kTransposedA>(x[band], a, own_a, band * kBand, inner);
#pragma unroll
      for (int first = 0; first < kWidth; first += 16) {
        load<kTransposedB>(y, b, own_b, first, inner);
#pragma unroll
        for (int i = 0; i < 2 * kBands; ++i) {
          const uint32_t *left = x[i / 2], *right = y + i % 2 * 2;
          float* d = sums[i / 2] + first / 2 + i % 2 * 4;
          Atom::fma(d[0], d[1], d[2], d[3], left[0], left[1], left[2], left[3], right[0], right[1],
                    d[0], d[1], d[2], d[3]);
        }
      }
    }
  }

  __device__ void add_offsets(const Offsets* offsets, Offset which) {
    const uint32_t left = selector(which);
#pragma unroll
    for (int first = 0; first < kWidth; first += 8) {
      const uint32_t right = reinterpret_cast<const uint32_t*>(offsets + column() + first)[lane()];
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        float* d = sums[band] + first / 2;
        cute::SM80_16x8x8_F32BF16BF16F32_TN::fma(d[0], d[1], d[2], d[3], left, left, right, d[0],
                                                 d[1], d[2], d[3]);
      }
    }
  }

  template <typename T, typename To>
  __device__ void store_rounded(To& tile) const {
    const unsigned own = tile.offset(row() + lane() / 4, column() + lane() % 4 * 2);
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const auto pack = Pack<T, kWidth / 2>::rounded(sums[band]);
#pragma unroll
      for (int i = 0; i < kWidth / 4; ++i)
        at_byte<uint32_t>(&tile, tile.moved(own, band * kBand + i % 2 * 8, i / 2 * 8)) =
            pack.words[i];
    }
  }

 private:
  template <bool kTransposed, typename From>
  __device__ static void load(uint32_t (&words)[4], From& tile, unsigned own, int outer,
                              int inner) {
    using Atom = std::conditional_t<kTransposed, cute::SM75_U16x8_LDSM_T, cute::SM75_U32x4_LDSM_N>;
    const unsigned at = kTransposed ? tile.moved(own, inner, outer) : tile.moved(own, outer, inner);
    Atom::copy(at_byte<cute::uint128_t>(&tile, at), words[0], words[1], words[2], words[3]);
  }
};

template <int kSlabs_, int kKeys_, int kQueries_, int kWarps_>
struct Shared {
  static constexpr int kSlabs = kSlabs_, kKeys = kKeys_, kQueries = kQueries_, kWarps = kWarps_;
  static constexpr int kFeatures = kSlabs * kSlab, kThreads = kWarps * kWarp;

  Tile<kKeys, kFeatures> k, v;
  Tile<kQueries, kFeatures> q, dout;
  Tile<kKeys, kQueries> weights, ds;
  Offsets offsets[kQueries];
  int job_index;
};

// Rows and features beyond the tensor's become zeros.
template <int kThreads, int kRows, int kColumns>
__device__ void copy_tile(Tile<kRows, kColumns>& tile, const Problem& p, const pk_tensor& tensor,
                          int batch, int head, int first_row, int rows) {
  constexpr int kChunks = kColumns / 8, kRowsAtOnce = kThreads / kChunks;
  const int row = threadIdx.x / kChunks, feature = threadIdx.x % kChunks * 8;
  const int rows_left = feature < p.head_size ? rows - first_row - row : 0;
  const Half* from = address<Half>(tensor, batch, first_row + row, head) + feature;
#pragma unroll
  for (int down = 0; down < kRows; down += kRowsAtOnce, from += kRowsAtOnce * tensor.stride[1])
    copy_async<16>(tile.at(tile.offset(row + down, feature)), from, down < rows_left);
}

template <typename S>
__device__ void copy_queries(const Problem& p, S& s, int batch, int head, int tile) {
  const int query = tile * S::kQueries;
  copy_tile<S::kThreads>(s.q, p, p.q, batch, head, query, p.queries);
  copy_tile<S::kThreads>(s.dout, p, p.dout, batch, head, query, p.queries);
  if (const int own = threadIdx.x; own < S::kQueries)
    copy_async<16>(s.offsets + own, p.offsets_of(p.head_index(batch, head), query + own));
  commit_copies();
}

template <typename T, typename S>
__device__ void share_weights(const Problem& p, S& s, int batch, int head, int plan, int block,
                              int tile) {
  Share<S::kKeys, S::kQueries, S::kWarps> weights, ds;
  if (Ranges(p.block_plan(plan, block).masked).contains(tile)) {
#pragma unroll
    for (int band = 0; band < weights.kBands; ++band) {
      start_from_mask(weights.sums[band], p, batch, head, plan,
                      block * S::kKeys + weights.row(band), tile * S::kQueries + weights.column());
    }
  }
  weights.add_offsets(s.offsets, kScoreOffset);
  ds.add_offsets(s.offsets, kProductOffset);
  weights.template add_product<T, S::kFeatures, false, false>(s.k, s.q);
#pragma unroll
  for (auto& band : weights.sums) to_weights(band, p);
  ds.template add_product<T, S::kFeatures, false, false>(s.v, s.dout);
#pragma unroll
  for (int band = 0; band < ds.kBands; ++band)
    to_score_gradients(ds.sums[band], weights.sums[band]);
  weights.template store_rounded<T>(s.weights);
  ds.template store_rounded<T>(s.ds);
}

template <typename T, typename S>
__device__ void add_dq(const Problem& p, S& s, int head_index, int plan, int block, int tile) {
  Share<S::kQueries, S::kFeatures, S::kWarps> dq;
  dq.template add_product<T, S::kKeys, true, true>(s.ds, s.k);
  int* counter = turn_counter(p, head_index, tile, threadIdx.x / kWarp);
  if (p.deterministic) wait_for_turn(counter, turn_of(p, plan, block, tile));
#pragma unroll
  for (int band = 0; band < dq.kBands; ++band) {
    float* to =
        p.dq_sums.fragment(head_index, tile * S::kQueries + dq.row(band), dq.column()) + lane();
#pragma unroll
    for (int i = 0; i < dq.kWidth / 2; ++i) {
      // atomicAdd would wait for the old value.
      asm volatile("red.relaxed.gpu.global.add.f32 [%0], %1;" ::"l"(to + i * kWarp),
                   "f"(dq.sums[band][i]));
    }
  }
  if (p.deterministic) {
    __threadfence();
    __syncwarp();
    if (lane() == 0) pass_turn(counter, block);
  }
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
  copy_tile<S::kThreads>(s.k, p, p.k, batch, p.key_head_of(job), first_key, p.keys);
  copy_tile<S::kThreads>(s.v, p, p.v, batch, p.key_head_of(job), first_key, p.keys);

  Share<S::kKeys, S::kFeatures, S::kWarps> dk, dv;
  for (int head = p.first_head_of(job), end = head + p.job_heads; head < end; ++head) {
    const int plan = p.plan_of(batch, head);
    const Ranges& skipped = p.block_plan(plan, job.block).skipped;
    int tile = next_tile(skipped, p.tiles);
    copy_queries(p, s, batch, head, tile);
    while (tile >= 0) {
      const int next = next_tile(Ranges(skipped), tile);
      wait_for_batches<0>();
      __syncthreads();
      share_weights<T>(p, s, batch, head, plan, job.block, tile);
      __syncthreads();
      dv.template add_product<T, S::kQueries, false, true>(s.weights, s.dout);
      dk.template add_product<T, S::kQueries, false, true>(s.ds, s.q);
      __syncthreads();
      if (next >= 0) copy_queries(p, s, batch, head, next);
      add_dq<T>(p, s, p.head_index(batch, head), plan, job.block, tile);
      tile = next;
    }
  }
#pragma unroll
  for (int band = 0; band < dk.kBands; ++band) {
    const int key = first_key + dk.row(band);
    store_band<T, false>(dk.sums[band], p.scale, p, p.dk, p.dk_sums, job, key, dk.column());
    store_band<T, false>(dv.sums[band], 1, p, p.dv, p.dv_sums, job, key, dv.column());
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

}  // namespace

Kernel mma_kernel(const pk_attention_params& p, int shared_bytes) {
  if (p.head_size <= kSlab)
    return that_fits<Shared<1, 128, 128, 8>, Shared<1, 128, 64, 8>>(p.q.dtype, shared_bytes);
  if (p.head_size <= 2 * kSlab)
    return that_fits<Shared<2, 128, 64, 8>, Shared<2, 64, 64, 8>>(p.q.dtype, shared_bytes);
  return that_fits<Shared<4, 64, 64, 8>, Shared<4, 32, 32, 4>>(p.q.dtype, shared_bytes);
}

}  // namespace pk::attention
