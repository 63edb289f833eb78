// Runs elements.h on the CPU.
#include "common/cpu/loops.h"
#include "ops/gemm/elements.h"

namespace pk::gemm {

PK_EXPORT int pk_quantize_weight_cpu(const pk_weight_only_params* params, pk_launch* launch) {
  return quantize<cpu::Loops, kTileColumns>(*params, launch);
}

PK_EXPORT int pk_dequantize_weight_cpu(const pk_weight_only_params* params, pk_launch* launch) {
  return dequantize<cpu::Loops>(*params, launch);
}

PK_EXPORT int pk_weight_only_backward_cpu(const pk_weight_only_params* params, pk_launch* launch) {
  return backward<cpu::Loops>(*params, launch);
}

}  // namespace pk::gemm
