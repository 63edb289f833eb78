// What both devices check, and work out for each step.
#pragma once

#include "common/functions.h"
#include "common/tensor.h"
#include "ops/mamba2/ssd.h"

namespace pk::ssd {

inline int status_of(const pk_ssd_params& p) {
  if (!are_floats(p.x, p.dx, p.y, p.dy, p.z, p.dz, p.dt, p.ddt, p.A, p.dA, p.dt_bias, p.ddt_bias,
                  p.B, p.dB, p.C, p.dC, p.D, p.dD, p.initial, p.dinitial, p.last, p.dlast,
                  p.last_of_sequences) ||
      !are_indices(p.seq_idx, p.cu_seqlens)) {
    return PK_UNSUPPORTED_DTYPE;
  }
  const bool is_grouped = p.heads == 0 || (p.groups > 0 && p.heads % p.groups == 0);
  return is_grouped && (p.sequences == 0 || p.batch == 1) ? PK_OK : PK_UNSUPPORTED_LAYOUT;
}

struct Delta {
  float value, slope;
};

PK_INLINE Delta delta_at(const pk_ssd_params& p, int64_t row, int64_t step, int64_t head) {
  const float sum = read(p.dt, row, step, head) + read_or_zero(p.dt_bias, head);
  const float free = p.softplus ? softplus(sum) : sum, least = p.least_delta, most = p.most_delta;
  if (p.clamps && (free < least || free > most)) return {free < least ? least : most, 0};
  return {free, p.softplus ? sigmoid(sum) : 1};
}

PK_INLINE bool restarts_at(const pk_ssd_params& p, int64_t row, int64_t step) {
  return p.seq_idx.data &&
         read_integer(p.seq_idx, row, step) != (step ? read_integer(p.seq_idx, row, step - 1) : 0);
}

}  // namespace pk::ssd
