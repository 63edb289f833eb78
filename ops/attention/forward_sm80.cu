// The attention forward with mma.sync: out = softmax(scores) v, for sm_80 and later.
//
// A thread block runs one job (forward_problem.cuh), and each warp owns whole rows of it. For each
// block of keys, v arrives while the warps compute q k^T, and the next k while they use v. A job
// for decoding has one warp, which needs no barrier and so refills a tile as soon as it is used.
// A tile's splits may then share a thread block, which merges them.
#include <algorithm>

#include "common/cuda/mma_sm80.cuh"
#include "ops/attention/forward_warps.cuh"

namespace pk::attention::forward {
namespace {

constexpr int kDecodingWarps = 4;  // On a multiprocessor. More only add splits to merge.

template <int kFeatures_, int kWarps_, int kRowTiles_, int kKeys_, bool kExtras_>
struct Shared {
  static constexpr int kFeatures = kFeatures_, kWarps = kWarps_, kRowTiles = kRowTiles_;
  static constexpr int kKeys = kKeys_, kRows = kWarps * kRowTiles * kMmaRows;
  static constexpr int kThreads = kWarps * kWarp;
  static constexpr bool kExtras = kExtras_, kIsDecoding = kWarps == 1;

  Tile<uint16_t, kRows, kFeatures> q;
  Tile<uint16_t, kKeys, kFeatures> k, v;
};

template <typename T, typename S>
__global__ __launch_bounds__(S::kIsDecoding
                                 ? kDecodingWarps * kWarp
                                 : S::kThreads) void mma_forward_kernel(const Problem p) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(1024) char memory[];
  const unsigned split = S::kIsDecoding ? threadIdx.y : 0;
  S& s = reinterpret_cast<S*>(memory)[split];
  Job job;
  if (!p.find(split * gridDim.x + blockIdx.x, job)) return;
  const int key_head = p.key_head_of(job);
  const auto copy_keys = [&](auto& tile, const pk_tensor& tensor, int64_t size, int block) {
    const int first = p.first_key(job, block);
    const auto row_address = [&](int row) {
      return address<uint16_t>(tensor, job.sequence.batch, first + row, key_head);
    };
    if (block >= 0)
      copy_tile<S::kThreads, S::kIsDecoding>(tile, row_address, tensor.stride[1],
                                             job.sequence.end_key - first, size,
                                             cache_policy(p.spares_l2));
    commit_copies();
  };

  WarpTile<S::kRows, S::kFeatures, S::kWarps, S::kRowTiles> out;
  Softmax softmax[S::kRowTiles];
  const auto rows = [&](int row_tile) {
    return Rows{p, job, unsigned(out.row(row_tile)), unsigned(p.tile_heads)};
  };
  int block = p.next_block(job, job.end_block);
  const auto wait_for_tile = [] {
    wait_for_batches<S::kIsDecoding>();
    S::kIsDecoding ? __syncwarp() : __syncthreads();
  };
  const auto refill = [&](auto&... arguments) {
    __syncwarp();
    copy_keys(arguments...);
  };
  copy_keys(s.k, p.k, p.head_size, block);
  if (block >= 0) copy_queries(p, job, s);
  commit_copies();
  if (S::kIsDecoding) copy_keys(s.v, p.v, p.value_size, block);
  while (block >= 0) {
    const int next = p.next_block(job, block), key = p.first_key(job, block);
    const bool is_masked = p.is_masked(job, block);
    wait_for_tile();
    if (!S::kIsDecoding) copy_keys(s.v, p.v, p.value_size, block);
    WarpTile<S::kRows, S::kKeys, S::kWarps, S::kRowTiles> scores;
    scores.template add_product<T, S::kFeatures, false, false>(s.q, s.k);
    if (S::kIsDecoding) refill(s.k, p.k, p.head_size, next);
    wait_for_tile();
    if (!S::kIsDecoding) copy_keys(s.k, p.k, p.head_size, next);

    if (S::kExtras || is_masked) {
#pragma unroll
      for (int i = 0; i < S::kRowTiles; ++i)
        mask_scores<S::kExtras>(scores.sums[i], rows(i), key, is_masked, p.row_bounds.data,
                                p.hidden_from(job, key));
    }
#pragma unroll
    for (int i = 0; i < S::kRowTiles; ++i) {
      if (softmax[i].raise_peaks(scores.sums[i], p.scale_in_base_2))
        softmax[i].rescale(out.sums[i]);
    }
    Pack<T, S::kKeys / 2> weights[S::kRowTiles];
#pragma unroll
    for (int i = 0; i < S::kRowTiles; ++i) {
      softmax[i].template to_weights<S::kExtras>(scores.sums[i], rows(i), key);
      weights[i] = Pack<T, S::kKeys / 2>::rounded(scores.sums[i]);
    }
    out.add_product(weights, s.v);
    if (S::kIsDecoding) refill(s.v, p.v, p.value_size, next);
    block = next;
  }
#pragma unroll
  for (int i = 0; i < S::kRowTiles; ++i)
    softmax[i].finish(rows(i)).template store<T>(out.sums[i], rows(i));
  if (S::kIsDecoding && blockDim.y > 1) merge_in_block<T>(p, job);
#endif
}

template <typename T, typename S>
int launch_mma(const Problem& p, const pk_launch* context) {
  const int together = p.merges_in_block ? p.splits : 1;
  const Grid grid{p.jobs() / together, dim3(S::kThreads, together), together * sizeof(S)};
  return launch(mma_forward_kernel<T, S>, grid, context, p);
}

template <typename S>
Kernel with_sizes(int64_t dtype) {
  static_assert(sizeof(S) <= 99 << 10);  // The most for a block on sm_86.
  // The system keeps 1 KB for each block, and registers allow at least 8 warps.
  const int fit =
      device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor) / (sizeof(S) + 1024);
  return {S::kRows,
          S::kKeys,
          std::clamp(fit, 1, S::kIsDecoding ? kDecodingWarps : 8 / S::kWarps),
          false,
          dtype == PK_FLOAT16 ? launch_mma<Half, S> : launch_mma<BFloat16, S>,
          S::kIsDecoding};
}

template <int kFeatures, int kRowTiles, int kKeys, int kDecodingKeys, bool kExtras>
Kernel with_features(int64_t dtype, bool is_decoding) {
  return is_decoding ? with_sizes<Shared<kFeatures, 1, 1, kDecodingKeys, kExtras>>(dtype)
                     : with_sizes<Shared<kFeatures, 4, kRowTiles, kKeys, kExtras>>(dtype);
}

template <bool kExtras>
Kernel for_size(int64_t size, int64_t dtype, bool is_decoding) {
  if (size <= 64) return with_features<64, 2, kExtras ? 64 : 128, 64, kExtras>(dtype, is_decoding);
  if (size <= 128) return with_features<128, 2, 64, 32, kExtras>(dtype, is_decoding);
  return with_features<256, 1, 64, 32, kExtras>(dtype, is_decoding);
}

}  // namespace

Kernel mma_kernel(const pk_attention_params& p, bool is_decoding) {
  const auto choose = has_extras(p) ? for_size<true> : for_size<false>;
  return choose(std::max(p.head_size, p.value_size), p.q.dtype, is_decoding);
}

}  // namespace pk::attention::forward
