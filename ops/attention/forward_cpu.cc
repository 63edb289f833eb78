// The attention forward on the CPU: out = softmax(scores) v, a block of keys at a time, with each
// row's running maximum and total. A task is one tile of queries of the heads that share a key
// head.
#include "ops/attention/query_tile_cpu.h"
#include "ops/attention/valid_dtypes.h"

namespace pk::attention {
namespace {

int64_t scratch_floats(const pk_attention_params& p) {
  return (kTileRows + kBlockKeys) * (p.head_size + p.value_size) + kBlockScores;
}

void tile_forward(QueryTile& tile, float* scratch) {
  const pk_attention_params& p = tile.p;
  const int64_t width = tile.width, size = p.value_size;
  float *q = scratch, *k = q + kTileRows * p.head_size, *out = k + kBlockKeys * p.head_size;
  float *v = out + kTileRows * size, *scores = v + kBlockKeys * size;
  float peaks[kTileRows], totals[kTileRows] = {}, bases[kTileRows], factors[kTileRows];
  std::fill_n(peaks, width, -INFINITY);
  std::fill_n(out, size * width, 0.f);
  tile.load_transposed(p.q, p.head_size, q);
  const auto scale_out = [&] {
    for (int64_t feature = 0; feature < size; ++feature) {
      for (int64_t row = 0; row < width; ++row) out[feature * width + row] *= factors[row];
    }
  };

  tile.for_each_block(k, v, [&](int64_t first_key, int64_t keys) {
    tile.find_scores(k, q, keys, scores, scores);
    std::copy_n(peaks, width, bases);
    for (const float* own = scores; own < scores + keys * width; own += width) {
      for (int64_t row = 0; row < width; ++row) bases[row] = std::max(bases[row], own[row]);
    }
    float sums[kTileRows] = {};
    for (int64_t row = 0; row < width; ++row) {
      const float peak = bases[row];
      bases[row] = peak == -INFINITY ? 0 : peak;
      factors[row] = power_of_two((peaks[row] - bases[row]) * kLog2E);
      peaks[row] = peak;
    }
    for (float* own = scores; own < scores + keys * width; own += width) {
      for (int64_t row = 0; row < width; ++row)
        sums[row] += own[row] = power_of_two((own[row] - bases[row]) * kLog2E);
    }
    for (int64_t row = 0; row < width; ++row) totals[row] = totals[row] * factors[row] + sums[row];
    if (p.dropout) tile.apply_dropout(first_key, keys, scores);
    scale_out();
    tile.add_weighted({out, v, scores, size, keys, width, 1, size}, v, keys * size);
  });

  for (int64_t row = 0; row < width; ++row) {
    if (!tile.sequence.is_valid) totals[row] = NAN;
    factors[row] = totals[row] == 0 ? 0 : 1 / totals[row];
  }
  scale_out();
  tile.store_transposed(p.out, size, out);
  for (int64_t row = 0; row < tile.rows; ++row) {
    write(peaks[row] + std::log(totals[row]), p.lse, tile.sequence.batch, tile.head_of(row),
          tile.query_of(row));
  }
}

}  // namespace

PK_EXPORT int pk_attention_forward_cpu(const pk_attention_params* params, pk_launch* launch) {
  if (!has_valid_dtypes(*params)) return PK_UNSUPPORTED_DTYPE;
  const pk_attention_params p = with_defaults(*params);
  const int64_t tiles = tile_count(p, p.queries, kTileRows), tasks = p.batch * p.key_heads * tiles;
  const int workers =
      worker_count(tasks, p.batch * p.heads * p.queries * p.keys * (p.head_size + p.value_size));
  Workspace workspace(launch);
  float* scratch = workspace.take(workers * scratch_floats(p));
  if (!workspace.fits()) return PK_NEEDS_WORKSPACE;

  const bool in_order = all_in_order(p);
  const auto start = [&](int64_t index) {
    return in_order ? read_integer(p.query_starts, index) : 0;
  };
  parallel_for(tasks, workers, [&](int64_t task, int worker) {
    // The last tiles first: under a causal mask they are the longest.
    int64_t tile = tiles - 1 - task % tiles, index = task / tiles / p.key_heads;
    if (is_packed(p)) {
      index = sequence_at(tile, kTileRows, sequence_count(p), start);
      tile -= first_tile(start(index), index, kTileRows);
    }
    const Sequence sequence = sequence_of<int64_t>(p, index, in_order);
    const int64_t first_query = sequence.first_query + tile * kTileRows;
    const int64_t group = p.heads / p.key_heads, first_head = task / tiles % p.key_heads * group;
    for (int64_t head = first_head;
         head < first_head + group && first_query < sequence.end_query;) {
      QueryTile queries(p, sequence, head, first_query);
      tile_forward(queries, scratch + worker * scratch_floats(p));
      head += queries.heads;
    }
  });
  return PK_OK;
}

}  // namespace pk::attention
