// The dtypes that the entry points accept.
#pragma once

#include "causal_conv1d/conv.h"
#include "common/tensor.h"

namespace pk {

inline bool has_valid_dtypes(const pk_conv_params& p) {
  return are_floats(p.x, p.weight, p.bias, p.initial_states, p.out, p.final_states, p.dout, p.dx,
                    p.dfinal_states, p.dinitial_states, p.dweight, p.dbias) &&
         are_indices(p.seq_idx);
}

inline bool has_valid_dtypes(const pk_conv_update_params& p) {
  return are_floats(p.x, p.weight, p.bias, p.out, p.state) &&
         are_indices(p.cache_seqlens, p.state_indices);
}

}  // namespace pk
