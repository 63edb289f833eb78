// The steps of moe_mlp (moe.h), for either device. With a = activation(x gate) * (x up):
//
//   dshare = (dy down^T) . a      da = share dy down^T      ddown = (share a)^T dy
//
// So the backward needs the two sums within a, and neither a nor an expert's result.
#pragma once

#include "ops/moe/access.h"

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
template <typename Access, int kInFlight, typename Device>
void combine(Device& device, const pk_moe_mlp_params& p, const Sorting& sorting, pk_tensor rows,
             pk_tensor shares, pk_tensor out) {
  constexpr int kCount = Access::kCount;
  device.for_rows(p.tokens, p.hidden / kCount, [=] PK_ON_DEVICE(int64_t token, int64_t index) {
    float totals[kCount] = {};
    for (int64_t first = 0; first < sorting.k; first += kInFlight) {
      int64_t own[kInFlight];
      float factors[kInFlight];
      decltype(Access::load(rows, 0, 0)) terms[kInFlight] = {};
      PK_UNROLL
      for (int j = 0; j < kInFlight; ++j)
        own[j] = first + j < sorting.k ? sorting.row_of_pair[token * sorting.k + first + j] : -1;
      PK_UNROLL
      for (int j = 0; j < kInFlight; ++j) {
        if (own[j] >= 0) terms[j] = Access::load(rows, own[j], index * kCount);
      }
      PK_UNROLL
      for (int j = 0; j < kInFlight; ++j)
        factors[j] = shares.data ? read(shares, token, lesser(first + j, sorting.k - 1)) : 1;
      PK_UNROLL
      for (int j = 0; j < kInFlight; ++j) {
        const float share = own[j] >= 0 ? factors[j] : own[j] == Sorting::kSkipped ? 0 : NAN;
        PK_UNROLL
        for (int i = 0; i < kCount; ++i) totals[i] += share * terms[j][i];
      }
    }
    Access::store(totals, out, token, index * kCount);
  });
}

template <typename Device>
void combine(Device& device, const pk_moe_mlp_params& p, const Sorting& sorting, pk_tensor rows,
             pk_tensor shares, pk_tensor out) {
  device.with_access(p.hidden, {rows, out}, [&](auto access) {
    using Access = decltype(access);
    if constexpr (Access::kCount == 1) {
      combine<Access, 1>(device, p, sorting, rows, shares, out);
    } else {
      // A few tokens wait for memory's latency alone, and many need the registers for more threads.
      const bool is_few = p.tokens <= 256 && p.k > 4;
      (is_few ? combine<Access, 8, Device> : combine<Access, 4, Device>)(device, p, sorting, rows,
                                                                         shares, out);
    }
  });
}

template <typename Device>
int mlp_forward(const pk_moe_mlp_params& p, pk_launch* launch) {
  PK_RETURN_IF_FAILED(status_of(p));
  Device device(launch, p.as_sm);
  const Schedule schedule =
      device.schedule(p.expert_count, p.tokens * p.k, p.gate.bits && p.down.bits);
  const Sorting sorting = Sorting::in(device.workspace, schedule, p);
  const MlpMatrices weights = mlp_matrices_on(device, p, p.gate, p.up, p.down);
  const pk_tensor gated = matrix_in(device.workspace, p.x.dtype, schedule.rows, p.intermediate);
  const pk_tensor results = matrix_in(device.workspace, p.x.dtype, schedule.rows, p.hidden);
  const pk_tensor sums =
      !p.sums.data && p.gate.bits && device.wants_quantized_sums()
          ? matrix_in(device.workspace, p.x.dtype, schedule.rows, 2 * p.intermediate)
          : p.sums;
  PK_RETURN_IF_FAILED(device.start(p.x.dtype, true));

  device.sort(sorting);
  if (Device::kMultipliesElements) invert_orders(device, weights);
  const SortedRows x{p.x, sorting.token_of_row};
  RowProduct first{schedule, p.hidden, p.intermediate, x, weights.gate, false, gated};
  first.epilogue = Epilogue::kGated, first.activation = p.activation;
  first.up = weights.up, first.sums = sums, first.sums_are_scratch = !p.sums.data;
  device.run(first);
  device.run(RowProduct{schedule, p.intermediate, p.hidden, {gated}, weights.down, false, results});
  combine(device, p, sorting, results, p.shares, p.y);
  return device.status;
}

// Given dy down^T in `gated`, writes dshares and dsums, and leaves share a in `gated`.
template <typename Access, typename Device>
void differentiate_gate(Device& device, const pk_moe_mlp_params& p, const Sorting& sorting,
                        pk_tensor gated, pk_tensor dsums) {
  const pk_tensor sums = p.sums, shares = p.shares, dshares = p.dshares;
  const int64_t width = p.intermediate, activation = p.activation, k = p.k;
  const int64_t* row_of_pair = sorting.row_of_pair;
  device.sum_rows(
      p.tokens * k, width / Access::kCount,
      [=] PK_ON_DEVICE(int64_t pair) {
        const int64_t row = row_of_pair[pair];
        const float share = read(shares, pair / k, pair % k);
        return [=](int64_t index) {
          if (row < 0) return row == Sorting::kSkipped ? 0 : NAN;
          const int64_t column = index * Access::kCount;
          const auto first = Access::load(sums, row, column);
          const auto up = Access::load(sums, row, width + column);
          const auto unscaled = Access::load(gated, row, column);
          float dgate[Access::kCount], dup[Access::kCount], scaled[Access::kCount], total = 0;
          PK_UNROLL
          for (int i = 0; i < Access::kCount; ++i) {
            const Activated gate = gemm::activated(activation, first[i]);
            dgate[i] = share * unscaled[i] * up[i] * gate.slope;
            dup[i] = share * unscaled[i] * gate.value;
            scaled[i] = share * (gate.value * up[i]);
            total += unscaled[i] * (gate.value * up[i]);
          }
          Access::store(dgate, dsums, row, column), Access::store(dup, dsums, row, width + column);
          Access::store(scaled, gated, row, column);
          return total;
        };
      },
      [=] PK_ON_DEVICE(int64_t pair, float total) { write(total, dshares, pair / k, pair % k); });
}

template <typename Device>
int mlp_backward(const pk_moe_mlp_params& p, pk_launch* launch) {
  PK_RETURN_IF_FAILED(status_of(p));
  Device device(launch, p.as_sm);
  const Schedule schedule = device.schedule(p.expert_count, p.tokens * p.k, false);
  const Sorting sorting = Sorting::in(device.workspace, schedule, p);
  const MlpMatrices weights = mlp_matrices_on(device, p, p.gate, p.up, p.down);
  const MlpMatrices gradients = mlp_matrices_on(device, p, p.dgate, p.dup, p.ddown);
  const int64_t hidden = p.hidden, width = p.intermediate, dtype = p.x.dtype;
  const pk_tensor gated = matrix_in(device.workspace, dtype, schedule.rows, width);
  const pk_tensor dsums = matrix_in(device.workspace, dtype, schedule.rows, 2 * width);
  const bool gathers = device.wants_sorted_factors();
  // Holds gathered factors, and then each pair's gradient of x.
  const pk_tensor drows =
      matrix_in(device.workspace, dtype, p.dx.data || gathers ? schedule.rows : 0, hidden);
  PK_RETURN_IF_FAILED(device.start(dtype, true));

  device.sort(sorting);
  invert_orders(device, weights);
  const auto factor = [&](const pk_tensor& tokens, bool is_of_gradient) {
    const SortedRows rows{tokens, sorting.token_of_row};
    return gathers && is_of_gradient ? copy_sorted(device, schedule, rows, hidden, drows) : rows;
  };
  const SortedRows dy = factor(p.dy, is_present(gradients.down));
  device.run(RowProduct{schedule, hidden, width, dy, weights.down, true, gated});
  device.with_access(width, {p.sums, gated, dsums}, [&](auto access) {
    differentiate_gate<decltype(access)>(device, p, sorting, gated, dsums);
  });
  if (is_present(gradients.down))
    device.run(WeightGradient{schedule, width, hidden, {gated}, dy, gradients.down});
  const SortedRows x = factor(p.x, is_present(gradients.gate) || is_present(gradients.up));
  const bool has_up = is_present(p.up);
  if (is_present(gradients.gate)) {
    device.run(
        WeightGradient{schedule, hidden, has_up ? width : 2 * width, x, {dsums}, gradients.gate});
  }
  if (has_up && is_present(gradients.up))
    device.run(
        WeightGradient{schedule, hidden, width, x, {from_column(dsums, width)}, gradients.up});
  if (p.dx.data) {
    RowProduct product{schedule, width, hidden, {dsums}, weights.gate, true, drows};
    product.epilogue = Epilogue::kWithUp, product.up = weights.up;
    device.run(product);
    combine(device, p, sorting, drows, {}, p.dx);
  }
  return device.status;
}

}  // namespace pk::moe
