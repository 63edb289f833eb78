// One step of the scan on the CPU. A task is a run of channels of one head; vectors run across
// the states.
#include <algorithm>

#include "common/cpu/cpu.h"
#include "common/functions.h"
#include "selective_scan/scan.h"
#include "selective_scan/valid_dtypes.h"

namespace pk::cpu {
namespace {

constexpr int kChannels = 64, kStates = 64;

void update_channels(const pk_scan_update_params& p, int64_t b, int64_t head, int64_t first) {
  const int64_t channels = lesser(kChannels, p.channels - first);
  const int64_t group = head / (p.heads / p.groups), slot = pool_slot(p.state_indices, b, p.slots);
  const auto row = [&](const pk_tensor& tensor) {
    return line(tensor, 2, channels, b, head, first);
  };
  float x[kChannels], dt[kChannels], z[kChannels], y[kChannels] = {}, bias[kChannels] = {};
  if (slot < 0) return store(row(p.out), y);
  load(row(p.x), x);
  load(row(p.dt), dt);
  load(row(p.z), z);
  load(line(p.D, 1, channels, head, first), y);
  load(line(p.dt_bias, 1, channels, head, first), bias);
  for (int c = 0; c < channels; ++c) {
    dt[c] = p.dt_softplus ? softplus(dt[c] + bias[c]) : dt[c] + bias[c];
    y[c] *= x[c];
  }
  for (int64_t start = 0; start < p.states; start += kStates) {
    const int64_t states = lesser(kStates, p.states - start);
    const Window state{p.state,  offset(p.state, slot, head, first, start),
                       channels, p.state.stride[2],
                       states,   p.state.stride[3]};
    float h[kChannels][kStates], A[kChannels][kStates], B[kStates], C[kStates];
    load(state, h[0], kStates);
    load({p.A, offset(p.A, head, first, start), channels, p.A.stride[1], states, p.A.stride[2]},
         A[0], kStates);
    load(line(p.B, 2, states, b, group, start), B);
    load(line(p.C, 2, states, b, group, start), C);
    for (int c = 0; c < channels; ++c) {
      float sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int n = 0; n < states; ++n) {
        h[c][n] = power_of_two(kLog2E * dt[c] * A[c][n]) * h[c][n] + dt[c] * x[c] * B[n];
        sum += C[n] * h[c][n];
      }
      y[c] += sum;
    }
    store(state, h[0], kStates);
  }
  for (int c = 0; c < channels && p.z.data; ++c) y[c] *= silu(z[c]);
  store(row(p.out), y);
}

}  // namespace

PK_EXPORT int pk_scan_update_cpu(const pk_scan_update_params* params, pk_launch*) {
  if (!has_valid_dtypes(*params)) return PK_UNSUPPORTED_DTYPE;
  const pk_scan_update_params& p = *params;
  const int64_t runs = ceil_div(p.channels, kChannels), tasks = p.batch * p.heads * runs;
  parallel_for(
      tasks, worker_count(tasks, 16 * tasks * kChannels * p.states), [&](int64_t task, int) {
        update_channels(p, task / runs / p.heads, task / runs % p.heads, task % runs * kChannels);
      });
  return PK_OK;
}

}  // namespace pk::cpu
