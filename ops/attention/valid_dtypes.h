// The dtypes that the entry points accept.
#pragma once

#include "common/tensor.h"
#include "ops/attention/attention.h"

namespace pk {

inline bool has_valid_dtypes(const pk_attention_params& p) {
  return are_floats(p.q, p.k, p.v, p.out, p.dout, p.dq, p.dk, p.dv, p.lse, p.dlse) &&
         (are_floats(p.mask) || are_of(PK_UINT8, p.mask)) && are_of(PK_FLOAT32, p.dmask) &&
         are_indices(p.row_bounds, p.query_starts, p.key_starts, p.key_lengths) &&
         are_of(PK_INT64, p.seed);
}

}  // namespace pk
