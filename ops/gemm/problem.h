// The layout of a quantised weight (weight_only.h), and the epilogue.
#pragma once

#include "common/activations.h"
#include "common/tensor.h"
#include "ops/gemm/weight_only.h"

namespace pk::gemm {

constexpr int kTileWords = 128, kTileColumns = 16;
constexpr int kLeastGroup = 32;

struct Place {
  int row, column;
};

PK_INLINE constexpr int rows_in_tile(int bits) { return 256 / bits; }

PK_INLINE constexpr Place place_in_tile(int bits, int word, int field) {
  const int pairs = 16 / bits, pair = word % 4 * pairs + field % pairs;
  return {pair / 2 * 8 + word / 4 % 4 * 2 + field / pairs, word / 16 + pair % 2 * 8};
}

// The inverse of `place_in_tile`, for a weight with `inputs` rows.
template <int kBits>
PK_INLINE int code_at(const void* codes, uint64_t inputs, uint64_t row, uint64_t column) {
  constexpr int kRows = rows_in_tile(kBits), kPairs = 16 / kBits;
  const uint64_t tile = column / kTileColumns * ((inputs + kRows - 1) / kRows) + row / kRows;
  const unsigned pair = row % kRows / 8 * 2 + column / 8 % 2;
  const unsigned word = column % 8 * 16 + row % 8 / 2 * 4 + pair / kPairs;
  const unsigned field = pair % kPairs + row % 2 * kPairs;
  return static_cast<const uint32_t*>(codes)[tile * kTileWords + word] >> field * kBits &
         ((1 << kBits) - 1);
}

inline bool is_epilogue(int64_t code) {
  return code >= PK_EPILOGUE_NONE && code <= PK_EPILOGUE_SILU;
}

PK_INLINE Activated activated(int64_t epilogue, float sum) {
  if (epilogue == PK_EPILOGUE_RELU) return {sum < 0 ? 0 : sum, sum > 0 ? 1.f : 0.f};
  if (epilogue == PK_EPILOGUE_GELU) return Gelu::at(sum);
  return epilogue == PK_EPILOGUE_SILU ? Silu::at(sum) : Activated{sum, 1};
}

struct Problem : pk_weight_only_params {
  int64_t tiles_across, tiles_down, groups;
  int group_shift;

  // The parameters must have passed `status_of`.
  explicit Problem(const pk_weight_only_params& p)
      : pk_weight_only_params(p),
        tiles_across(ceil_div(outputs, kTileColumns)),
        tiles_down(ceil_div(inputs, rows_in_tile(bits))),
        groups(group_size ? ceil_div(inputs, group_size) : 1),
        group_shift(group_size ? __builtin_ctz(group_size) : 62) {}

  PK_INLINE int64_t padded_inputs() const { return tiles_down * rows_in_tile(bits); }
  PK_INLINE int64_t group_of(int64_t row) const { return lesser(row >> group_shift, groups - 1); }

  PK_INLINE uint32_t* tile(int64_t across, int64_t down) const {
    return static_cast<uint32_t*>(codes.data) + (across * tiles_down + down) * kTileWords;
  }

  PK_INLINE int zero(int64_t group, int64_t column) const {
    return zeros.data ? *address<uint8_t>(zeros, group, column) : 1 << (bits - 1);
  }

  // -1 if `order` points outside.
  PK_INLINE int64_t input_of(int64_t row) const {
    const int64_t input = order.data ? read_integer(order, row) : row;
    return input >= 0 && input < inputs ? input : -1;
  }

  // The factor of one of the weight's rows, or of its padding.
  PK_INLINE float factor(int64_t token, int64_t row) const {
    if (token >= tokens || row >= inputs) return 0;
    const int64_t input = input_of(row);
    return input < 0 ? NAN : read(x, token, input);
  }

  PK_INLINE void finish(float sum, int64_t token, int64_t column) const {
    if (token < tokens && column < outputs)
      write(activated(activation, sum + read_or_zero(bias, column)).value, y, token, column);
  }
};

inline int status_of(const pk_weight_only_params& p) {
  if (!are_floats(p.scales, p.weight, p.x, p.bias, p.y, p.dy, p.dsums, p.dbias) ||
      !are_of(PK_INT32, p.codes) || !are_of(PK_UINT8, p.zeros) || !are_indices(p.order)) {
    return PK_UNSUPPORTED_DTYPE;
  }
  const int64_t size = p.group_size;
  const bool is_known = (p.bits == 4 || p.bits == 8) &&
                        (size == 0 || size == 32 || size == 64 || size == 128) &&
                        is_epilogue(p.activation);
  return is_known && reinterpret_cast<uintptr_t>(p.codes.data) % 16 == 0 ? PK_OK
                                                                         : PK_UNSUPPORTED_LAYOUT;
}

}  // namespace pk::gemm
