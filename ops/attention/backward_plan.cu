// Finds, for each block of keys, the tiles of queries to skip and those that need the mask.
//
// One thread block plans one block of keys. From the causal rule and a FlashMask, a tile is skipped
// if it lies in the same hidden range of every key. An additive mask is read, a warp to a tile: the
// two longest runs of hidden tiles are skipped, and the longest run of zeros is not masked.
#include "ops/attention/backward_problem.cuh"

namespace pk::attention {
namespace {

constexpr int kMostWarps = 32;
constexpr float kHidingTerm = -2 * kMaskedRowLse;  // Leaves no weight beside any usable lse.

// The two longest runs of tiles with some property, the longest first.
struct LongestRuns {
  Ranges runs{};
  int start = 0;

  __device__ void end_before(int tile) {
    if (tile - start > runs.end[0] - runs.begin[0]) {
      runs = {{start, runs.begin[0]}, {tile, runs.end[0]}};
    } else if (tile - start > runs.end[1] - runs.begin[1]) {
      runs = {{runs.begin[0], start}, {runs.end[0], tile}};
    }
    start = tile + 1;
  }
};

enum TileContents { kSomeSeen = 1, kSomeMasked = 2 };

template <typename M>
__device__ int read_tile(const Problem& p, const M* mask, const Ranges* hidden, int keys,
                         int tile) {
  constexpr int kRows = 8;
  const int end = lesser(p.queries, int64_t{tile + 1} * p.tile_queries);
  int contents = keys < p.block_keys ? kSomeMasked : 0;
  for (int first = tile * p.tile_queries; first < end; first += kRows) {
    bool seen = false, masked = false;
    for (int key = threadIdx.x % kWarp; key < keys; key += kWarp) {
      const Ranges own = hidden[key];
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const int query = min(first + row, end - 1);
        const float term = to_float(mask[offset(p.mask, 0, 0, query, key)]);
        seen |= !(term <= kHidingTerm) & !own.contains(query);
        masked |= (term != 0) | own.contains(query);
      }
    }
    if (__any_sync(kAllLanes, seen)) contents |= kSomeSeen;
    if (__any_sync(kAllLanes, masked)) contents |= kSomeMasked;
    if (contents == (kSomeSeen | kSomeMasked)) break;
  }
  return contents;
}

template <typename M>
__device__ BlockPlan plan_from_mask(const Problem& p, const M* mask, const Ranges* hidden,
                                    int keys) {
  __shared__ int contents[kMostWarps];
  LongestRuns unseen, plain;
  const int warp = threadIdx.x / kWarp;
  for (int first = 0; first < p.tiles; first += kMostWarps) {
    const int found = first + warp < p.tiles ? read_tile(p, mask, hidden, keys, first + warp) : 0;
    if (threadIdx.x % kWarp == 0) contents[warp] = found;
    __syncthreads();
    for (int tile = first; warp == 0 && tile < min(first + kMostWarps, p.tiles); ++tile) {
      if (contents[tile - first] & kSomeSeen) unseen.end_before(tile);
      if (contents[tile - first] & kSomeMasked) plain.end_before(tile);
    }
    __syncthreads();
  }
  unseen.end_before(p.tiles);
  plain.end_before(p.tiles);
  return {unseen.runs, {{0, plain.runs.end[0]}, {plain.runs.begin[0], p.tiles}}};
}

// For the first warp.
__device__ BlockPlan plan_from_ranges(const Problem& p, const Ranges* hidden, int keys) {
  const auto least = [&](int v) { return warp_reduce(v, [](int a, int b) { return min(a, b); }); };
  const auto most = [&](int v) { return warp_reduce(v, [](int a, int b) { return max(a, b); }); };
  const auto tile_from = [&](int query) { return (query + p.tile_queries - 1) / p.tile_queries; };
  BlockPlan plan;
#pragma unroll
  for (int range = 0; range < 2; ++range) {
    int all_begin = 0, all_end = p.queries, any_begin = p.queries, any_end = 0;
    for (int key = threadIdx.x; key < p.block_keys; key += kWarp) {
      const int begin = hidden[key].begin[range], end = hidden[key].end[range];
      if (key < keys) all_begin = max(all_begin, begin), all_end = min(all_end, end);
      if (begin < end) any_begin = min(any_begin, begin), any_end = max(any_end, end);
    }
    all_end = least(all_end);
    plan.skipped.begin[range] = tile_from(most(all_begin));
    plan.skipped.end[range] = all_end == p.queries ? p.tiles : all_end / p.tile_queries;
    plan.masked.begin[range] = least(any_begin) / p.tile_queries;
    plan.masked.end[range] = tile_from(most(any_end));
  }
  return plan;
}

__global__ __launch_bounds__(kMostWarps* kWarp) void plan_kernel(const Problem p) {
  __shared__ Ranges hidden[kMostKeys];
  const int index = blockIdx.x / p.blocks, first_key = blockIdx.x % p.blocks * p.block_keys;
  const int per_batch = p.heads / p.plan_heads;
  const int batch = index / per_batch, head = index % per_batch * p.plan_heads;
  const int keys = lesser(p.block_keys, p.keys - first_key);
  if (const int key = threadIdx.x; key < p.block_keys) {
    const auto clamped = [&](int64_t query) {
      return query < 0 ? 0 : int(lesser(query, p.queries));
    };
    const auto rows = key < keys ? hidden_queries(p, batch, head, first_key + key)
                                 : TwoRanges<int64_t>{{0, 0}, {p.queries, 0}};
    p.hidden[int64_t{blockIdx.x} * p.block_keys + key] =
        hidden[key] = {{clamped(rows.begin[0]), clamped(rows.begin[1])},
                       {clamped(rows.end[0]), clamped(rows.end[1])}};
  }
  __syncthreads();

  const auto from_mask = [&](auto type) {
    return plan_from_mask(p, address<decltype(type)>(p.mask, batch, head, 0, first_key), hidden,
                          keys);
  };
  if (!p.mask.data && threadIdx.x >= kWarp) return;
  BlockPlan plan = !p.mask.data                 ? plan_from_ranges(p, hidden, keys)
                   : p.mask.dtype == PK_FLOAT32 ? from_mask(float{})
                   : p.mask.dtype == PK_FLOAT16 ? from_mask(Half{})
                                                : from_mask(BFloat16{});
  // Keys that nobody sees visit one hidden tile, which gives their gradients as zeros.
  if (next_tile(plan.skipped, p.tiles) < 0) plan = {{{0, 0}, {p.tiles - 1, 0}}, {{}, {p.tiles, 0}}};
  if (threadIdx.x == 0) p.block_plans[blockIdx.x] = plan;
}

}  // namespace

int plan_blocks(const Problem& p, const pk_launch* context) {
  const unsigned threads = p.mask.data ? kMostWarps * kWarp : kMostKeys;
  return launch(plan_kernel, {int64_t{p.plans} * p.blocks, threads}, context, p);
}

}  // namespace pk::attention
