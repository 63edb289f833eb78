// The attention forward for few queries on Hopper: out = softmax(scores) v.
//
// As in the decoding of forward_sm80.cu, a warp runs a job with mma.sync, and a tile's splits may
// share a thread block. Here TMA refills a tile as soon as it is used, and the splits take the
// blocks of keys in turn, so that the GPU reads few stretches of memory at a time.
#include "common/cuda/mma_sm80.cuh"
#include "common/sm90/pipeline.cuh"
#include "ops/attention/forward_warps.cuh"
#include "ops/attention/token_map.cuh"

namespace pk::attention::forward {
namespace {

using namespace pk::sm90;

// With 16 KB tiles, this puts 64 KB in flight on a multiprocessor. More or less is slower.
constexpr int kWarps = 2, kTileElements = 8192;

struct TensorMaps {
  TokenMap<true> k, v;
};

template <int kFeatures_>
struct Shared {
  static constexpr int kFeatures = kFeatures_, kKeys = kTileElements / kFeatures;
  static constexpr int kRows = kMmaRows, kThreads = kWarp;

  Tile<uint16_t, kRows, kFeatures> q;
  Tile<uint16_t, kKeys, kFeatures> k, v;
  Pipeline<1> keys, values;
};

template <typename T, typename S>
__global__ __launch_bounds__(kWarps* kWarp,
                             1) void decode_kernel(const __grid_constant__ Problem p,
                                                   const __grid_constant__ TensorMaps maps) {
  extern __shared__ __align__(1024) char memory[];
  S& s = reinterpret_cast<S*>(memory)[threadIdx.y];
  if (lane() == 0) {
    maps.k.prefetch_descriptor(), maps.v.prefetch_descriptor();
    s.keys.init(1, 1), s.values.init(1, 1);
    cutlass::arch::fence_barrier_init();
  }
  Job job;
  if (!p.find<true>(threadIdx.y * gridDim.x + blockIdx.x, job)) return;
  const int key_head = p.key_head_of(job);
  const auto refill = [&](auto& tile, auto& pipeline, const auto& map, int block) {
    __syncwarp();
    if (block < job.first_block || lane() > 0) return;
    uint64_t* barrier = pipeline.producer_expect(0, sizeof(tile));
    const int batch = job.sequence.batch, first = p.first_key(job, block),
              end = job.sequence.end_key;
    p.spares_l2
        ? map.template load<CacheHint::EVICT_FIRST>(tile, barrier, batch, key_head, first, end)
        : map.load(tile, barrier, batch, key_head, first, end);
  };
  int block = job.end_block - 1;
  refill(s.k, s.keys, maps.k, block), refill(s.v, s.values, maps.v, block);
  copy_queries(p, job, s);
  commit_copies();
  wait_for_batches<0>();
  __syncwarp();

  WarpTile<S::kRows, S::kFeatures, 1, 1> out;
  Softmax softmax;
  const Rows rows{p, job, 0, unsigned(p.tile_heads)};
  for (unsigned use = 0; block >= job.first_block; ++use, block -= p.splits) {
    const int key = p.first_key(job, block);
    WarpTile<S::kRows, S::kKeys, 1, 1> scores;
    s.keys.consumer_wait(use);
    scores.template add_product<T, S::kFeatures, false, false>(s.q, s.k);
    refill(s.k, s.keys, maps.k, block - p.splits);
    if (p.is_masked(job, block))
      mask_scores<false>(scores.sums[0], rows, key, true, false, nullptr);
    if (softmax.raise_peaks(scores.sums[0], p.scale_in_base_2)) softmax.rescale(out.sums[0]);
    softmax.to_weights<false>(scores.sums[0], rows, key);
    const Pack<T, S::kKeys / 2> weights[] = {Pack<T, S::kKeys / 2>::rounded(scores.sums[0])};
    s.values.consumer_wait(use);
    out.add_product(weights, s.v);
    refill(s.v, s.values, maps.v, block - p.splits);
  }
  softmax.finish(rows).store<T>(out.sums[0], rows);
  if (blockDim.y > 1) merge_in_block<T>(p, job);
}

template <typename T, typename S>
int launch_decode(const Problem& p, const pk_launch* context) {
  TensorMaps maps;
  PK_RETURN_IF_FAILED(
      maps.k.describe(p.k, p.batch, p.keys, p.key_heads, p.head_size, S::kKeys, true));
  PK_RETURN_IF_FAILED(
      maps.v.describe(p.v, p.batch, p.keys, p.key_heads, p.value_size, S::kKeys, true));
  const int together = p.merges_in_block ? p.splits : 1;
  const Grid grid{p.jobs() / together, dim3(kWarp, together), together * sizeof(S)};
  return launch(decode_kernel<T, S>, grid, context, p, maps);
}

template <typename S>
Kernel with_sizes(int64_t dtype) {
  const auto launch = dtype == PK_FLOAT16 ? launch_decode<Half, S> : launch_decode<BFloat16, S>;
  return {S::kRows, S::kKeys, kWarps, false, launch, true};
}

}  // namespace

Kernel decoding_kernel(const pk_attention_params& p) {
  const int64_t size = greater(p.head_size, p.value_size);
  if (size <= 64) return with_sizes<Shared<64>>(p.q.dtype);
  return size <= 128 ? with_sizes<Shared<128>>(p.q.dtype) : with_sizes<Shared<256>>(p.q.dtype);
}

}  // namespace pk::attention::forward
