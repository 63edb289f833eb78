#include "causal_conv1d/conv.h"
#include "common/placeholder.h"
#include "common/python.h"
#include "paddle/phi/api/ext/op_meta_info.h"

namespace pk::binding {
namespace {

// Fills the fields that the convolution and its update have in common.
template <typename Params>
Params filter_inputs(const Call& call, const Tensor& x, const Tensor& weight, const Tensor& bias,
                     bool silu) {
  const Shape shape = x.shape();
  Params p{};
  p.batch = shape[0];
  p.channels = shape[1];
  p.length = shape.size() == 3 ? shape[2] : 1;
  p.width = call.shape("weight", weight, 2)[1];
  call.require(p.width >= 1 && p.width <= PK_CONV_MAX_WIDTH, "weight must have 1 to ",
               PK_CONV_MAX_WIDTH, " taps, got ", p.width);
  p.silu = silu;
  p.x = call.floats("x", x, shape);
  p.weight = call.floats("weight", weight, {p.channels, p.width});
  p.bias = call.floats("bias", bias, {p.channels});
  return p;
}

Shape state_shape(const pk_conv_params& p) { return {p.batch, p.channels, p.width - 1}; }

pk_conv_params inputs(const Call& call, const Tensor& x, const Tensor& weight, const Tensor& bias,
                      const Tensor& seq_idx, const Tensor& initial_states, bool silu) {
  call.shape("x", x, 3);
  auto p = filter_inputs<pk_conv_params>(call, x, weight, bias, silu);
  call.require(!seq_idx.defined() || !initial_states.defined(),
               "initial_states must be None when seq_idx is given");
  p.seq_idx = call.integers("seq_idx", seq_idx, {p.batch, p.length});
  p.initial_states = call.typed("initial_states", initial_states, state_shape(p), x.dtype());
  return p;
}

Tensor forward(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& seq_idx,
               const Tensor& initial_states, const Tensor& final_states_out, bool silu) {
  const Call call("causal_conv1d_fwd", "x", x);
  pk_conv_params p = inputs(call, x, weight, bias, seq_idx, initial_states, silu);
  p.final_states = call.floats("final_states_out", final_states_out, state_shape(p));
  const Tensor out = call.empty_in_layout_of(x);
  p.out = view(out);
  call.run(PK_KERNEL(pk_conv_forward), p);
  return out;
}

Tensors backward(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& dout,
                 const Tensor& seq_idx, const Tensor& initial_states, const Tensor& dfinal_states,
                 Tensor dx, bool return_dinitial_states, bool silu) {
  const Call call("causal_conv1d_bwd", "x", x);
  pk_conv_params p = inputs(call, x, weight, bias, seq_idx, initial_states, silu);
  call.shape("dout", dout, 3);
  p.dout = call.typed("dout", dout, x.shape(), x.dtype());
  p.dfinal_states = call.floats("dfinal_states", dfinal_states, state_shape(p));
  if (!dx.defined()) dx = call.empty_in_layout_of(x);
  p.dx = call.typed("dx", dx, x.shape(), x.dtype());
  const Tensor dweight = call.empty_like(weight), dbias = call.empty_like(bias);
  const Tensor dinitial = return_dinitial_states ? call.empty(state_shape(p), x.dtype()) : Tensor();
  p.dweight = view(dweight);
  p.dbias = view(dbias);
  p.dinitial_states = view(dinitial);
  call.run(PK_KERNEL(pk_conv_backward), p);
  return {dx, dweight, dbias, dinitial};
}

Tensor update(const Tensor& x, const Tensor& conv_state, const Tensor& weight, const Tensor& bias,
              bool silu, const Tensor& cache_seqlens, const Tensor& conv_state_indices) {
  const Call call("causal_conv1d_update", "x", x);
  const bool one_step = x.dims().size() == 2;
  call.shape("x", x, one_step ? 2 : 3);
  auto p = filter_inputs<pk_conv_update_params>(call, x, weight, bias, silu);
  const Shape pool = call.shape("conv_state", conv_state, 3);
  p.slots = conv_state_indices.defined() ? pool[0] : p.batch;
  p.state_length = pool[2];
  call.require(p.state_length >= p.width - 1, "conv_state must hold at least ", p.width - 1,
               " steps, got ", p.state_length);
  p.state = call.floats("conv_state", conv_state, {p.slots, p.channels, p.state_length});
  p.cache_seqlens = call.integers("cache_seqlens", cache_seqlens, {p.batch});
  p.state_indices = call.integers("conv_state_indices", conv_state_indices, {p.batch});
  const Tensor out = one_step ? call.empty_like(x) : call.empty_in_layout_of(x);
  p.out = view(out);
  call.run(PK_KERNEL(pk_conv_update), p);
  return out;
}

using In = const Tensor&;
using Optional = const paddle::optional<Tensor>&;

Tensors forward_op(In x, In weight, In bias, In initial_states, Optional seq_idx, bool has_bias,
                   bool has_initial_states, bool has_final_states, bool silu) {
  const Call call("causal_conv1d", "x", x);
  Shape states = call.shape("x", x, 3);
  states[2] = std::max<int64_t>(call.shape("weight", weight, 2)[1] - 1, 0);
  const Tensor final_states =
      has_final_states ? call.empty(states, x.dtype()) : placeholder(x, x.dtype());
  const Tensor out = forward(x, weight, given_if(has_bias, bias), or_absent(seq_idx),
                             given_if(has_initial_states, initial_states),
                             given_if(has_final_states, final_states), silu);
  return {out, final_states};
}

Tensors backward_op(In x, In weight, In bias, In initial_states, Optional seq_idx, In dout,
                    In dfinal_states, bool has_bias, bool has_initial_states, bool has_final_states,
                    bool silu) {
  return with_placeholders(backward(x, weight, given_if(has_bias, bias), dout, or_absent(seq_idx),
                                    given_if(has_initial_states, initial_states),
                                    given_if(has_final_states, dfinal_states), {},
                                    has_initial_states, silu));
}

std::vector<Shape> shapes(const Shape& x, const Shape& weight, const Shape&, const Shape&,
                          const paddle::optional<Shape>&, bool, bool, bool has_final_states, bool) {
  if (x.size() != 3 || weight.size() != 2) return {x, {1}};  // The kernel's call will say why.
  return {x, shape_if(has_final_states, {x[0], x[1], weight[1] < 0 ? -1 : weight[1] - 1})};
}

std::vector<DataType> dtypes(const DataType& x, const DataType&, const DataType&, const DataType&,
                             const paddle::optional<DataType>&) {
  return {x, x};
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  using namespace pybind11::literals;
  translate_errors();
  module.def("causal_conv1d_fwd", &forward, "x"_a, "weight"_a, "bias"_a, "seq_idx"_a,
             "initial_states"_a, "final_states_out"_a, "silu"_a);
  module.def("causal_conv1d_bwd", &backward, "x"_a, "weight"_a, "bias"_a, "dout"_a, "seq_idx"_a,
             "initial_states"_a, "dfinal_states"_a, "dx"_a, "return_dinitial_states"_a, "silu"_a);
  module.def("causal_conv1d_update", &update, "x"_a, "conv_state"_a, "weight"_a, "bias"_a, "silu"_a,
             "cache_seqlens"_a, "conv_state_indices"_a = pybind11::none());
}

}  // namespace pk::binding

using namespace pk::binding;
using paddle::Grad;

#define PK_INPUTS "x", "weight", "bias", "initial_states", paddle::Optional("seq_idx")
#define PK_ATTRIBUTES \
  "has_bias: bool", "has_initial_states: bool", "has_final_states: bool", "silu: bool"

// Saved models refer to these operator, input and output names: they must not change.
PD_BUILD_OP(paddle_kernels_causal_conv1d)
    .Inputs({PK_INPUTS})
    .Outputs({"out", "final_states"})
    .Attrs({PK_ATTRIBUTES})
    .SetKernelFn(PD_KERNEL(forward_op))
    .SetInferShapeFn(PD_INFER_SHAPE(shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(dtypes));

PD_BUILD_GRAD_OP(paddle_kernels_causal_conv1d)
    .Inputs({PK_INPUTS, Grad("out"), Grad("final_states")})
    .Outputs({Grad("x"), Grad("weight"), Grad("bias"), Grad("initial_states")})
    .Attrs({PK_ATTRIBUTES})
    .SetKernelFn(PD_KERNEL(backward_op));
