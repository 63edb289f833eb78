// Dequantising and delayed scaling on the CPU.
#include "common/cpu/loops.h"
#include "ops/fp8/steps.h"

namespace pk::fp8 {

PK_EXPORT int pk_fp8_dequantize_cpu(const pk_fp8_cast_params* params, pk_launch* launch) {
  return dequantize<cpu::Loops>(*params, launch);
}

PK_EXPORT int pk_fp8_advance_cpu(const pk_fp8_history_params* params, pk_launch*) {
  const pk_fp8_history_params& p = *params;
  PK_RETURN_IF_FAILED(status_of(p));
  for (int64_t column : {0, 1}) {
    float most = 0, earlier = 0;
    for (int64_t row = 0; row < p.length; ++row) {
      const float amax = recorded_amax(p, row, column);
      write(earlier, p.history, row, column);
      most = fmaxf(most, earlier = amax);
    }
    update_scale(p, column, most);
  }
  return PK_OK;
}

}  // namespace pk::fp8
