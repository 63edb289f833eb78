// The steps of grouped_matmul (moe.h), for either device.
#pragma once

#include "ops/moe/products.h"

namespace pk::moe {

inline int status_of(const pk_grouped_matmul_params& p) {
  if (!are_floats(p.x, p.dx, p.bias, p.dbias, p.y, p.dy) || !are_indices(p.ends))
    return PK_UNSUPPORTED_DTYPE;
  if (!gemm::is_epilogue(p.activation) || p.dweights.bits) return PK_UNSUPPORTED_LAYOUT;
  return status_of_weights(p.weights, p.dweights);
}

// Gives the experts their rows, and fills those of `out` that are left.
template <typename Device>
void follow_ends(Device& device, const Schedule& s, pk_tensor ends, float* filler, pk_tensor out,
                 int64_t columns) {
  device.for_each(1, 0, [=] PK_ON_DEVICE(int64_t) {
    bool is_valid = true;
    for (int64_t e = 0, start = 0; is_valid && e < s.experts; ++e) {
      const int64_t end = read_integer(ends, e);
      is_valid = start <= end && end <= s.rows;
      if (is_valid) s.starts[e + 1] = end - start, start = end;
    }
    for (int64_t e = 0; !is_valid && e < s.experts; ++e) s.starts[e + 1] = 0;
    *filler = is_valid ? 0 : NAN;
    s.accumulate();
  });
  device.for_each(out.data ? s.rows : 0, 1, [=] PK_ON_DEVICE(int64_t row) {
    if (row < s.starts[s.experts]) return;
    for (int64_t column = 0; column < columns; ++column) write(*filler, out, row, column);
  });
}

inline RowProduct product_of(const pk_grouped_matmul_params& p, const Schedule& schedule,
                             const Matrices& weights, pk_tensor out, Epilogue epilogue) {
  return {schedule, p.inputs, p.outputs,    {p.x},  weights, false,
          out,      epilogue, p.activation, p.bias, p.dy};
}

template <typename Device>
int grouped_forward(const pk_grouped_matmul_params& p, pk_launch* launch) {
  PK_RETURN_IF_FAILED(status_of(p));
  Device device(launch, p.as_sm);
  const Schedule schedule = device.schedule(p.expert_count, p.rows, p.weights.bits);
  const Matrices weights = matrices_on(device, p.weights, p.expert_count, p.inputs, p.outputs);
  float* filler = device.workspace.take(1);
  PK_RETURN_IF_FAILED(device.start(p.x.dtype));

  follow_ends(device, schedule, p.ends, filler, p.y, p.outputs);
  if (Device::kMultipliesElements) invert_orders(device, weights);
  device.run(product_of(p, schedule, weights, p.y, Epilogue::kActivated));
  return device.status;
}

template <typename Device>
int grouped_backward(const pk_grouped_matmul_params& p, pk_launch* launch) {
  PK_RETURN_IF_FAILED(status_of(p));
  Device device(launch, p.as_sm);
  const Schedule schedule = device.schedule(p.expert_count, p.rows, false);
  const Matrices weights = matrices_on(device, p.weights, p.expert_count, p.inputs, p.outputs);
  const Matrices dweights = matrices_on(device, p.dweights, p.expert_count, p.inputs, p.outputs);
  const pk_tensor dsums =
      p.activation ? matrix_in(device.workspace, p.dy.dtype, p.rows, p.outputs) : p.dy;
  float* filler = device.workspace.take(1);
  PK_RETURN_IF_FAILED(device.start(p.x.dtype));

  follow_ends(device, schedule, p.ends, filler, p.dx, p.inputs);
  invert_orders(device, weights);
  if (p.activation) device.run(product_of(p, schedule, weights, dsums, Epilogue::kSlope));
  if (p.dx.data)
    device.run(RowProduct{schedule, p.outputs, p.inputs, {dsums}, weights, true, p.dx});
  if (is_present(dweights))
    device.run(WeightGradient{schedule, p.inputs, p.outputs, {p.x}, {dsums}, dweights});
  const pk_tensor dbias = p.dbias;
  const int64_t outputs = p.outputs, biases = dbias.data ? p.expert_count * outputs : 0;
  device.for_each(biases, p.rows / (p.expert_count + 1), [=] PK_ON_DEVICE(int64_t index) {
    const int64_t expert = index / outputs, column = index % outputs;
    double total = 0;
    for (int64_t row = schedule.starts[expert]; row < schedule.starts[expert + 1]; ++row)
      total += read(dsums, row, column);
    write(total, dbias, expert, column);
  });
  return device.status;
}

}  // namespace pk::moe
