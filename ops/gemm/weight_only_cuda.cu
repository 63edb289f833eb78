// The entry points for the GPU.
#include "common/cuda/architecture.cuh"
#include "common/cuda/loops.cuh"
#include "ops/gemm/elements.h"
#include "ops/gemm/forward.cuh"

namespace pk::gemm {

PK_EXPORT int pk_weight_only_forward_cuda(const pk_weight_only_params* params, pk_launch* launch) {
  PK_RETURN_IF_FAILED(status_of(*params));
  const Problem p(*params);
  if (p.tokens * p.outputs == 0) return PK_OK;
#if PK_WGMMA && PK_CLUSTERS
  if (cuda::uses_hopper(p.as_sm) && cuda::suits_wgmma(p.tokens, p.inputs, p.outputs))
    return forward_with_wgmma(p, launch);
#endif
  return forward_with_mma(p, launch);
}

PK_EXPORT int pk_quantize_weight_cuda(const pk_weight_only_params* params, pk_launch* launch) {
  return quantize<cuda::Loops, 1>(*params, launch);
}

PK_EXPORT int pk_dequantize_weight_cuda(const pk_weight_only_params* params, pk_launch* launch) {
  return dequantize<cuda::Loops>(*params, launch);
}

PK_EXPORT int pk_weight_only_backward_cuda(const pk_weight_only_params* params, pk_launch* launch) {
  return backward<cuda::Loops>(*params, launch);
}

}  // namespace pk::gemm
