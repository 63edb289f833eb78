// The experts' weights, or their gradients, as the kernels address them.
#pragma once

#include "ops/gemm/problem.h"
#include "ops/moe/moe.h"

namespace pk::moe {

inline bool is_present(const pk_experts& weights) { return weights.stacked.data || weights.each; }

template <typename... Experts>
int status_of_weights(const Experts&... all) {
  for (const pk_experts& weights : {all...}) {
    if (is_present(weights) && !is_float(weights.stacked.dtype)) return PK_UNSUPPORTED_DTYPE;
    if (weights.bits == 0) continue;
    if (!weights.each) return PK_UNSUPPORTED_LAYOUT;
    PK_RETURN_IF_FAILED(gemm::status_of({0, 0, 0, weights.bits, weights.group_size}));
  }
  return PK_OK;
}

PK_INLINE void* advanced(void* data, int64_t elements, int64_t dtype) {
  return data ? static_cast<char*>(data) + elements * dtype_bytes(dtype) : nullptr;
}

PK_INLINE pk_tensor from_column(pk_tensor matrix, int64_t column) {
  matrix.data = advanced(matrix.data, column * matrix.stride[1], matrix.dtype);
  return matrix;
}

inline pk_tensor matrix_in(Workspace& workspace, int64_t dtype, int64_t rows, int64_t columns) {
  const int64_t pitch = ceil_div(columns, 8) * 8;  // So that every row is aligned.
  return {workspace.take<char>(rows * pitch * dtype_bytes(dtype)), dtype, {pitch, 1}};
}

// Here `each` is on the device.
struct Matrices : pk_experts {
  int64_t count, inputs, outputs;
  int64_t first_output;  // Where `up` starts, if it is the second half of `gate`.
  int32_t* ranks;        // (count, inputs): the inverse of each `order`, if any expert has one.

  PK_INLINE pk_tensor dense(int64_t expert) const {
    void* data = each ? each[expert].values
                      : advanced(stacked.data, expert * stacked.stride[0], stacked.dtype);
    return from_column({data, stacked.dtype, {stacked.stride[1], stacked.stride[2]}}, first_output);
  }

  PK_INLINE float at(int64_t expert, int64_t input, int64_t output) const {
    if (bits == 0) return read(dense(expert), input, output);
    return bits == 4 ? dequantized<4>(expert, input, first_output + output)
                     : dequantized<8>(expert, input, first_output + output);
  }

 private:
  template <int kBits>
  PK_INLINE float dequantized(int64_t expert, int64_t input, int64_t column) const {
    const pk_expert& own = each[expert];
    const int64_t row = own.order ? ranks[expert * inputs + input] : input;
    if (row < 0) return NAN;
    // A weight has fewer than 2^31 rows, and 32-bit division is several times as fast.
    const int64_t group = group_size ? uint32_t(row) / uint32_t(group_size) : 0;
    const int64_t place = group * outputs + column;
    const int zero = own.zeros ? static_cast<const uint8_t*>(own.zeros)[place] : 1 << (kBits - 1);
    const int code = gemm::code_at<kBits>(own.values, inputs, row, column);
    return (code - zero) * read({own.scales, stacked.dtype, {1}}, place);
  }
};

template <typename Device>
Matrices matrices_on(Device& device, const pk_experts& given, int64_t count, int64_t inputs,
                     int64_t outputs) {
  Matrices m{given, count, inputs, outputs};
  for (int64_t e = 0; m.bits && e < count; ++e) {
    if (!given.each[e].order) continue;
    m.ranks = device.workspace.template take<int32_t>(count * inputs);
    break;
  }
  device.admit(m);
  return m;
}

// Comes before `at`.
template <typename Device>
void invert_orders(Device& device, const Matrices& m) {
  if (!m.ranks) return;
  device.for_each(m.count * m.inputs, 1, [=] PK_ON_DEVICE(int64_t i) { m.ranks[i] = -1; });
  device.for_rows(m.count, m.inputs, [=] PK_ON_DEVICE(int64_t expert, int64_t row) {
    const auto* order = static_cast<const int32_t*>(m.each[expert].order);
    if (order && order[row] >= 0 && order[row] < m.inputs)
      m.ranks[expert * m.inputs + order[row]] = row;
  });
}

}  // namespace pk::moe
