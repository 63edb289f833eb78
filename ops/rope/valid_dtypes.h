// The dtypes that the entry points accept.
#pragma once

#include "common/tensor.h"
#include "ops/rope/rope.h"

namespace pk {

inline bool has_valid_dtypes(const pk_rope_params& p) {
  return are_floats(p.t, p.y, p.other_t, p.other_y, p.angles, p.cos, p.sin) &&
         are_indices(p.position_ids);
}

}  // namespace pk
