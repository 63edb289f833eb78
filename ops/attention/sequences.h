// A sequence is a batch row, or one of those that are packed into a row. Its lengths, the causal
// rule and the window leave a band of its scores visible.
#pragma once

#include "common/tensor.h"
#include "ops/attention/attention.h"

namespace pk::attention {

inline pk_attention_params with_defaults(pk_attention_params p) {
  if (!p.value_size) p.value_size = p.head_size;
  if (!p.softmax_scale) p.softmax_scale = 1 / std::sqrt(static_cast<float>(p.head_size));
  for (int64_t& side : p.window) side = side > p.queries + p.keys ? 0 : side;
  return p;
}

template <typename Index>
struct Interval {
  Index begin, end;  // Half-open, and empty unless begin < end.
};

// Queries and keys are counted from the start of the batch row.
template <typename Index>
struct SequenceOf {
  Index batch, first_query, end_query, first_key;
  Index end_key, end_of_cache;  // Of the keys that are used, and of all that it owns.
  Index least, most;            // The band: bounds on key - query, inclusive.
  bool is_valid;

  PK_INLINE Interval<Index> queries_that_see(Index key) const {
    if (key >= end_key) return {};
    return {Index(greater(first_query, key - most)), Index(lesser(end_query, key - least + 1))};
  }

  // Those that any of the queries from `first` to `last` sees.
  PK_INLINE Interval<Index> keys_seen_by(Index first, Index last) const {
    const Index begin = first + least, end = last + most + 1;
    return {begin > first_key ? begin : first_key, end < end_key ? end : end_key};
  }

  PK_INLINE bool all_see_all(Interval<Index> queries, Interval<Index> keys) const {
    const auto common = keys_seen_by(queries.end - 1, queries.begin);
    return common.begin <= keys.begin && keys.end <= common.end;
  }
};

PK_INLINE bool is_packed(const pk_attention_params& p) { return p.query_starts.data; }

// The tokens after the last packed sequence make one more, which uses none of its keys.
PK_INLINE int64_t sequence_count(const pk_attention_params& p) {
  return is_packed(p) ? p.sequences + 1 : p.batch;
}

// Whether a packed sequence starts at 0 if it is the first, and ends no earlier than it starts.
PK_INLINE bool is_in_order(const pk_attention_params& p, int64_t index) {
  const auto holds = [&](const pk_tensor& starts, int64_t total) {
    const int64_t start = read_integer(starts, index);
    return (index > 0 || start == 0) &&
           start <= (index == p.sequences ? total : read_integer(starts, index + 1));
  };
  return holds(p.query_starts, p.queries) && holds(p.key_starts, p.keys);
}

// Unless all are in order, the last sequence has every token, and is invalid.
template <typename Index>
PK_INLINE SequenceOf<Index> sequence_of(const pk_attention_params& p, int64_t index,
                                        bool all_in_order = true) {
  const bool is_rest = is_packed(p) && index == p.sequences;
  const auto tokens = [&](const pk_tensor& starts, int64_t total) -> Interval<int64_t> {
    if (!is_packed(p)) return {0, total};
    if (!all_in_order) return {0, is_rest ? total : 0};
    return {read_integer(starts, index), is_rest ? total : read_integer(starts, index + 1)};
  };
  const auto queries = tokens(p.query_starts, p.queries), keys = tokens(p.key_starts, p.keys);
  const int64_t owned = keys.end - keys.begin;
  const int64_t used = is_rest              ? 0
                       : p.key_lengths.data ? read_integer(p.key_lengths, index)
                                            : owned;
  const bool is_valid = all_in_order && used >= 0 && used <= owned;
  const int64_t end_key = keys.begin + (is_valid ? used : 0);
  const int64_t shift = p.aligns_ends ? end_key - queries.end : keys.begin - queries.begin;
  const int64_t after = p.causal ? 1 : p.window[1];
  return {Index(is_packed(p) ? 0 : index),
          Index(queries.begin),
          Index(queries.end),
          Index(keys.begin),
          Index(end_key),
          Index(keys.end),
          Index(p.window[0] ? greater(shift - p.window[0] + 1, -queries.end) : -queries.end),
          Index(after ? lesser(shift + after - 1, keys.end) : keys.end),
          is_valid};
}

// Packed sequences share no tile. Each starts at this one, which leaves room for those before it
// whatever their lengths, so that the host need not know them.
template <typename Index>
PK_INLINE Index first_tile(Index first_token, Index sequence, Index tile_size) {
  return first_token / tile_size + sequence;
}

// In a batch row.
inline int64_t tile_count(const pk_attention_params& p, int64_t tokens, int64_t tile_size) {
  return is_packed(p) ? first_tile(tokens, p.sequences + 1, tile_size)
                      : ceil_div(tokens, tile_size);
}

// The last of `count` packed sequences that starts at or before the tile.
template <typename Index, typename FirstToken>
PK_INLINE Index sequence_at(Index tile, Index tile_size, Index count,
                            const FirstToken& first_token) {
  Index low = 0, high = count;
  while (high - low > 1) {
    const Index middle = low + (high - low) / 2;
    (first_tile(first_token(middle), middle, tile_size) <= tile ? low : high) = middle;
  }
  return low;
}

// The most heads of a group whose queries fit together in a tile of `rows`; at least 1.
inline int64_t heads_in_tile(int64_t group, int64_t queries, int64_t rows) {
  int64_t heads = greater(1, lesser(group, rows / greater(queries, 1)));
  while (group % heads) --heads;
  return heads;
}

}  // namespace pk::attention
