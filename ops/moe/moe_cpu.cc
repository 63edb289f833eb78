// The entry points for the CPU.
#include "ops/moe/device_cpu.h"
#include "ops/moe/grouped.h"
#include "ops/moe/mlp.h"
#include "ops/moe/routing.h"

namespace pk::moe {

void Cpu::sort(const Sorting& s) {
  int64_t* const starts = s.schedule.starts;
  std::fill_n(starts, s.schedule.experts + 1, 0);
  for (int64_t pair = 0; pair < s.schedule.rows; ++pair) {
    const int64_t expert = s.expert_of(pair);
    s.row_of_pair[pair] = expert < 0 ? expert : starts[expert + 1]++;
  }
  s.schedule.accumulate();
  for (int64_t pair = 0; pair < s.schedule.rows; ++pair) {
    if (int64_t& row = s.row_of_pair[pair]; row >= 0)
      s.token_of_row[row += starts[s.expert_of(pair)]] = pair / s.k;
  }
}

PK_EXPORT int pk_moe_route_forward_cpu(const pk_moe_route_params* params, pk_launch* launch) {
  return route<Cpu, false>(*params, launch);
}

PK_EXPORT int pk_moe_route_backward_cpu(const pk_moe_route_params* params, pk_launch* launch) {
  return route<Cpu, true>(*params, launch);
}

PK_EXPORT int pk_grouped_forward_cpu(const pk_grouped_matmul_params* params, pk_launch* launch) {
  return grouped_forward<Cpu>(*params, launch);
}

PK_EXPORT int pk_grouped_backward_cpu(const pk_grouped_matmul_params* params, pk_launch* launch) {
  return grouped_backward<Cpu>(*params, launch);
}

PK_EXPORT int pk_moe_mlp_forward_cpu(const pk_moe_mlp_params* params, pk_launch* launch) {
  return mlp_forward<Cpu>(*params, launch);
}

PK_EXPORT int pk_moe_mlp_backward_cpu(const pk_moe_mlp_params* params, pk_launch* launch) {
  return mlp_backward<Cpu>(*params, launch);
}

}  // namespace pk::moe
