// Finds, for each block of keys, the tiles of queries to skip and those that need the mask.
//
// One thread block plans one block of keys. From the band and a FlashMask, a tile is skipped
// if it lies in the same hidden range of every key. A mask is read, a warp to a tile: the
// two longest runs of hidden tiles are skipped, and the longest run of zeros is not masked.
#include "ops/attention/plan.cuh"

namespace pk::attention {
namespace {

constexpr int kMostWarps = 32;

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
__device__ int read_tile(const Tiling& p, const M* mask, const Ranges* hidden, int keys, int tile) {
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
        const float term = mask_term(mask[offset(p.mask, 0, 0, query, key)]);
        seen |= (term != -INFINITY) & !own.contains(query);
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
__device__ BlockPlan plan_from_mask(const Tiling& p, const M* mask, const Ranges* hidden,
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
__device__ BlockPlan plan_from_ranges(const Tiling& p, const Ranges* hidden, int keys, int rows) {
  const auto least = [&](int v) { return warp_reduce(v, [](int a, int b) { return min(a, b); }); };
  const auto most = [&](int v) { return warp_reduce(v, [](int a, int b) { return max(a, b); }); };
  const auto tile_from = [&](int query) { return (query + p.tile_queries - 1) / p.tile_queries; };
  BlockPlan plan;
#pragma unroll
  for (int range = 0; range < 2; ++range) {
    int all_begin = 0, all_end = rows, any_begin = rows, any_end = 0;
    for (int key = threadIdx.x; key < p.block_keys; key += kWarp) {
      const int begin = hidden[key].begin[range], end = hidden[key].end[range];
      if (key < keys) all_begin = max(all_begin, begin), all_end = min(all_end, end);
      if (begin < end) any_begin = min(any_begin, begin), any_end = max(any_end, end);
    }
    all_end = least(all_end);
    plan.skipped.begin[range] = tile_from(most(all_begin));
    plan.skipped.end[range] = all_end == rows ? p.tiles : all_end / p.tile_queries;
    plan.masked.begin[range] = least(any_begin) / p.tile_queries;
    plan.masked.end[range] = tile_from(most(any_end));
  }
  return plan;
}

// Packed sequences apply their mask to every tile.
PK_INLINE bool reads_mask(const Tiling& p) { return p.mask.data && !is_packed(p); }

__global__ __launch_bounds__(kMostWarps* kWarp, 1) void plan_kernel(const Tiling p) {
  __shared__ Ranges hidden[kMostKeys];
  const int index = blockIdx.x / p.blocks, block = blockIdx.x % p.blocks;
  const int per_batch = p.heads / p.plan_heads;
  const int batch = index / per_batch, head = index % per_batch * p.plan_heads;
  Sequence sequence;
  int key_shift = 0, query_shift = 0, rows = p.queries;
  if (p.table.data) {
    const int own = p.table.index_at(block, p.block_keys, &Sequence::first_key);
    sequence = p.table.data[own];
    key_shift = p.table.shift(own, p.block_keys, &Sequence::first_key);
    query_shift = p.table.shift(own, p.tile_queries, &Sequence::first_query);
    rows = p.tiles * p.tile_queries;
  } else {
    sequence = sequence_of<int>(p, batch);
  }
  const int first_key = block * p.block_keys + key_shift;
  const int keys = min(p.block_keys, sequence.end_key - first_key);
  if (const int key = threadIdx.x; key < p.block_keys) {
    Ranges own{{0, 0}, {p.tiles * p.tile_queries, 0}};  // An unused key, from the padding too.
    if (key < keys && p.table.data) {
      const auto seen_by = sequence.queries_that_see(first_key + key);
      own = seen_by.begin < seen_by.end
                ? Ranges{{seen_by.end - query_shift, 0}, {rows, seen_by.begin - query_shift}}
                : Ranges{{0, 0}, {rows, rows}};
    } else if (key < keys) {
      const auto clamped = [&](int64_t query) { return query < 0 ? 0 : int(lesser(query, rows)); };
      const auto wide = hidden_queries(p, sequence, head, first_key + key);
      own = {{clamped(wide.begin[0]), clamped(wide.begin[1])},
             {clamped(wide.end[0]), clamped(wide.end[1])}};
    }
    p.hidden[int64_t{blockIdx.x} * p.block_keys + key] = hidden[key] = own;
  }
  __syncthreads();

  const auto from_mask = [&](auto type) {
    return plan_from_mask(p, address<decltype(type)>(p.mask, batch, head, 0, first_key), hidden,
                          keys);
  };
  if (!reads_mask(p) && threadIdx.x >= kWarp) return;
  BlockPlan plan =
      reads_mask(p) ? with_mask_type(p.mask, from_mask) : plan_from_ranges(p, hidden, keys, rows);
  if (threadIdx.x > 0) return;
  if (p.mask.data && !reads_mask(p)) plan.masked = {{}, {p.tiles, 0}};
  if (p.spans) {
    // Keys that nobody sees visit one hidden tile, which gives their gradients as zeros.
    if (next_tile(plan.skipped, p.tiles) < 0)
      plan = {{{0, 0}, {p.tiles - 1, 0}}, {{}, {p.tiles, 0}}};
    // Those that are not used read no query for it, as padding may hold anything.
    p.spans[blockIdx.x] = {key_shift, query_shift, sequence.end_key, sequence.end_of_cache,
                           keys > 0 ? sequence.end_query : 0};
  }
  p.block_plans[blockIdx.x] = plan;
}

// One thread block.
__global__ void list_kernel(const Tiling p) {
  bool in_order = true;
  for (int index = threadIdx.x; index < p.table.count; index += blockDim.x)
    in_order &= is_in_order(p, index);
  in_order = __syncthreads_and(in_order);
  for (int index = threadIdx.x; index < p.table.count; index += blockDim.x)
    p.table.data[index] = sequence_of<int>(p, index, in_order);
}

}  // namespace

int list_sequences(const Tiling& p, const pk_launch* context) {
  return launch(list_kernel, {is_packed(p) ? 1 : 0, 256}, context, p);
}

int plan_blocks(const Tiling& p, const pk_launch* context) {
  const unsigned threads = reads_mask(p) ? kMostWarps * kWarp : kMostKeys;
  return launch(plan_kernel, {int64_t{p.plans} * p.blocks, threads}, context, p);
}

}  // namespace pk::attention
