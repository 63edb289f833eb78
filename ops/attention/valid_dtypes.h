// The dtypes that the entry points accept.
#pragma once

#include "common/tensor.h"
#include "ops/attention/attention.h"

namespace pk {

inline bool has_valid_dtypes(const pk_attention_params& p) {
  return are_floats(p.q, p.k, p.v, p.out, p.dout, p.dq, p.dk, p.dv, p.lse, p.mask) &&
         are_indices(p.row_bounds);
}

}  // namespace pk
