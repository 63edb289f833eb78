// What both CPU passes do with a tile of queries. Its scores are held as (key, row), and its
// features as (feature, row), so that vectors run across the rows and no key is transposed.
#pragma once

#include <algorithm>

#include "common/cpu/cpu.h"
#include "common/cpu/product.h"
#include "common/functions.h"
#include "ops/attention/dropout.h"
#include "ops/attention/mask.h"

namespace pk::attention {

using namespace pk::cpu;
using Sequence = SequenceOf<int64_t>;

constexpr int64_t kTileRows = 64, kBlockKeys = 64, kBlockScores = kTileRows * kBlockKeys;

inline bool all_in_order(const pk_attention_params& p) {
  for (int64_t index = 0; is_packed(p) && index <= p.sequences; ++index) {
    if (!is_in_order(p, index)) return false;
  }
  return true;
}

// Tokens by features.
inline Window tokens_of(const pk_tensor& tensor, int64_t batch, int64_t head, int64_t first,
                        int64_t count, int64_t size) {
  return {tensor,          offset(tensor, batch, first, head), count, tensor.stride[1], size,
          tensor.stride[3]};
}

// Its rows are the same queries of one head, or if they are few, of several heads in turn.
class QueryTile {
 public:
  QueryTile(const pk_attention_params& p, const Sequence& sequence, int64_t first_head,
            int64_t first_query)
      : p(p),
        sequence(sequence),
        first_head(first_head),
        first_query(first_query),
        heads(heads_for(p, sequence)),
        queries(lesser(kTileRows, sequence.end_query - first_query)),
        rows(heads * queries),
        width(in_whole_vectors(rows)) {
    if (!p.dropout) return;
    const uint64_t seed = Dropout::seed_of(p);
    for (int64_t row = 0; row < rows; ++row)
      dropout_[row] = Dropout(p, seed, sequence.batch, head_of(row), query_of(row));
  }

  static int64_t heads_for(const pk_attention_params& p, const Sequence& sequence) {
    return heads_in_tile(p.heads / p.key_heads, sequence.end_query - sequence.first_query,
                         kTileRows);
  }

  int64_t head_of(int64_t row) const { return first_head + row / queries; }
  int64_t query_of(int64_t row) const { return first_query + row % queries; }

  void load_transposed(const pk_tensor& tensor, int64_t size, float* to) const {
    std::fill_n(to, size * width, 0.f);
    for (int64_t head = 0; head < heads; ++head)
      load(transposed(tensor, head, size), to + head * queries, width);
  }

  void store_transposed(const pk_tensor& tensor, int64_t size, const float* from) const {
    for (int64_t head = 0; head < heads; ++head)
      store(transposed(tensor, head, size), from + head * queries, width);
  }

  // Calls body(first key, keys) for each block of keys that some row sees, with `k` and `v` loaded.
  template <typename Body>
  void for_each_block(float* k, float* v, const Body& body) {
    const auto seen = sequence.keys_seen_by(first_query, first_query + queries - 1);
    const int64_t key_head = first_head / (p.heads / p.key_heads);
    for (int64_t first = seen.begin; first < seen.end; first += kBlockKeys) {
      const int64_t keys = lesser(kBlockKeys, seen.end - first);
      is_masked =
          p.mask.data || p.row_bounds.data ||
          !sequence.all_see_all({first_query, first_query + queries}, {first, first + keys});
      if (is_masked && !find_terms(first, keys)) continue;
      load(tokens_of(p.k, sequence.batch, key_head, first, keys, p.head_size), k, p.head_size);
      load(tokens_of(p.v, sequence.batch, key_head, first, keys, p.value_size), v, p.value_size);
      body(first, keys);
    }
  }

  // The block's capped and masked scores. With a cap, `tangents` gets what it multiplies.
  void find_scores(const float* k, const float* q, int64_t keys, float* scores,
                   float* tangents) const {
    const int64_t count = keys * width;
    const float scale = p.softmax_scale, cap = p.softcap;
    std::fill_n(scores, count, 0.f);
    Product{scores, k, q, keys, p.head_size, width, p.head_size, 1}.add();
    if (cap) {
      for (int64_t i = 0; i < count; ++i)
        tangents[i] = hyperbolic_tangent(scores[i] * (scale / cap));
      for (int64_t i = 0; i < count; ++i) scores[i] = cap * tangents[i];
    } else {
      for (int64_t i = 0; i < count; ++i) scores[i] *= scale;
    }
    if (!is_masked) return;
    for (int64_t i = 0; i < count; ++i)
      scores[i] = terms_[i] == -INFINITY ? -INFINITY : scores[i] + terms_[i];
  }

  void apply_dropout(int64_t first_key, int64_t keys, float* values) const {
    const uint32_t threshold = Dropout::threshold_of(p.dropout);
    const float factor = 1 / (1 - p.dropout);
    for (int64_t key = 0; key < keys; ++key, values += width) {
      for (int64_t row = 0; row < width; ++row)
        values[row] = dropout_[row].keeps(first_key + key, threshold) ? values[row] * factor : 0;
    }
  }

  // Adds a product of the block's weights and `features`, none of which may reach a hidden place.
  void add_weighted(const Product& product, const float* features, int64_t count) const {
    const bool is_safe =
        !is_masked || sum_of(count, [&](int64_t i) { return features[i] * 0; }) == 0;
    is_safe ? product.add() : product.add_skipping_zeros();
  }

  const pk_attention_params& p;
  const Sequence sequence;
  const int64_t first_head, first_query, heads, queries, rows, width;
  bool is_masked = false;  // Of the current block.

 private:
  Window transposed(const pk_tensor& tensor, int64_t head, int64_t size) const {
    return {tensor,  offset(tensor, sequence.batch, first_query, first_head + head),
            size,    tensor.stride[3],
            queries, tensor.stride[1]};
  }

  // Says whether any score is seen.
  bool find_terms(int64_t first_key, int64_t keys) {
    std::fill_n(terms_, keys * width, -INFINITY);
    bool is_seen = false;
    for (int64_t head = 0; head < heads; ++head) {
      for (int64_t key = 0; key < keys; ++key)
        is_seen |=
            find_terms(first_head + head, first_key + key, terms_ + key * width + head * queries);
    }
    return is_seen;
  }

  bool find_terms(int64_t head, int64_t key, float* terms) const {
    const auto hidden = hidden_queries(p, sequence, head, key);
    if (p.mask.data) {
      with_mask_type(p.mask, [&](auto type) {
        const auto* mask = address<decltype(type)>(p.mask, sequence.batch, head, first_query, key);
        for (int64_t i = 0; i < queries; ++i) terms[i] = mask_term(mask[i * p.mask.stride[2]]);
      });
    } else {
      std::fill_n(terms, queries, 0.f);
    }
    const auto own = [&](int64_t query) {
      return terms + (std::clamp(query, first_query, first_query + queries) - first_query);
    };
    for (int range : {0, 1}) {
      if (hidden.begin[range] < hidden.end[range])
        std::fill(own(hidden.begin[range]), own(hidden.end[range]), -INFINITY);
    }
    return std::count(terms, terms + queries, -INFINITY) < queries;
  }

  Dropout dropout_[kTileRows];
  float terms_[kBlockScores];
};

}  // namespace pk::attention
