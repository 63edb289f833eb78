// y = activation(gate) * up on the CPU. A task is some runs of up to 512 columns of a row.
#include "common/cpu/cpu.h"
#include "ops/gated/problem.h"

namespace pk::gated {
namespace {

using namespace pk::cpu;

constexpr int64_t kRun = 512;

template <bool kIsBackward>
int run(const pk_gated_params& p) {
  if (!has_valid_dtypes(p)) return PK_UNSUPPORTED_DTYPE;
  const int64_t runs = ceil_div(p.shape[3], kRun), rows = p.shape[0] * p.shape[1] * p.shape[2];
  return with_activation(p, [&](auto activation) {
    for_each(rows * runs, 20 * lesser(kRun, p.shape[3]), [&](int64_t index) {
      const Row row(p, index / runs);
      const int64_t first = index % runs * kRun, count = lesser(kRun, p.shape[3] - first);
      const auto part = [&](const pk_tensor& t) {
        return line(t, 3, count, row.i, row.j, row.k, first);
      };
      float gate[kRun], up[kRun], y[kRun];
      load(part(p.gate), gate);
      load(part(p.up), up);
      if constexpr (kIsBackward) {
        load(part(p.dy), y);
        for (int64_t i = 0; i < count; ++i) {
          const Activated activated = activation.at(gate[i]);
          const float dy = y[i];
          y[i] = activated.value * up[i];
          gate[i] = dy * up[i] * activated.slope;
          up[i] = dy * activated.value;
        }
        store(part(p.dgate), gate);
        store(part(p.dup), up);
        if (p.recomputed_y.data) store(part(p.recomputed_y), y);
      } else {
        for (int64_t i = 0; i < count; ++i) y[i] = activation.at(gate[i]).value * up[i];
        store(part(p.y), y);
      }
    });
    return PK_OK;
  });
}

}  // namespace

PK_EXPORT int pk_gated_forward_cpu(const pk_gated_params* p, pk_launch*) { return run<false>(*p); }
PK_EXPORT int pk_gated_backward_cpu(const pk_gated_params* p, pk_launch*) { return run<true>(*p); }

}  // namespace pk::gated
