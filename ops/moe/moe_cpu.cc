// The entry points for the CPU.
#include "ops/moe/device_cpu.h"
#include "ops/moe/grouped.h"
#include "ops/moe/mlp.h"
#include "ops/moe/routing.h"

namespace pk::moe {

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
