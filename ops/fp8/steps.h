// Dequantising and delayed scaling (fp8.h), for either device's loops.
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

template <typename Loops>
int advance(const pk_fp8_history_params& p, pk_launch* launch) {
  if (!are_of(PK_FLOAT32, p.history, p.scales)) return PK_UNSUPPORTED_DTYPE;
  Loops loops(launch);
  loops.for_each(2, p.length, [=] PK_ON_DEVICE(int64_t column) {
    float most = 0, earlier = 0;
    for (int64_t row = 0; row < p.length; ++row) {
      const float stored = read(p.history, row, column), amax = stored < INFINITY ? stored : 0;
      write(earlier, p.history, row, column);
      most = fmaxf(most, earlier = amax);
    }
    if (most > 0) write(Format::of(column ? PK_E5M2 : PK_E4M3).scale_for(most), p.scales, column);
  });
  return loops.status;
}

}  // namespace pk::fp8
