// The dtypes that the entry points accept.
#pragma once

#include "common/tensor.h"
#include "fused_ln/norm.h"

namespace pk {

inline bool has_valid_dtypes(const pk_norm_params& p) {
  return are_floats(p.x, p.scale, p.bias, p.y, p.dy, p.dx, p.dscale, p.dbias, p.residual, p.sum,
                    p.dsum, p.dresidual, p.gate, p.dgate) &&
         are_of(PK_FLOAT32, p.mean, p.invvar);
}

}  // namespace pk
