// Runs steps.h on the GPU.
#include "common/cuda/loops.cuh"
#include "ops/fp8/steps.h"

namespace pk::fp8 {

PK_EXPORT int pk_fp8_cast_cuda(const pk_fp8_cast_params* params, pk_launch* launch) {
  return cast<cuda::Loops>(*params, launch);
}

PK_EXPORT int pk_fp8_dequantize_cuda(const pk_fp8_cast_params* params, pk_launch* launch) {
  return dequantize<cuda::Loops>(*params, launch);
}

PK_EXPORT int pk_fp8_advance_cuda(const pk_fp8_history_params* params, pk_launch* launch) {
  return advance<cuda::Loops>(*params, launch);
}

}  // namespace pk::fp8
