// The two formats, and the blocks that share a scale.
#pragma once

#include "common/tensor.h"
#include "ops/fp8/fp8.h"

namespace pk::fp8 {

constexpr int kBlock = 128;
constexpr uint8_t kNan = 0x7f;  // In both formats.

struct Format {
  int mantissa_bits, bias;
  float largest;

  PK_INLINE static constexpr Format of(int64_t code) {
    return code == PK_E4M3 ? Format{3, 7, 448} : Format{2, 15, 57344};
  }

  PK_INLINE uint8_t encoded(float value) const {
    const float magnitude = fabsf(value) < largest ? fabsf(value) : largest;
    const uint32_t bits = bit_cast<uint32_t>(magnitude), dropped = 23 - mantissa_bits;
    const uint32_t rebased = bits - ((127 - bias) << 23);
    const uint32_t normal = (rebased + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
    // The rounder's last place is a subnormal's, so adding it does the rounding.
    const uint32_t rounder = (128 - bias + dropped) << 23;
    const uint32_t subnormal = bit_cast<uint32_t>(magnitude + bit_cast<float>(rounder)) - rounder;
    const uint32_t code = bits < (128u - bias) << 23 ? subnormal : normal;
    return value != value ? kNan : code | (bit_cast<uint32_t>(value) >> 24 & 0x80);
  }

  // E5M2 is fp16's upper byte. E4M3 lacks an infinity, and otherwise fits in fp16 shifted by a bit.
  PK_INLINE float decoded(uint8_t code) const {
    if (mantissa_bits == 2) return to_float(Half{uint16_t(code << 8)});
    const float value = to_float(Half{uint16_t((code & 0x80) << 8 | (code & 0x7f) << 7)}) * 256;
    return (code & 0x7f) == kNan ? NAN : value;
  }

  PK_INLINE float scale_for(float amax) const {
    constexpr float kMost = 0x1p126f;  // Its inverse is still a normal number.
    return amax > 0 && amax < INFINITY ? fminf(largest / amax, kMost) : 1;
  }
};

PK_INLINE bool has_blocks(int64_t scaling) { return scaling >= PK_BY_BLOCK; }

PK_INLINE int64_t block_down(int64_t scaling, int64_t row) {
  return scaling == PK_BY_TENSOR ? 0 : scaling == PK_BY_BLOCK_2D ? row / kBlock : row;
}

PK_INLINE int64_t blocks_down(int64_t scaling, int64_t rows) {
  return scaling == PK_BY_TENSOR ? 1 : scaling == PK_BY_BLOCK_2D ? ceil_div(rows, kBlock) : rows;
}

PK_INLINE int64_t blocks_across(int64_t scaling, int64_t columns) {
  return has_blocks(scaling) ? ceil_div(columns, kBlock) : 1;
}

PK_INLINE float scale_of_block(const pk_fp8_matrix& m, float amax) {
  const float scale = Format::of(m.format).scale_for(amax);
  return has_blocks(m.scaling) ? bit_cast<float>(bit_cast<uint32_t>(scale) & 0x7f800000) : scale;
}

// Of a row's 128 columns with this index.
PK_INLINE float inverse_scale(const pk_fp8_matrix& m, int64_t row, int64_t strip) {
  return *address<float>(m.inverse_scales, block_down(m.scaling, row),
                         has_blocks(m.scaling) ? strip : 0);
}

inline int status_of(const pk_fp8_matrix& m) {
  if (!are_of(PK_UINT8, m.codes) || !are_of(PK_FLOAT32, m.inverse_scales))
    return PK_UNSUPPORTED_DTYPE;
  const bool is_known = (m.format == PK_E4M3 || m.format == PK_E5M2) && m.scaling >= PK_BY_TENSOR &&
                        m.scaling <= PK_BY_BLOCK_2D;
  return is_known ? PK_OK : PK_UNSUPPORTED_LAYOUT;
}

inline int status_of(const pk_fp8_cast_params& p) {
  if (!are_floats(p.x, p.sums, p.norm_weight, p.norm_bias) || !are_of(p.x.dtype, p.up) ||
      !are_of(PK_FLOAT32, p.scale, p.amax, p.mean, p.invvar)) {
    return PK_UNSUPPORTED_DTYPE;
  }
  if (p.norm_weight.data && (p.up.data || (p.rows && !p.invvar.data))) return PK_UNSUPPORTED_LAYOUT;
  PK_RETURN_IF_FAILED(status_of(p.cast));
  return status_of(p.transposed);
}

inline int status_of(const pk_fp8_history_params& p) {
  return are_of(PK_FLOAT32, p.history, p.scales) ? PK_OK : PK_UNSUPPORTED_DTYPE;
}

inline int status_of(const pk_fp8_matmul_params& p) {
  if (!are_floats(p.bias, p.y)) return PK_UNSUPPORTED_DTYPE;
  PK_RETURN_IF_FAILED(status_of(p.a));
  return status_of(p.b);
}

}  // namespace pk::fp8
