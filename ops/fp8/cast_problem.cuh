// A cast (cast_sm89.cu) as its kernels see it.
#pragma once

#include "common/cuda/pack.cuh"
#include "common/cuda/warp.cuh"
#include "common/functions.h"
#include "ops/fp8/formats.h"

namespace pk::fp8 {

using namespace pk::cuda;

constexpr int kSide = 8, kThreads = kBlock / kSide * (kBlock / kSide);
constexpr int kLanesAcross = 8;  // So a warp reads whole lines, and writes whole sectors both ways.

enum Source { kPlain, kGated, kNormalized };

struct Problem : pk_fp8_cast_params {
  unsigned *of_tensor, *of_lines[2];  // Each amax that was measured: of the rows, and the columns.
  float* partial_sums;                // (blocks down, columns)
  uint64_t* statistics;               // (rows), of a norm.
  unsigned across;
  unsigned lead;  // The bands by which this pass makes those statistics ahead of their use, or 0.
  bool reads_packs, writes_packs[2];
  bool shares_codes;  // Each element has the same code in both directions.

  PK_INLINE const pk_fp8_matrix& output(int axis) const { return axis ? transposed : cast; }
  PK_INLINE int64_t size(int axis) const { return axis ? columns : rows; }
  PK_INLINE bool uses(int axis, int scaling) const {
    return output(axis).inverse_scales.data && output(axis).scaling == scaling && !scale.data;
  }
};

}  // namespace pk::fp8
