// One token's loss from the sums over its logits, and each logit's gradient.
#pragma once

#include "common/functions.h"
#include "common/tensor.h"
#include "ops/loss/loss.h"

namespace pk::loss {

using Params = pk_cross_entropy_params;

inline bool has_valid_dtypes(const Params& p) {
  return is_float(p.logits.dtype) && are_of(p.logits.dtype, p.dlogits) && are_indices(p.labels) &&
         are_floats(p.bias, p.lse, p.losses, p.dlosses, p.loss, p.divisor);
}

inline int status_of_both_passes(const Params& p) {
  if (!has_valid_dtypes(p)) return PK_UNSUPPORTED_DTYPE;
  return p.loss.data || p.divisor.data || p.vocabulary ? PK_UNSUPPORTED_LAYOUT : PK_OK;
}

// Over some of a token's logits.
struct Sums {
  float peak = -INFINITY;
  float weights = 0;  // Of exp(x - peak).
  float logits = 0;

  // Returns what to subtract from a logit before its weight is added.
  PK_INLINE float raise_peak(float candidate) {
    const float raised = candidate > peak ? candidate : peak;
    const float base = raised == -INFINITY ? 0 : raised;
    weights *= power_of_two((peak - base) * kLog2E);
    peak = raised;
    return base;
  }
};

PK_INLINE float capped(float logit, float softcap) {
  return softcap * hyperbolic_tangent(logit * reciprocal(softcap));
}

struct Token {
  int64_t batch, index, column;  // The label's column need not be among these logits.
  bool is_ignored, is_valid;

  PK_INLINE Token(const Params& p, int64_t row) : batch(row / p.tokens), index(row % p.tokens) {
    const int64_t label = read_integer(p.labels, batch, index);
    is_ignored = label == p.ignore_index;
    is_valid = label >= 0 && label < vocabulary(p);
    column = is_valid ? label - p.first_label : -1;
  }

  PK_INLINE static int64_t vocabulary(const Params& p) {
    return p.vocabulary ? p.vocabulary : p.width;
  }

  PK_INLINE void write_loss(const Params& p, const Sums& sums) const {
    float lse = is_ignored ? 0 : NAN, loss = lse;
    if (is_valid && !is_ignored) {
      float target = 0;
      if (column >= 0 && column < p.width) {
        target = read(p.logits, batch, index, column) + read_or_zero(p.bias, column);
        if (p.softcap) target = capped(target, p.softcap);
      }
      const float smoothing = p.label_smoothing, excess = logf(sums.weights);
      lse = sums.peak + excess;
      // The peak meets the target before the logarithm, so that a small loss keeps its digits.
      loss = p.vocabulary ? -target : sums.peak - target + excess;
      if (smoothing) {
        const float rest = p.vocabulary ? 0 : lse;
        loss = (1 - smoothing) * loss + smoothing * (rest - sums.logits / vocabulary(p));
      }
      if (p.z_loss && !p.vocabulary) loss += float(p.z_loss) * lse * lse;
    }
    write(lse, p.lse, batch, index);
    write(loss, p.losses, batch, index);
  }
};

class Gradient {
 public:
  PK_INLINE Gradient(const Params& p, const Token& token)
      : lse_(read(p.lse, token.batch, token.index)), softcap_(p.softcap) {
    const float smoothing = p.label_smoothing, divisor = p.divisor.data ? read(p.divisor, 0) : 1;
    const float dloss = read(p.dlosses, token.batch, token.index) / divisor;
    per_weight_ = p.z_loss ? dloss * (1 + 2 * float(p.z_loss) * lse_) : dloss;
    of_others_ = smoothing ? -dloss * smoothing / Token::vocabulary(p) : 0;
    of_label_ = of_others_ - dloss * (1 - smoothing);
  }

  template <bool kCaps>
  PK_INLINE float of(float logit, bool is_label) const {
    const float tangent = kCaps ? hyperbolic_tangent(logit * reciprocal(softcap_)) : 0;
    const float weight = power_of_two(((kCaps ? softcap_ * tangent : logit) - lse_) * kLog2E);
    return (weight * per_weight_ + (is_label ? of_label_ : of_others_)) * (1 - tangent * tangent);
  }

  PK_INLINE float per_weight() const { return per_weight_; }

 private:
  float lse_, softcap_, per_weight_, of_others_, of_label_;
};

PK_INLINE void write_reduced(const Params& p, double total, int64_t count) {
  const float divisor = p.averages && count ? count : 1;
  write(divisor, p.divisor, 0);
  write(total / divisor, p.loss, 0);
}

}  // namespace pk::loss
