// The dtypes that the entry points accept.
#pragma once

#include "common/tensor.h"
#include "ops/softmax/softmax.h"

namespace pk {

inline bool has_valid_dtypes(const pk_softmax_params& p) {
  return are_floats(p.x, p.y, p.dy, p.dx) && (are_floats(p.mask) || are_of(PK_UINT8, p.mask));
}

}  // namespace pk
