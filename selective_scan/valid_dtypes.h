// The dtypes that the entry points accept.
#pragma once

#include "common/tensor.h"
#include "selective_scan/scan.h"

namespace pk {

inline bool has_valid_dtypes(const pk_scan_params& p) {
  const auto are_like_A = [&](const auto&... tensors) {
    return p.A.dtype == PK_COMPLEX64 ? are_of(PK_COMPLEX64, tensors...) : are_floats(tensors...);
  };
  return are_floats(p.u, p.delta, p.z, p.D, p.delta_bias, p.out, p.ungated, p.dout, p.du, p.ddelta,
                    p.dz, p.dD, p.ddelta_bias) &&
         are_like_A(p.A, p.initial_state, p.last_state, p.chunk_states, p.dlast_state, p.dA,
                    p.dinitial_state) &&
         (p.B_constant ? are_like_A(p.B, p.dB) : are_floats(p.B, p.dB)) &&
         (p.C_constant ? are_like_A(p.C, p.dC) : are_floats(p.C, p.dC)) && are_indices(p.seq_idx);
}

inline bool has_valid_dtypes(const pk_scan_update_params& p) {
  return are_floats(p.state, p.x, p.dt, p.z, p.out, p.A, p.B, p.C, p.D, p.dt_bias) &&
         are_indices(p.state_indices);
}

}  // namespace pk
