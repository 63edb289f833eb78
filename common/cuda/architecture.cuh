// Which GPU's kernels to run.
#pragma once

#include "common/cuda/launch.cuh"

namespace pk::cuda {

// `as_sm` is that field of the parameters.
inline bool uses_hopper(int64_t as_sm) {
  return !as_sm && device_attribute(cudaDevAttrComputeCapabilityMajor) == 9;
}

// Hopper's matrix products count in int, and TMA knows no empty axis.
inline bool suits_wgmma(int64_t rows, int64_t inner, int64_t columns) {
  return inner > 0 && greater(inner, greater(rows, columns)) < 1 << 30;
}

}  // namespace pk::cuda
