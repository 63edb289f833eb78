// What the GPU entry points ask of a problem and of the GPU.
#pragma once

#include <algorithm>

#include "common/cuda/architecture.cuh"
#include "ops/attention/plan.cuh"

namespace pk::attention {

inline int gpu_status(const pk_attention_params& p) {
  const int64_t longest = std::max(p.queries, p.keys) + 256 * (p.sequences + 1);
  // Rows, their differences and row tiles are counted in int.
  if (std::max(p.head_size, p.value_size) > 256 || longest > 1 << 29 ||
      p.batch * p.heads * (longest / kMmaRows) > INT_MAX) {
    return PK_UNSUPPORTED_LAYOUT;
  }
  if ((p.q.dtype != PK_FLOAT16 && p.q.dtype != PK_BFLOAT16) || p.lse.dtype != PK_FLOAT32)
    return PK_UNSUPPORTED_DTYPE;
  if (PK_NEWEST_SM < 80 || device_attribute(cudaDevAttrComputeCapabilityMajor) < 8)
    return cudaErrorNoKernelImageForDevice;
  return PK_OK;
}

}  // namespace pk::attention
