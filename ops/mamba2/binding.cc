// mamba_chunk_scan_combined.
#include <cfloat>

#include "common/binding/imitation.h"
#include "common/binding/operator.h"
#include "common/binding/tensor_cores.h"
#include "ops/mamba2/ssd.h"

namespace pk::binding {
namespace {

constexpr const char* kName = "mamba_chunk_scan_combined";

struct Inputs {
  Tensor x, dt, A, B, C, D, z, dt_bias, initial, seq_idx;
};

Shape states_shape(const pk_ssd_params& p, int64_t count) {
  return {count, p.heads, p.head_size, p.states};
}

pk_ssd_params describe(const Call& call, const Inputs& in, bool softplus, float least, float most) {
  const Shape shape = call.shape("x", in.x, 4);
  require_tensor_core_input(call, in.x);
  Shape selection = call.shape("B", in.B, 4);
  selection[0] = shape[0], selection[1] = shape[1];
  pk_ssd_params p{shape[0],     shape[1],     shape[2], shape[3],
                  selection[2], selection[3], softplus, true};
  call.require(p.heads == 0 || (p.groups > 0 && p.heads % p.groups == 0), "B's ", p.groups,
               " groups must divide the ", p.heads, " heads");
  call.require(least <= most, "dt_limit must be in order, got ", least, " and ", most);
  // A saved graph cannot hold an infinity.
  p.least_delta = least <= -FLT_MAX ? -INFINITY : least;
  p.most_delta = most >= FLT_MAX ? INFINITY : most;
  p.x = call.floats("x", in.x, shape), p.z = call.floats("z", in.z, shape);
  p.dt = call.floats("dt", in.dt, {p.batch, p.length, p.heads});
  p.A = call.floats("A", in.A, {p.heads});
  p.dt_bias = call.floats("dt_bias", in.dt_bias, {p.heads});
  p.B = call.floats("B", in.B, selection), p.C = call.floats("C", in.C, selection);
  const bool by_channel = in.D.defined() && in.D.dims().size() > 1;
  p.D = call.floats("D", in.D, by_channel ? Shape{p.heads, p.head_size} : Shape{p.heads});
  p.initial = call.floats("initial_states", in.initial, states_shape(p, p.batch));
  p.seq_idx = call.integers("seq_idx", in.seq_idx, {p.batch, p.length});
  p.as_sm = imitated_gemm_sm(call);
  return p;
}

void describe_sequences(const Call& call, In cu_seqlens, pk_ssd_params& p) {
  call.require(p.batch == 1, "with cu_seqlens the batch must be 1, got ", p.batch);
  p.sequences = call.shape("cu_seqlens", cu_seqlens, 1)[0] - 1;
  call.require(p.sequences >= 0, "cu_seqlens must not be empty");
  p.cu_seqlens = call.integers("cu_seqlens", cu_seqlens, {p.sequences + 1});
  if (call.on_gpu()) return;  // Reading them would wait for it. Bad bounds give NaN there.
  for (int64_t i = 0, least = 0; i <= p.sequences; ++i) {
    const int64_t bound = read_integer(p.cu_seqlens, i);
    call.require(least <= bound && bound <= p.length, "cu_seqlens[", i, "] must be from ", least,
                 " to ", p.length, ", got ", bound);
    least = bound;
  }
}

Tensors forward(In x, In dt, In A, In B, In C, Optional D, Optional z, Optional dt_bias,
                Optional initial, Optional seq_idx, Optional cu_seqlens, bool softplus, float least,
                float most) {
  const Call call(kName, "x", x);
  pk_ssd_params p =
      describe(call, {x, dt, A, B, C, D, z, dt_bias, initial, seq_idx}, softplus, least, most);
  const Tensor y = call.empty_like(x),
               last = call.empty(states_shape(p, p.batch), DataType::FLOAT32);
  Tensor of_sequences;
  if (cu_seqlens.defined()) {
    describe_sequences(call, cu_seqlens, p);
    of_sequences = call.empty(states_shape(p, p.sequences), DataType::FLOAT32);
  }
  p.y = view(y), p.last = view(last), p.last_of_sequences = view(of_sequences);
  call.run(PK_KERNEL(pk_ssd_forward), p);
  return {y, last, of_sequences};
}

Tensors backward(In x, In dt, In A, In B, In C, Optional D, Optional z, Optional dt_bias,
                 Optional initial, Optional seq_idx, In dy, Optional dlast, bool softplus,
                 float least, float most) {
  const Call call(kName, "x", x);
  const Inputs in{x, dt, A, B, C, D, z, dt_bias, initial, seq_idx};
  pk_ssd_params p = describe(call, in, softplus, least, most);
  p.dy = call.floats("dy", dy, x.shape());
  p.dlast = call.floats("the last state's gradient", dlast, states_shape(p, p.batch));
  Tensors gradients;
  for (In input : {x, dt, A, B, C, in.D, in.z, in.dt_bias, in.initial})
    gradients.push_back(call.empty_like(input));
  auto next = gradients.begin();
  for (pk_tensor* field :
       {&p.dx, &p.ddt, &p.dA, &p.dB, &p.dC, &p.dD, &p.dz, &p.ddt_bias, &p.dinitial})
    *field = view(*next++);
  call.run(PK_KERNEL(pk_ssd_backward), p);
  return gradients;
}

Specs infer(const Specs& inputs, const AttributeOf&) {
  const Shape &x = inputs[0].shape, &B = inputs[3].shape, &bounds = inputs[10].shape;
  TensorSpec last{{}, DataType::FLOAT32};
  if (x.size() == 4 && B.size() == 4) last.shape = {x[0], x[2], x[3], B[3]};
  TensorSpec of_sequences = last;
  const bool has_sequences = bounds.size() == 1 && !last.shape.empty();
  if (has_sequences) of_sequences.shape[0] = std::max<int64_t>(bounds[0] - 1, -1);
  return {inputs[0], last, present_if(has_sequences, of_sequences)};
}

}  // namespace

PK_EXTENSION(module) {
  const Names inputs{"x", "dt", "A", "B", "C", "D", "z", "dt_bias", "initial_states", "seq_idx"};
  declare<forward, backward>(
      module, kName,
      {
          .name = "paddle_kernels_mamba_chunk_scan",
          .inputs = joined(inputs, {"cu_seqlens"}),
          .attributes = {"dt_softplus", "least_delta", "most_delta"},
          .outputs = {"y", "final_states", "varlen_states"},
          .backward_inputs = joined(inputs, {Grad("y"), Grad("final_states")}),
          .constants = {"seq_idx", "cu_seqlens", "varlen_states"},
          .infer = infer,
      });
}

}  // namespace pk::binding
