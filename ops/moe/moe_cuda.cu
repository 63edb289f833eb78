// The entry points for the GPU.
#include "ops/moe/device_cuda.cuh"
#include "ops/moe/grouped.h"
#include "ops/moe/mlp.h"
#include "ops/moe/routing.h"

namespace pk::moe {

PK_EXPORT int pk_moe_route_forward_cuda(const pk_moe_route_params* params, pk_launch* launch) {
  return route<Gpu, false>(*params, launch);
}

PK_EXPORT int pk_moe_route_backward_cuda(const pk_moe_route_params* params, pk_launch* launch) {
  return route<Gpu, true>(*params, launch);
}

PK_EXPORT int pk_grouped_forward_cuda(const pk_grouped_matmul_params* params, pk_launch* launch) {
  return grouped_forward<Gpu>(*params, launch);
}

PK_EXPORT int pk_grouped_backward_cuda(const pk_grouped_matmul_params* params, pk_launch* launch) {
  return grouped_backward<Gpu>(*params, launch);
}

PK_EXPORT int pk_moe_mlp_forward_cuda(const pk_moe_mlp_params* params, pk_launch* launch) {
  return mlp_forward<Gpu>(*params, launch);
}

PK_EXPORT int pk_moe_mlp_backward_cuda(const pk_moe_mlp_params* params, pk_launch* launch) {
  return mlp_backward<Gpu>(*params, launch);
}

}  // namespace pk::moe
