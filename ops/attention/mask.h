// The queries that the causal rule and a FlashMask hide from one key.
#pragma once

#include "common/tensor.h"
#include "ops/attention/attention.h"

namespace pk::attention {

// An fp32 number this large has no fraction, so an lse of this size cannot give a query's weights.
// Forwards give one, of either sign, to a query that sees no key.
constexpr float kMaskedRowLse = 0x1p23f;

template <typename Index>
struct alignas(4 * sizeof(Index)) TwoRanges {
  Index begin[2], end[2];  // Half-open.

  PK_INLINE bool in_range(int range, Index index) const {
    return begin[range] <= index && index < end[range];
  }
  PK_INLINE bool contains(Index index) const { return in_range(0, index) || in_range(1, index); }
};

// Range 0 is in the lower triangle of the scores and range 1 in the upper, which causal hides.
PK_INLINE TwoRanges<int64_t> hidden_queries(const pk_attention_params& p, int64_t batch,
                                            int64_t head, int64_t key) {
  TwoRanges<int64_t> hidden{{0, 0}, {0, p.causal ? key : 0}};
  if (!p.row_bounds.data) return hidden;
  const auto bound = [&](int column) {
    return read_integer(p.row_bounds, batch, head / (p.heads / p.bound_heads), key, column);
  };
  const bool has_end = p.bound_count == 4 || (p.bound_count == 2 && p.causal);
  hidden.begin[0] = bound(0);
  hidden.end[0] = has_end ? bound(1) : p.queries;
  if (p.bound_count == 4) hidden.begin[1] = bound(2);
  if (p.bound_count == 4 || (p.bound_count == 2 && !p.causal))
    hidden.end[1] = bound(p.bound_count - 1);
  return hidden;
}

}  // namespace pk::attention
