// Dequantising, and the parts of delayed scaling (fp8.h) that both devices share.
#pragma once

#include <cfloat>

#include "ops/fp8/formats.h"

namespace pk::fp8 {

template <typename Loops>
int dequantize(const pk_fp8_cast_params& p, pk_launch* launch) {
  PK_RETURN_IF_FAILED(status_of(p));
  Loops loops(launch);
  const pk_tensor x = p.x;
  const pk_fp8_matrix m = p.cast;
  const float most = x.dtype == PK_FLOAT16 ? 65504 : x.dtype == PK_BFLOAT16 ? 0x1.fep127f : FLT_MAX;
  loops.for_rows(p.rows, p.columns, [=] PK_ON_DEVICE(int64_t row, int64_t column) {
    const float code = Format::of(m.format).decoded(*address<uint8_t>(m.codes, row, column));
    const float inverse = inverse_scale(m, row, column / kBlock), value = code * inverse;
    const bool overflows = fabsf(value) > most && fabsf(code) + fabsf(inverse) < INFINITY;
    write(overflows ? copysignf(most, value) : value, x, row, column);
  });
  return loops.status;
}

PK_INLINE float recorded_amax(const pk_fp8_history_params& p, int64_t row, int64_t column) {
  const float stored = read(p.history, row, column);
  return stored < INFINITY ? stored : 0;
}

PK_INLINE void update_scale(const pk_fp8_history_params& p, int64_t column, float amax) {
  if (amax > 0) write(Format::of(column ? PK_E5M2 : PK_E4M3).scale_for(amax), p.scales, column);
}

}  // namespace pk::fp8
