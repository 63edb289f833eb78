// Runs elements.h on the GPU.
#include "common/cuda/loops.cuh"
#include "ops/gemm/elements.h"

namespace pk::gemm {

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
