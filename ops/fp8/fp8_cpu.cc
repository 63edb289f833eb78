// Runs steps.h on the CPU.
#include "common/cpu/loops.h"
#include "ops/fp8/steps.h"

namespace pk::fp8 {

PK_EXPORT int pk_fp8_dequantize_cpu(const pk_fp8_cast_params* params, pk_launch* launch) {
  return dequantize<cpu::Loops>(*params, launch);
}

PK_EXPORT int pk_fp8_advance_cpu(const pk_fp8_history_params* params, pk_launch* launch) {
  return advance<cpu::Loops>(*params, launch);
}

}  // namespace pk::fp8
