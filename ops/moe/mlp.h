// The steps of moe_mlp (moe.h), for either device. With a = activation(x gate) * (x up):
//
//   dshare = (dy down^T) . a      da = share dy down^T      ddown = (share a)^T dy
//
// So the backward needs the two sums within a, and neither a nor an expert's result.
#pragma once

#include "ops/moe/products.h"

namespace pk::moe {

inline int status_of(const pk_moe_mlp_params& p) {
  if (!are_floats(p.x, p.dx, p.y, p.dy, p.shares, p.dshares, p.sums) || !are_indices(p.experts))
    return PK_UNSUPPORTED_DTYPE;
  if (!gemm::is_epilogue(p.activation) || p.dgate.bits || p.dup.bits || p.ddown.bits)
    return PK_UNSUPPORTED_LAYOUT;
  if (is_present(p.up) && !p.gate.bits != !p.up.bits) return PK_UNSUPPORTED_LAYOUT;
  return status_of_weights(p.gate, p.up, p.down, p.dgate, p.dup, p.ddown);
}

struct MlpMatrices {
  Matrices gate, up, down;
};

template <typename Device>
MlpMatrices mlp_matrices_on(Device& device, const pk_moe_mlp_params& p, const pk_experts& gate,
                            const pk_experts& up, const pk_experts& down) {
  const int64_t count = p.expert_count, width = p.intermediate;
  const bool has_up = is_present(p.up);
  MlpMatrices m;
  m.gate = matrices_on(device, gate, count, p.hidden, has_up ? width : 2 * width);
  m.up = has_up ? matrices_on(device, up, count, p.hidden, width) : m.gate;
  m.up.first_output = has_up ? 0 : width;
  m.down = matrices_on(device, down, count, width, p.hidden);
  return m;
}

template <typename Device>
void invert_orders(Device& device, const MlpMatrices& m) {
  invert_orders(device, m.gate), invert_orders(device, m.down);
  if (m.up.ranks != m.gate.ranks) invert_orders(device, m.up);
}

// Adds up each token's rows in the order of its choices, times their shares if those are present.
template <typename Device>
void combine(Device& device, const pk_moe_mlp_params& p, const Sorting& sorting, pk_tensor rows,
             pk_tensor shares, pk_tensor out) {
  device.for_rows(p.tokens, p.hidden, [=] PK_ON_DEVICE(int64_t token, int64_t column) {
    float total = 0;
    for (int64_t j = 0; j < sorting.k; ++j) {
      const int64_t row = sorting.row_of_pair[token * sorting.k + j];
      if (row == Sorting::kInvalid) total = NAN;
      if (row >= 0) total += (shares.data ? read(shares, token, j) : 1) * read(rows, row, column);
    }
    write(total, out, token, column);
  });
}

template <typename Device>
int mlp_forward(const pk_moe_mlp_params& p, pk_launch* launch) {
  PK_RETURN_IF_FAILED(status_of(p));
  Device device(launch);
  const Sorting sorting = Sorting::in(device.workspace, p);
  const Schedule& schedule = sorting.schedule;
  const MlpMatrices weights = mlp_matrices_on(device, p, p.gate, p.up, p.down);
  const pk_tensor gated = matrix_in(device.workspace, p.x.dtype, schedule.rows, p.intermediate);
  const pk_tensor results = matrix_in(device.workspace, p.x.dtype, schedule.rows, p.hidden);
  PK_RETURN_IF_FAILED(device.start(p.x.dtype));

  sort(device, sorting);
  if (Device::kMultipliesElements) invert_orders(device, weights);
  const SortedRows x{p.x, sorting.token_of_row};
  RowProduct first{schedule, p.hidden, p.intermediate, x, weights.gate, false, gated};
  first.epilogue = Epilogue::kGated, first.activation = p.activation;
  first.up = weights.up, first.sums = p.sums;
  device.run(first);
  device.run(RowProduct{schedule, p.intermediate, p.hidden, {gated}, weights.down, false, results});
  combine(device, p, sorting, results, p.shares, p.y);
  return device.status;
}

// Given dy down^T in `gated`, writes dshares and dsums, and leaves share a in `gated`.
template <typename Device>
void differentiate_gate(Device& device, const pk_moe_mlp_params& p, const Sorting& sorting,
                        pk_tensor gated, pk_tensor dsums) {
  const pk_tensor sums = p.sums, shares = p.shares, dshares = p.dshares;
  const int64_t width = p.intermediate, activation = p.activation, k = p.k;
  const int64_t* row_of_pair = sorting.row_of_pair;
  device.sum_rows(
      p.tokens * k, width,
      [=] PK_ON_DEVICE(int64_t pair) {
        const int64_t row = row_of_pair[pair];
        const float share = read(shares, pair / k, pair % k);
        return [=](int64_t column) {
          if (row < 0) return row == Sorting::kSkipped ? 0 : NAN;
          const Activated gate = gemm::activated(activation, read(sums, row, column));
          const float up = read(sums, row, width + column), unscaled = read(gated, row, column);
          write(share * unscaled * up * gate.slope, dsums, row, column);
          write(share * unscaled * gate.value, dsums, row, width + column);
          write(share * (gate.value * up), gated, row, column);
          return unscaled * (gate.value * up);
        };
      },
      [=] PK_ON_DEVICE(int64_t pair, float total) { write(total, dshares, pair / k, pair % k); });
}

template <typename Device>
int mlp_backward(const pk_moe_mlp_params& p, pk_launch* launch) {
  PK_RETURN_IF_FAILED(status_of(p));
  Device device(launch);
  const Sorting sorting = Sorting::in(device.workspace, p);
  const Schedule& schedule = sorting.schedule;
  const MlpMatrices weights = mlp_matrices_on(device, p, p.gate, p.up, p.down);
  const MlpMatrices gradients = mlp_matrices_on(device, p, p.dgate, p.dup, p.ddown);
  const int64_t hidden = p.hidden, width = p.intermediate, dtype = p.x.dtype;
  const pk_tensor gated = matrix_in(device.workspace, dtype, schedule.rows, width);
  const pk_tensor dsums = matrix_in(device.workspace, dtype, schedule.rows, 2 * width);
  const pk_tensor drows = matrix_in(device.workspace, dtype, p.dx.data ? schedule.rows : 0, hidden);
  PK_RETURN_IF_FAILED(device.start(dtype));

  sort(device, sorting);
  invert_orders(device, weights);
  const SortedRows x{p.x, sorting.token_of_row}, dy{p.dy, sorting.token_of_row};
  const SortedRows dgate{dsums}, dup{from_column(dsums, width)};
  device.run(RowProduct{schedule, hidden, width, dy, weights.down, true, gated});
  differentiate_gate(device, p, sorting, gated, dsums);
  for (const WeightGradient& gradient :
       {WeightGradient{schedule, hidden, width, x, dgate, gradients.gate},
        WeightGradient{schedule, hidden, width, x, dup, gradients.up},
        WeightGradient{schedule, width, hidden, {gated}, dy, gradients.down}}) {
    if (is_present(gradient.out)) device.run(gradient);
  }
  if (p.dx.data) {
    RowProduct product{schedule, width, hidden, dgate, weights.gate, true, drows};
    device.run(product);
    product.left = dup, product.right = weights.up;
    product.epilogue = Epilogue::kAdded, product.other = drows;
    device.run(product);
    combine(device, p, sorting, drows, {}, p.dx);
  }
  return device.status;
}

}  // namespace pk::moe
