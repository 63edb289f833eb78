// The attention backward on the CPU (README.md has the formulas). A task is one key head of one
// sequence, so it alone writes its gradients. It keeps dk and dv in fp32 while it takes each tile
// of queries through the blocks of keys that they see.
#include <vector>

#include "ops/attention/query_tile_cpu.h"
#include "ops/attention/valid_dtypes.h"

namespace pk::attention {
namespace {

struct Scratch {
  Scratch(const pk_attention_params& p, Workspace& workspace)
      : size(in_whole_vectors(p.head_size)), value_size(in_whole_vectors(p.value_size)) {
    for (float** each : {&q, &q_rows, &dq}) *each = workspace.take(kTileRows * size);
    for (float** each : {&dout, &dout_rows, &out}) *each = workspace.take(kTileRows * value_size);
    for (float** each : {&weights, &ds, &tangents}) *each = workspace.take(kBlockScores);
    k = workspace.take(kBlockKeys * size), v = workspace.take(kBlockKeys * value_size);
    dk = workspace.take(p.keys * size), dv = workspace.take(p.keys * value_size);
  }

  int64_t size, value_size;             // The pitches of the next four.
  float *q_rows, *dout_rows, *dk, *dv;  // (token, feature)
  float *q, *dq, *dout, *out;           // (feature, row)
  float *weights, *ds, *tangents, *k, *v;
};

void transpose(const QueryTile& tile, const float* from, int64_t size, float* to, int64_t pitch) {
  for (int64_t row = 0; row < tile.rows; ++row) {
    for (int64_t i = 0; i < pitch; ++i)
      to[row * pitch + i] = i < size ? from[i * tile.width + row] : 0;
  }
}

void tile_backward(QueryTile& tile, const Scratch& s) {
  const pk_attention_params& p = tile.p;
  const int64_t width = tile.width, rows = tile.rows, batch = tile.sequence.batch;
  tile.load_transposed(p.q, p.head_size, s.q);
  tile.load_transposed(p.dout, p.value_size, s.dout);
  tile.load_transposed(p.out, p.value_size, s.out);
  transpose(tile, s.q, p.head_size, s.q_rows, s.size);
  transpose(tile, s.dout, p.value_size, s.dout_rows, s.value_size);
  std::fill_n(s.dq, p.head_size * width, 0.f);
  float lse[kTileRows] = {}, delta[kTileRows] = {};
  for (int64_t i = 0; i < p.value_size * width; i += width) {
    for (int64_t row = 0; row < width; ++row) delta[row] += s.dout[i + row] * s.out[i + row];
  }
  for (int64_t row = 0; row < rows; ++row) {
    lse[row] = read(p.lse, batch, tile.head_of(row), tile.query_of(row));
    delta[row] -= read_or_zero(p.dlse, batch, tile.head_of(row), tile.query_of(row));
  }

  tile.for_each_block(s.k, s.v, [&](int64_t first_key, int64_t keys) {
    const int64_t count = keys * width;
    const float scale = p.softmax_scale;
    tile.find_scores(s.k, s.q, keys, s.weights, s.tangents);
    std::fill_n(s.ds, count, 0.f);
    Product{s.ds, s.v, s.dout, keys, p.value_size, width, p.value_size, 1}.add();
    if (p.dropout) tile.apply_dropout(first_key, keys, s.ds);
    for (int64_t i = 0; i < count; i += width) {
      float *weights = s.weights + i, *ds = s.ds + i;
#pragma omp simd
      for (int64_t row = 0; row < width; ++row) {
        const bool is_hidden = (weights[row] == -INFINITY) | (std::abs(lse[row]) >= kMaskedRowLse);
        const float weight = power_of_two((weights[row] - lse[row]) * kLog2E);
        weights[row] = is_hidden ? 0 : weight;
        ds[row] = is_hidden ? 0 : weight * (ds[row] - delta[row]);
      }
    }
    for (int64_t row = 0; p.dmask.data && row < rows; ++row) {
      float* to = address<float>(p.dmask, batch, tile.head_of(row), tile.query_of(row), first_key);
      for (int64_t key = 0; key < keys; ++key)
        to[key * p.dmask.stride[3]] = s.ds[key * width + row];
    }
    if (p.softcap) {
      for (int64_t i = 0; i < count; ++i)
        s.ds[i] = s.ds[i] == 0 ? 0 : s.ds[i] * (1 - s.tangents[i] * s.tangents[i]);
    }
    for (int64_t i = 0; i < count; ++i) s.ds[i] *= scale;
    if (p.dropout) tile.apply_dropout(first_key, keys, s.weights);

    const int64_t own = first_key - tile.sequence.first_key;
    float *dk = s.dk + own * s.size, *dv = s.dv + own * s.value_size;
    tile.add_weighted({s.dq, s.k, s.ds, p.head_size, keys, width, 1, p.head_size}, s.k,
                      keys * p.head_size);
    tile.add_weighted({dk, s.ds, s.q_rows, keys, rows, s.size, width, 1}, s.q_rows, rows * s.size);
    tile.add_weighted({dv, s.weights, s.dout_rows, keys, rows, s.value_size, width, 1}, s.dout_rows,
                      rows * s.value_size);
  });
  tile.store_transposed(p.dq, p.head_size, s.dq);
}

void key_head_backward(const pk_attention_params& p, const Sequence& sequence, int64_t key_head,
                       const Scratch& s) {
  const int64_t first = sequence.first_key, keys = sequence.end_of_cache - first;
  const int64_t group = p.heads / p.key_heads, step = QueryTile::heads_for(p, sequence);
  std::fill_n(s.dk, keys * s.size, 0.f);
  std::fill_n(s.dv, keys * s.value_size, 0.f);
  for (int64_t head = key_head * group; head < (key_head + 1) * group; head += step) {
    for (int64_t query = sequence.first_query; query < sequence.end_query; query += kTileRows) {
      QueryTile tile(p, sequence, head, query);
      tile_backward(tile, s);
    }
  }
  store(tokens_of(p.dk, sequence.batch, key_head, first, keys, p.head_size), s.dk, s.size);
  store(tokens_of(p.dv, sequence.batch, key_head, first, keys, p.value_size), s.dv, s.value_size);
}

}  // namespace

PK_EXPORT int pk_attention_backward_cpu(const pk_attention_params* params, pk_launch* launch) {
  if (!has_valid_dtypes(*params)) return PK_UNSUPPORTED_DTYPE;
  const pk_attention_params p = with_defaults(*params);
  const int64_t tasks = sequence_count(p) * p.key_heads;
  const int workers = worker_count(tasks, 5 * p.batch * p.heads * p.queries * p.keys * p.head_size);
  Workspace workspace(launch);
  std::vector<Scratch> scratch;
  for (int worker = 0; worker < workers; ++worker) scratch.emplace_back(p, workspace);
  if (!workspace.fits()) return PK_NEEDS_WORKSPACE;
  const bool in_order = all_in_order(p);
  parallel_for(tasks, workers, [&](int64_t task, int worker) {
    key_head_backward(p, sequence_of<int64_t>(p, task / p.key_heads, in_order), task % p.key_heads,
                      scratch[worker]);
  });
  return PK_OK;
}

}  // namespace pk::attention
