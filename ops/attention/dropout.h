// The dropout stream, which is the same in both passes and on both devices.
#pragma once

#include "common/tensor.h"
#include "ops/attention/attention.h"

namespace pk::attention {

// One query's dropout. Its choices are a hash of the seed, the query and the key, so that any
// kernel can repeat them in any order.
class Dropout {
 public:
  Dropout() = default;

  PK_INLINE Dropout(const pk_attention_params& p, uint64_t seed, int64_t batch, int64_t head,
                    int64_t query) {
    const uint64_t row = (batch * p.heads + head) * p.queries + query;
    const uint64_t state = split_mix(seed + row * 0x9e3779b97f4a7c15);
    offset_ = state, pattern_ = state >> 32;
  }

  PK_INLINE static uint64_t seed_of(const pk_attention_params& p) {
    return split_mix(split_mix(*address<int64_t>(p.seed, 0)) + *address<int64_t>(p.seed, 1));
  }

  PK_INLINE static uint32_t threshold_of(double rate) { return rate * 0x1p32; }

  PK_INLINE bool keeps(uint32_t key, uint32_t threshold) const {
    uint32_t bits = key + offset_;
    bits = (bits ^ bits >> 16) * 0x7feb352d ^ pattern_;
    return (bits ^ bits >> 15) * 0x846ca68b >= threshold;
  }

 private:
  PK_INLINE static uint64_t split_mix(uint64_t bits) {
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
  }

  uint32_t offset_ = 0, pattern_ = 0;
};

}  // namespace pk::attention
