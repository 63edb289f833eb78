// Checks a quantised weight's tensors against its format.
#pragma once

#include "common/binding/tensor_cores.h"
#include "ops/gemm/problem.h"

namespace pk::binding {

struct QuantizedWeight {
  Tensor codes, scales, zeros, order;
  int64_t inputs;
  int bits, group_size;
};

inline gemm::Problem sizes_of(const Call& call, int64_t inputs, int64_t outputs, int bits,
                              int group_size) {
  const pk_weight_only_params p{0, inputs, outputs, bits, group_size};
  call.require(inputs >= 0 && gemm::status_of(p) == PK_OK, "no weight has ", inputs, " rows, ",
               bits, " bits and groups of ", group_size);
  return gemm::Problem(p);
}

inline Shape codes_shape(const gemm::Problem& p) {
  return {p.tiles_across, p.tiles_down, gemm::kTileWords};
}

inline pk_weight_only_params describe(const Call& call, QuantizedWeight& w) {
  const int64_t outputs = call.shape("scales", w.scales, 2)[1];
  gemm::Problem p = sizes_of(call, w.inputs, outputs, w.bits, w.group_size);
  p.scales = call.floats("scales", w.scales, {p.groups, outputs});
  p.zeros = call.typed("zeros", w.zeros, {p.groups, outputs}, DataType::UINT8);
  p.order = call.integers("order", w.order, {w.inputs});
  call.typed("codes", w.codes, codes_shape(p), DataType::INT32);
  w.codes = contiguous(w.codes);
  p.codes = view(w.codes);
  return p;
}

}  // namespace pk::binding
