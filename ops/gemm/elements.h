// Quantising, dequantising and the epilogue's backward, for either device's loops.
#pragma once

#include "ops/gemm/problem.h"

namespace pk::gemm {

constexpr int kSummedTokens = 64;  // For each partial sum of dbias.

// Rounds up, so that no weight is clipped and a tiny scale does not become 0.
template <typename T>
PK_INLINE float not_below(float scale) {
  T rounded = from_float<T>(scale);
  if (to_float(rounded) < scale) ++rounded.bits;
  return to_float(rounded);
}

// The scales and zeros of one group of kColumns neighbouring columns.
template <int kColumns>
PK_INLINE void find_scales(const Problem& p, int64_t group, int64_t first_column) {
  const int columns = lesser(kColumns, p.outputs - first_column);
  const int64_t end = p.group_size ? lesser(p.inputs, (group + 1) * p.group_size) : p.inputs;
  float low[kColumns] = {}, high[kColumns] = {}, nan_unless_finite[kColumns] = {};
  for (int64_t row = group * p.group_size; row < end; ++row) {
    for (int i = 0; i < columns; ++i) {
      const float value = read(p.weight, row, first_column + i);
      low[i] = value < low[i] ? value : low[i], high[i] = value > high[i] ? value : high[i];
      nan_unless_finite[i] += 0 * value;
    }
  }
  const float steps = (1 << p.bits) - 1;
  for (int i = 0; i < columns; ++i) {
    float scale =
        p.zeros.data ? high[i] / steps - low[i] / steps : fmaxf(high[i], -low[i]) / (steps / 2);
    if (p.scales.dtype == PK_FLOAT16) scale = not_below<Half>(scale);
    if (p.scales.dtype == PK_BFLOAT16) scale = not_below<BFloat16>(scale);
    write(scale + nan_unless_finite[i], p.scales, group, first_column + i);
    if (p.zeros.data) {
      *address<uint8_t>(p.zeros, group, first_column + i) =
          scale > 0 ? fminf(rintf(-low[i] / scale), steps) : 0;
    }
  }
}

// Calls body(shift, row, column) for each of a word's fields that lies in the matrix.
template <int kBits, typename Body>
PK_INLINE void for_each_field(const Problem& p, int64_t word, const Body& body) {
  const int64_t tile = word / kTileWords, across = tile / p.tiles_down;
  PK_UNROLL
  for (int field = 0; field < 32 / kBits; ++field) {
    const Place place = place_in_tile(kBits, word % kTileWords, field);
    const int64_t row = (tile - across * p.tiles_down) * rows_in_tile(kBits) + place.row;
    const int64_t column = across * kTileColumns + place.column;
    if (row < p.inputs && column < p.outputs) body(field * kBits, row, column);
  }
}

template <int kBits>
PK_INLINE void quantize_word(const Problem& p, int64_t word) {
  constexpr float kMost = (1 << kBits) - 1;
  const float least = p.zeros.data ? 0 : 1;  // The same range on both sides of zero.
  uint32_t codes = 0;
  for_each_field<kBits>(p, word, [&](int shift, int64_t row, int64_t column) {
    const float scale = read(p.scales, p.group_of(row), column);
    const float steps = scale > 0 ? rintf(read(p.weight, row, column) / scale) : 0;
    const float code = steps + p.zero(p.group_of(row), column);
    codes |= uint32_t(code < least ? least : code > kMost ? kMost : code) << shift;
  });
  p.tile(0, 0)[word] = codes;
}

template <int kBits>
PK_INLINE void dequantize_word(const Problem& p, int64_t word) {
  const uint32_t codes = p.tile(0, 0)[word];
  for_each_field<kBits>(p, word, [&](int shift, int64_t row, int64_t column) {
    const int64_t group = p.group_of(row), input = p.input_of(row);
    const int steps = int(codes >> shift & ((1 << kBits) - 1)) - p.zero(group, column);
    if (input >= 0) write(steps * read(p.scales, group, column), p.weight, input, column);
  });
}

// Writes dsums for a run of tokens in one column, and returns their sum.
PK_INLINE float backward_run(const Problem& p, int64_t run, int64_t column) {
  float total = 0;
  const int64_t end = lesser(p.tokens, (run + 1) * kSummedTokens);
  for (int64_t token = run * kSummedTokens; token < end; ++token) {
    const float slope = p.activation ? activated(p.activation, read(p.y, token, column)).slope : 1;
    const float dsum = read(p.dy, token, column) * slope;
    write(dsum, p.dsums, token, column);
    total += dsum;
  }
  return total;
}

// A task finds the scales of kColumns neighbouring columns.
template <typename Loops, int kColumns>
int quantize(const pk_weight_only_params& params, pk_launch* launch) {
  PK_RETURN_IF_FAILED(status_of(params));
  if (params.order.data) return PK_UNSUPPORTED_LAYOUT;
  const Problem p(params);
  Loops loops(launch);
  const int64_t across = ceil_div(p.outputs, kColumns);
  loops.for_each(p.groups * across, 8 * kColumns * kLeastGroup, [=] PK_ON_DEVICE(int64_t index) {
    find_scales<kColumns>(p, index / across, index % across * kColumns);
  });
  loops.for_each(p.tiles_across * p.tiles_down * kTileWords, 128, [=] PK_ON_DEVICE(int64_t word) {
    p.bits == 4 ? quantize_word<4>(p, word) : quantize_word<8>(p, word);
  });
  return loops.status;
}

template <typename Loops>
int dequantize(const pk_weight_only_params& params, pk_launch* launch) {
  PK_RETURN_IF_FAILED(status_of(params));
  const Problem p(params);
  Loops loops(launch);
  loops.for_each(p.tiles_across * p.tiles_down * kTileWords, 128, [=] PK_ON_DEVICE(int64_t word) {
    p.bits == 4 ? dequantize_word<4>(p, word) : dequantize_word<8>(p, word);
  });
  return loops.status;
}

template <typename Loops>
int backward(const pk_weight_only_params& params, pk_launch* launch) {
  PK_RETURN_IF_FAILED(status_of(params));
  const Problem p(params);
  Loops loops(launch);
  const int64_t runs = ceil_div(p.tokens, kSummedTokens);
  float* partial = loops.workspace.take(runs * p.outputs);
  if (!loops.workspace.fits()) return PK_NEEDS_WORKSPACE;
  loops.for_each(runs * p.outputs, 16 * kSummedTokens, [=] PK_ON_DEVICE(int64_t index) {
    partial[index] = backward_run(p, index / p.outputs, index % p.outputs);
  });
  loops.sum_columns(partial, runs, p.outputs,
                    [=] PK_ON_DEVICE(int64_t column, float sum) { write(sum, p.dbias, column); });
  return loops.status;
}

}  // namespace pk::gemm
