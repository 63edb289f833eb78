// What a FlashMask and an additive or bool mask hide.
#pragma once

#include "ops/attention/sequences.h"

namespace pk::attention {

// An fp32 number this large has no fraction, so an lse of this size cannot give a query's weights.
// Forwards give one, of either sign, to a query that sees no key.
constexpr float kMaskedRowLse = 0x1p23f;
constexpr float kHidingTerm = -2 * kMaskedRowLse;  // Leaves no weight beside any usable lse.

// What an element of a mask adds to its score; -inf if it hides.
template <typename M>
PK_INLINE float mask_term(M element) {
  if constexpr (std::is_same_v<M, uint8_t>) {
    return element ? 0 : -INFINITY;
  } else {
    return to_float(element) <= kHidingTerm ? -INFINITY : to_float(element);
  }
}

// Returns body(M{}) with the storage type of the mask.
template <typename Body>
PK_INLINE auto with_mask_type(const pk_tensor& mask, const Body& body) {
  if (mask.dtype == PK_FLOAT32) return body(float{});
  if (mask.dtype == PK_FLOAT16) return body(Half{});
  return mask.dtype == PK_BFLOAT16 ? body(BFloat16{}) : body(uint8_t{});
}

template <typename Index>
struct alignas(4 * sizeof(Index)) TwoRanges {
  Index begin[2], end[2];  // Half-open.

  PK_INLINE bool in_range(int range, Index index) const {
    return begin[range] <= index && index < end[range];
  }
  PK_INLINE bool contains(Index index) const { return in_range(0, index) || in_range(1, index); }
};

// The queries from which the sequence's band and a FlashMask hide a key. Range 0 is in the lower
// triangle of the scores and range 1 in the upper, which causal hides.
template <typename Index>
PK_INLINE TwoRanges<int64_t> hidden_queries(const pk_attention_params& p,
                                            const SequenceOf<Index>& sequence, int64_t head,
                                            int64_t key) {
  const auto seen_by = sequence.queries_that_see(key);
  if (seen_by.begin >= seen_by.end) return {{0, 0}, {p.queries, p.queries}};
  TwoRanges<int64_t> hidden{{seen_by.end, 0}, {p.queries, seen_by.begin}};
  if (!p.row_bounds.data) return hidden;
  const int64_t bound_head = head / (p.heads / p.bound_heads);
  const auto bound = [&](int column) {
    return read_integer(p.row_bounds, sequence.batch, bound_head, key, column);
  };
  if (p.bound_count == 4) return {{bound(0), bound(2)}, {bound(1), bound(3)}};
  hidden.begin[0] = lesser(hidden.begin[0], bound(0));
  if (p.bound_count == 2 && p.causal) hidden.end[0] = bound(1);
  if (p.bound_count == 2 && !p.causal) hidden.end[1] = greater(hidden.end[1], bound(1));
  return hidden;
}

}  // namespace pk::attention
