#include "causal_conv1d/conv.h"
#include "common/binding/operator.h"

namespace pk::binding {
namespace {

// Fills the fields that the convolution and its update have in common.
template <typename Params>
Params filter_inputs(const Call& call, In x, In weight, In bias, bool silu) {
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

pk_conv_params inputs(const Call& call, In x, In weight, In bias, In seq_idx, In initial_states,
                      bool silu) {
  call.shape("x", x, 3);
  auto p = filter_inputs<pk_conv_params>(call, x, weight, bias, silu);
  call.require(!seq_idx.defined() || !initial_states.defined(),
               "initial_states must be None when seq_idx is given");
  p.seq_idx = call.integers("seq_idx", seq_idx, {p.batch, p.length});
  p.initial_states = call.typed("initial_states", initial_states, state_shape(p), x.dtype());
  return p;
}

Tensor fwd(In x, In weight, Optional bias, Optional seq_idx, Optional initial_states,
           Optional final_states_out, bool silu) {
  Call call("causal_conv1d_fwd", "x", x);
  call.overwrites("final_states_out", final_states_out, "initial_states");
  pk_conv_params p = inputs(call, x, weight, bias, seq_idx, initial_states, silu);
  p.final_states = call.floats("final_states_out", final_states_out, state_shape(p));
  const Tensor out = call.empty_in_layout_of(x);
  p.out = view(out);
  call.run(PK_KERNEL(pk_conv_forward), p);
  return out;
}

Tensors bwd(In x, In weight, Optional bias, In dout, Optional seq_idx, Optional initial_states,
            Optional dfinal_states, Optional given_dx, bool return_dinitial_states, bool silu) {
  Call call("causal_conv1d_bwd", "x", x);
  call.overwrites("dx", given_dx);
  pk_conv_params p = inputs(call, x, weight, bias, seq_idx, initial_states, silu);
  call.shape("dout", dout, 3);
  p.dout = call.typed("dout", dout, x.shape(), x.dtype());
  p.dfinal_states = call.floats("dfinal_states", dfinal_states, state_shape(p));
  const Tensor dx = given_dx.defined() ? Tensor(given_dx) : call.empty_in_layout_of(x);
  p.dx = call.typed("dx", dx, x.shape(), x.dtype());
  const Tensor dweight = call.empty_like(weight), dbias = call.empty_like(bias);
  const Tensor dinitial = return_dinitial_states ? call.empty(state_shape(p), x.dtype()) : Tensor();
  p.dweight = view(dweight);
  p.dbias = view(dbias);
  p.dinitial_states = view(dinitial);
  call.run(PK_KERNEL(pk_conv_backward), p);
  return {dx, dweight, dbias, dinitial};
}

Tensor update(In x, In conv_state, In weight, Optional bias, bool silu, Optional cache_seqlens,
              Optional conv_state_indices) {
  Call call("causal_conv1d_update", "x", x);
  call.overwrites("conv_state", conv_state);
  const bool one_step = x.dims().size() == 2;
  if (!one_step) call.shape("x", x, 3);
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

Tensors forward(In x, In weight, Optional bias, Optional initial_states, Optional seq_idx,
                bool has_final_states, bool silu, Optional final_states_out) {
  Tensor final_states = has_final_states ? final_states_out : OptionalTensor();
  if (has_final_states && !final_states.defined()) {
    const Call call("causal_conv1d_fwd", "x", x);
    final_states = call.empty(
        state_shape(inputs(call, x, weight, bias, seq_idx, initial_states, silu)), x.dtype());
  }
  return {fwd(x, weight, bias, seq_idx, initial_states, final_states, silu), final_states};
}

// The kernels are several times as fast on tensors of one layout, which repays a copy.
Tensor in_layout_of(In x, In dout) {
  const auto is_last = [&](In t) { return is_channel_last(view(t), x.dims()[1], x.dims()[2]); };
  if (x.numel() == 0 || is_last(dout) == is_last(x)) return dout;
  if (!is_last(x)) return contiguous(dout);
  namespace api = paddle::experimental;
  return api::transpose(contiguous(api::transpose(dout, {0, 2, 1})), {0, 2, 1});
}

Tensors backward(In x, In weight, Optional bias, Optional initial_states, Optional seq_idx, In dout,
                 Optional dfinal_states, bool has_final_states, bool silu) {
  return bwd(x, weight, bias, in_layout_of(x, dout), seq_idx, initial_states,
             has_final_states ? dfinal_states : OptionalTensor(), {}, initial_states.defined(),
             silu);
}

Specs infer(const Specs& inputs, const AttributeOf& attribute_of) {
  const Shape &x = inputs[0].shape, &weight = inputs[1].shape;
  Shape states{1};  // With other ranks, the call will say what is wrong.
  if (x.size() == 3 && weight.size() == 2)
    states = {x[0], x[1], weight[1] < 0 ? -1 : weight[1] - 1};
  return {inputs[0], present_if(attribute_of("has_final_states"), {states, inputs[0].dtype})};
}

Tensors step(In x, In conv_state, In weight, Optional bias, Optional cache_seqlens,
             Optional conv_state_indices, bool silu) {
  return {update(x, conv_state, weight, bias, silu, cache_seqlens, conv_state_indices)};
}

}  // namespace

PK_EXTENSION(module) {
  const Names inputs{"x", "weight", "bias", "initial_states", "seq_idx"};
  declare<forward, backward>(
      module, "causal_conv1d",
      {
          .name = "paddle_kernels_causal_conv1d",
          .inputs = inputs,
          .attributes = {"has_final_states", "silu"},
          .outputs = {"out", "final_states"},
          .backward_inputs = joined(inputs, {Grad("out"), Grad("final_states")}),
          .constants = {"seq_idx"},
          .infer = infer,
          .eager_arguments = {"final_states_out"},
      });
  declare<step>(
      module, "conv_step",
      {
          .name = "causal_conv1d_update",
          .inputs = {"x", "conv_state", "weight", "bias", "cache_seqlens", "conv_state_indices"},
          .attributes = {"silu"},
          .outputs = {"out"},
          .overwritten = {"conv_state"},
      });
  define(module, "causal_conv1d_fwd", fwd,
         {"x", "weight", "bias", "seq_idx", "initial_states", "final_states_out", "silu"});
  define(module, "causal_conv1d_bwd", bwd,
         {"x", "weight", "bias", "dout", "seq_idx", "initial_states", "dfinal_states", "dx",
          "return_dinitial_states", "silu"});
  define(module, "causal_conv1d_update", update,
         {"x", "conv_state", "weight", "bias", "silu", "cache_seqlens", "conv_state_indices"});
}

}  // namespace pk::binding
