// The scan on Paddle's tensors, for eager mode and for the registered operator.
#pragma once

#include "common/binding.h"

namespace pk::binding {

using In = const Tensor&;

inline DataType state_dtype(DataType A) { return A == DataType::COMPLEX64 ? A : DataType::FLOAT32; }

// Returns the output, the last state and the checkpoints.
Tensors scan_forward(In u, In delta, In A, In B, In C, In D, In z, In delta_bias, In initial_state,
                     In seq_idx, bool delta_softplus, bool reverse, bool return_last_state,
                     bool return_checkpoints);

// Returns the gradients of the first nine arguments, then the output.
Tensors scan_backward(In u, In delta, In A, In B, In C, In D, In z, In delta_bias, In initial_state,
                      In seq_idx, bool delta_softplus, bool reverse, In checkpoints, In dout,
                      In dlast_state, In dz, bool recompute_out);

}  // namespace pk::binding
