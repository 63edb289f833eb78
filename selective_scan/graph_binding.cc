// The scan as a registered operator, for static graphs.
#include "common/placeholder.h"
#include "paddle/phi/api/ext/op_meta_info.h"
#include "selective_scan/scan_binding.h"

namespace pk::binding {
namespace {

using Optional = const paddle::optional<Tensor>&;

// `given` has a bit for each of D, z, delta_bias and initial_state, from the lowest.
Tensors forward_op(In u, In delta, In A, In B, In C, In D, In z, In delta_bias, In initial_state,
                   Optional seq_idx, int given, bool delta_softplus, bool reverse,
                   bool has_last_state, bool has_checkpoints) {
  Tensors results =
      scan_forward(u, delta, A, B, C, given_if(given & 1, D), given_if(given & 2, z),
                   given_if(given & 4, delta_bias), given_if(given & 8, initial_state),
                   or_absent(seq_idx), delta_softplus, reverse, has_last_state, has_checkpoints);
  if (!has_last_state) results[1] = placeholder(u, state_dtype(A.dtype()));
  return with_placeholders(results);
}

Tensors backward_op(In u, In delta, In A, In B, In C, In D, In z, In delta_bias, In initial_state,
                    Optional seq_idx, In checkpoints, In dout, In dlast_state, int given,
                    bool delta_softplus, bool reverse, bool has_last_state, bool) {
  Tensors gradients = scan_backward(
      u, delta, A, B, C, given_if(given & 1, D), given_if(given & 2, z),
      given_if(given & 4, delta_bias), given_if(given & 8, initial_state), or_absent(seq_idx),
      delta_softplus, reverse, given_if(checkpoints.numel() > 1, checkpoints), dout,
      given_if(has_last_state, dlast_state), {}, false);
  gradients.pop_back();  // The output, which was not asked for.
  return with_placeholders(gradients);
}

using Size = const Shape&;
using Type = const DataType&;

std::vector<Shape> shapes(Size u, Size, Size A, Size, Size, Size, Size, Size, Size,
                          const paddle::optional<Shape>&, int, bool, bool, bool has_last_state,
                          bool) {
  if (u.size() != 3 || A.size() != 2) return {u, {1}, {1}};  // The kernel's call will say why.
  return {u, shape_if(has_last_state, {u[0], u[1], A[1]}), {-1}};
}

std::vector<DataType> dtypes(Type u, Type, Type A, Type, Type, Type, Type, Type, Type,
                             const paddle::optional<DataType>&) {
  return {u, state_dtype(A), DataType::FLOAT32};
}

}  // namespace
}  // namespace pk::binding

using namespace pk::binding;
using paddle::Grad;

#define PK_INPUTS \
  "u", "delta", "A", "B", "C", "D", "z", "delta_bias", "initial_state", paddle::Optional("seq_idx")
#define PK_ATTRIBUTES                                                            \
  "given: int", "delta_softplus: bool", "reverse: bool", "has_last_state: bool", \
      "has_checkpoints: bool"

// Saved models refer to these operator, input and output names: they must not change.
PD_BUILD_OP(paddle_kernels_selective_scan)
    .Inputs({PK_INPUTS})
    .Outputs({"out", "last_state", "checkpoints"})
    .Attrs({PK_ATTRIBUTES})
    .SetKernelFn(PD_KERNEL(forward_op))
    .SetInferShapeFn(PD_INFER_SHAPE(shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(dtypes));

PD_BUILD_GRAD_OP(paddle_kernels_selective_scan)
    .Inputs({PK_INPUTS, "checkpoints", Grad("out"), Grad("last_state")})
    .Outputs({Grad("u"), Grad("delta"), Grad("A"), Grad("B"), Grad("C"), Grad("D"), Grad("z"),
              Grad("delta_bias"), Grad("initial_state")})
    .Attrs({PK_ATTRIBUTES})
    .SetKernelFn(PD_KERNEL(backward_op));
