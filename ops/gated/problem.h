// What the CPU and GPU kernels share.
#pragma once

#include "common/activations.h"
#include "common/tensor.h"
#include "ops/gated/gated.h"

namespace pk::gated {

// Returns body(Activation{}).
template <typename Body>
int with_activation(const pk_gated_params& p, const Body& body) {
  if (p.activation == PK_SILU) return body(Silu{});
  if (p.activation == PK_GELU) return body(Gelu{});
  return p.activation == PK_GELU_TANH ? body(GeluTanh{}) : PK_UNSUPPORTED_LAYOUT;
}

inline bool has_valid_dtypes(const pk_gated_params& p) {
  return is_float(p.gate.dtype) &&
         are_of(p.gate.dtype, p.up, p.y, p.dy, p.dgate, p.dup, p.recomputed_y);
}

// Where a row starts, given its place among those of the first three axes.
struct Row {
  int64_t i, j, k;

  PK_INLINE Row(const pk_gated_params& p, int64_t row) : i(0), j(0), k(row) {
    if (p.shape[0] * p.shape[1] == 1) return;
    k = row % p.shape[2], j = row / p.shape[2] % p.shape[1], i = row / p.shape[2] / p.shape[1];
  }
};

}  // namespace pk::gated
