// The GPU's two kernels for the product. The codes' rows are aligned, and padded to 16 bytes.
#pragma once

#include "common/cuda/loops.cuh"
#include "ops/fp8/formats.h"

namespace pk::fp8 {

int multiply_with_mma(const pk_fp8_matmul_params& p, pk_launch* launch);

// `scales` has room for that many floats.
int64_t wgmma_scale_floats(const pk_fp8_matmul_params& p);
int multiply_with_wgmma(const pk_fp8_matmul_params& p, float* scales, pk_launch* launch);

// Calls body(a's format, b's format) with constants.
template <typename Body>
int with_formats(const pk_fp8_matmul_params& p, const Body& body) {
  const std::integral_constant<int, PK_E4M3> e4m3;
  const std::integral_constant<int, PK_E5M2> e5m2;
  if (p.a.format == PK_E4M3) return p.b.format == PK_E4M3 ? body(e4m3, e4m3) : body(e4m3, e5m2);
  return p.b.format == PK_E4M3 ? body(e5m2, e4m3) : body(e5m2, e5m2);
}

}  // namespace pk::fp8
