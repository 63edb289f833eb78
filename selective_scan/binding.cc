#include "common/binding/operator.h"
#include "selective_scan/scan.h"

namespace pk::binding {
namespace {

struct ScanInputs {
  Tensor u, delta, A, B, C, D, z, delta_bias, initial_state, seq_idx;
  bool delta_softplus, reverse;
};

struct ScanGradients {
  Tensor du, ddelta, dA, dB, dC, dD, ddelta_bias, dz, dinitial_state, out;
};

DataType state_dtype(DataType A) { return A == DataType::COMPLEX64 ? A : DataType::FLOAT32; }

// Per-step B and C may come without their group axis.
pk_tensor with_groups(pk_tensor view, const Tensor& tensor) {
  return tensor.dims().size() == 3 ? with_unit_axis(view, 1) : view;
}

class Scan {
 public:
  // `dz` is where the caller wants that gradient, if anywhere.
  Scan(const char* op, const ScanInputs& in, In dz = {}) : call_(op, "u", in.u), in_(in) {
    if (in.z.defined()) call_.overwrites("dz", dz_ = dz);
    const Shape shape = call_.shape("u", in.u, 3);
    p_.batch = shape[0];
    p_.channels = shape[1];
    p_.length = shape[2];
    p_.states = call_.shape("A", in.A, 2)[1];
    call_.require(p_.states > 0, "A must have at least 1 state, got shape ", in.A.shape());
    p_.delta_softplus = in.delta_softplus;
    p_.reverse = in.reverse;
    p_.u = call_.floats("u", in.u, shape);
    p_.delta = like_u("delta", in.delta);
    p_.z = like_u("z", in.z);
    p_.A = numbers("A", in.A, {p_.channels, p_.states});
    p_.B_constant = in.B.dims().size() == 2;
    p_.C_constant = in.C.dims().size() == 2;
    const Shape grouped = (p_.B_constant ? in.C : in.B).shape();
    p_.groups = grouped.size() == 4 ? grouped[1] : 1;
    call_.require(p_.groups > 0 && p_.channels % p_.groups == 0,
                  "the groups of B and C must divide ", p_.channels, " channels, got ", p_.groups);
    p_.B = selection("B", in.B);
    p_.C = selection("C", in.C);
    p_.D = call_.floats("D", in.D, {p_.channels});
    p_.delta_bias = call_.floats("delta_bias", in.delta_bias, {p_.channels});
    p_.initial_state = numbers("initial_state", in.initial_state, state_shape());
    p_.seq_idx = call_.integers("seq_idx", in.seq_idx, {p_.batch, p_.length});
  }

  // Each of these asks the forward for one more output.
  Tensor add_ungated() { return attach(p_.ungated, call_.empty_in_layout_of(in_.delta)); }

  Tensor add_last_state() {
    return attach(p_.last_state, call_.empty(state_shape(), state_dtype(in_.A.dtype())));
  }

  Tensor add_chunk_states() {
    const int64_t chunks = ceil_div(p_.length, PK_SCAN_CHUNK);
    return attach(p_.chunk_states, call_.empty({p_.batch, p_.channels, chunks, 2 * p_.states},
                                               state_dtype(in_.A.dtype())));
  }

  Tensor add_checkpoints() {
    const int64_t floats = checkpoint_floats();
    return floats ? use_checkpoints(call_.empty({floats}, DataType::FLOAT32)) : Tensor();
  }

  Tensor use_checkpoints(const Tensor& checkpoints) {
    p_.checkpoints =
        call_.typed("checkpoints", checkpoints, {checkpoint_floats()}, DataType::FLOAT32).data;
    return checkpoints;
  }

  Tensor forward() {
    const Tensor out = attach(p_.out, call_.empty_in_layout_of(in_.u));
    call_.run(PK_KERNEL(pk_scan_forward), p_);
    return out;
  }

  ScanGradients backward(const Tensor& dout, const Tensor& dlast_state, bool recompute_out) {
    p_.dout = like_u("dout", dout);
    p_.dlast_state = numbers("dlast_state", dlast_state, state_shape());
    ScanGradients d;
    d.du = attach(p_.du, call_.empty_in_layout_of(in_.u));
    d.ddelta = attach(p_.ddelta, call_.empty_in_layout_of(in_.delta));
    d.dz = dz_.defined() ? dz_ : call_.empty_in_layout_of(in_.z);
    p_.dz = like_u("dz", d.dz);
    d.dA = attach(p_.dA, call_.empty_like(in_.A));
    d.dB = call_.empty_in_layout_of(in_.B);
    d.dC = call_.empty_in_layout_of(in_.C);
    p_.dB = with_groups(view(d.dB), d.dB);
    p_.dC = with_groups(view(d.dC), d.dC);
    d.dD = attach(p_.dD, call_.empty_like(in_.D));
    d.ddelta_bias = attach(p_.ddelta_bias, call_.empty_like(in_.delta_bias));
    d.dinitial_state = attach(p_.dinitial_state, call_.empty_like(in_.initial_state));
    if (recompute_out) d.out = attach(p_.out, call_.empty_in_layout_of(dout));
    call_.run(PK_KERNEL(pk_scan_backward), p_);
    return d;
  }

 private:
  static Tensor attach(pk_tensor& field, const Tensor& tensor) {
    field = view(tensor);
    return tensor;
  }

  bool is_complex() const { return in_.A.dtype() == DataType::COMPLEX64; }
  Shape state_shape() const { return {p_.batch, p_.channels, p_.states}; }

  int64_t checkpoint_floats() const {
#ifdef PADDLE_WITH_CUDA
    if (call_.on_gpu()) return pk_scan_checkpoint_floats_cuda(&p_);
#endif
    return 0;
  }

  pk_tensor like_u(const char* name, const Tensor& tensor) const {
    return call_.typed(name, tensor, in_.u.shape(), in_.u.dtype());
  }

  pk_tensor numbers(const char* name, const Tensor& tensor, const Shape& shape) const {
    return is_complex() ? call_.typed(name, tensor, shape, DataType::COMPLEX64)
                        : call_.floats(name, tensor, shape);
  }

  pk_tensor selection(const char* name, const Tensor& tensor) const {
    const int rank = tensor.dims().size();
    if (rank == 2) return numbers(name, tensor, {p_.channels, p_.states});
    Shape shape{p_.batch, p_.groups, p_.states, p_.length * (is_complex() ? 2 : 1)};
    if (rank == 3 && p_.groups == 1) shape.erase(shape.begin() + 1);
    return with_groups(call_.floats(name, tensor, shape), tensor);
  }

  Call call_;
  const ScanInputs in_;
  Tensor dz_;
  pk_scan_params p_{};
};

Tensors fwd(In u, In delta, In A, In B, In C, Optional D, Optional z, Optional delta_bias,
            bool delta_softplus) {
  Scan scan("selective_scan.fwd", {u, delta, A, B, C, D, z, delta_bias, {}, {}, delta_softplus});
  const Tensor x = scan.add_chunk_states();
  if (!z.defined()) return {scan.forward(), x};
  const Tensor ungated = scan.add_ungated();
  return {ungated, x, scan.forward()};
}

// The backward finds the states and the ungated output again, so it has no use for x and out.
Tensors bwd(In u, In delta, In A, In B, In C, Optional D, Optional z, Optional delta_bias, In dout,
            Optional /*x*/, Optional /*out*/, Optional dz, bool delta_softplus,
            bool recompute_out_z) {
  Scan scan("selective_scan.bwd", {u, delta, A, B, C, D, z, delta_bias, {}, {}, delta_softplus},
            dz);
  const ScanGradients d = scan.backward(dout, {}, recompute_out_z);
  Tensors results{d.du, d.ddelta, d.dA, d.dB, d.dC, d.dD, d.ddelta_bias};
  if (z.defined()) results.push_back(d.dz);
  if (recompute_out_z) results.push_back(d.out);
  return results;
}

Tensors state_update(In state, In x, In dt, In A, In B, In C, Optional D, Optional z,
                     Optional dt_bias, Optional state_batch_indices, bool dt_softplus) {
  Call call("selective_state_update", "state", state);
  call.overwrites("state", state);
  const bool has_heads = state.dims().size() == 4;
  const Shape pool = call.shape("state", state, has_heads ? 4 : 3);
  pk_scan_update_params p{};
  p.batch = call.shape("x", x, pool.size() - 1)[0];
  p.slots = state_batch_indices.defined() ? pool[0] : p.batch;
  p.heads = has_heads ? pool[1] : 1;
  p.channels = pool.end()[-2];
  p.states = pool.back();
  p.dt_softplus = dt_softplus;
  const bool has_groups = B.dims().size() == 3;
  p.groups = has_groups ? B.dims()[1] : 1;
  call.require(p.groups > 0 && p.heads % p.groups == 0, "the groups of B and C must divide ",
               p.heads, " heads, got ", p.groups);
  // Checks a tensor against `shape`, whose `axis` the caller leaves out unless `has_axis`.
  const auto floats = [&](const char* name, In tensor, Shape shape, int axis, bool has_axis) {
    if (has_axis) return call.floats(name, tensor, shape);
    shape.erase(shape.begin() + axis);
    return with_unit_axis(call.floats(name, tensor, shape), axis);
  };
  const Shape rows{p.batch, p.heads, p.channels}, selection{p.batch, p.groups, p.states};
  p.state = floats("state", state, {p.slots, p.heads, p.channels, p.states}, 1, has_heads);
  p.x = floats("x", x, rows, 1, has_heads);
  p.dt = floats("dt", dt, rows, 1, has_heads);
  p.z = floats("z", z, rows, 1, has_heads);
  p.A = floats("A", A, {p.heads, p.channels, p.states}, 0, has_heads);
  p.B = floats("B", B, selection, 1, has_groups);
  p.C = floats("C", C, selection, 1, has_groups);
  p.D = floats("D", D, {p.heads, p.channels}, 0, has_heads);
  p.dt_bias = floats("dt_bias", dt_bias, {p.heads, p.channels}, 0, has_heads);
  p.state_indices = call.integers("state_batch_indices", state_batch_indices, {p.batch});
  const Tensor out = call.empty_like(x);
  p.out = has_heads ? view(out) : with_unit_axis(view(out), 1);
  call.run(PK_KERNEL(pk_scan_update), p);
  return {out};
}

Tensors forward(In u, In delta, In A, In B, In C, Optional D, Optional z, Optional delta_bias,
                Optional initial_state, Optional seq_idx, bool delta_softplus, bool reverse,
                bool has_last_state, bool has_checkpoints) {
  Scan scan("selective_scan",
            {u, delta, A, B, C, D, z, delta_bias, initial_state, seq_idx, delta_softplus, reverse});
  const Tensor last_state = has_last_state ? scan.add_last_state() : Tensor();
  const Tensor checkpoints = has_checkpoints ? scan.add_checkpoints() : Tensor();
  return {scan.forward(), last_state, checkpoints};
}

Tensors backward(In u, In delta, In A, In B, In C, Optional D, Optional z, Optional delta_bias,
                 Optional initial_state, Optional seq_idx, Optional checkpoints, In dout,
                 Optional dlast_state, bool delta_softplus, bool reverse, bool has_last_state,
                 bool /*has_checkpoints*/) {
  Scan scan("selective_scan",
            {u, delta, A, B, C, D, z, delta_bias, initial_state, seq_idx, delta_softplus, reverse});
  // Where the forward had none to give, a graph has a placeholder.
  if (checkpoints.defined() && checkpoints->numel() > 1) scan.use_checkpoints(checkpoints);
  const ScanGradients d =
      scan.backward(dout, has_last_state ? dlast_state : OptionalTensor(), false);
  return {d.du, d.ddelta, d.dA, d.dB, d.dC, d.dD, d.dz, d.ddelta_bias, d.dinitial_state};
}

// Writes dz in place. Returns du, ddelta, dA, dB, dC, dD, ddelta_bias, and the scan's output.
Tensors mixer_backward(In u, In delta, In A, In B, In C, Optional D, In z, Optional delta_bias,
                       Optional seq_idx, bool delta_softplus, Optional checkpoints, In dout,
                       In dz) {
  Scan scan("selective_scan", {u, delta, A, B, C, D, z, delta_bias, {}, seq_idx, delta_softplus},
            dz);
  scan.use_checkpoints(checkpoints);
  const ScanGradients d = scan.backward(dout, {}, true);
  return {d.du, d.ddelta, d.dA, d.dB, d.dC, d.dD, d.ddelta_bias, d.out};
}

Specs infer(const Specs& inputs, const AttributeOf& attribute_of) {
  const TensorSpec &u = inputs[0], &A = inputs[2];
  Shape state{1};  // With other ranks, the call will say what is wrong.
  if (u.shape.size() == 3 && A.shape.size() == 2) state = {u.shape[0], u.shape[1], A.shape[1]};
  return {u,
          present_if(attribute_of("has_last_state"), {state, state_dtype(A.dtype)}),
          {{-1}, DataType::FLOAT32}};
}

}  // namespace

PK_EXTENSION(module) {
  const Names common{"u", "delta", "A", "B", "C", "D", "z", "delta_bias"};
  const Names inputs = joined(common, {"initial_state", "seq_idx"});
  declare<forward, backward>(
      module, "selective_scan",
      {
          .name = "paddle_kernels_selective_scan",
          .inputs = inputs,
          .attributes = {"delta_softplus", "reverse", "has_last_state", "has_checkpoints"},
          .outputs = {"out", "last_state", "checkpoints"},
          .backward_inputs = joined(inputs, {"checkpoints", Grad("out"), Grad("last_state")}),
          .constants = {"seq_idx", "checkpoints"},
          .infer = infer,
          .presence_mask = "given",
      });
  declare<state_update>(
      module, "selective_state_update",
      {
          .name = "selective_state_update",
          .inputs = {"state", "x", "dt", "A", "B", "C", "D", "z", "dt_bias", "state_batch_indices"},
          .attributes = {"dt_softplus"},
          .outputs = {"out"},
          .overwritten = {"state"},
      });
  define(module, "fwd", fwd, joined(common, {"delta_softplus"}));
  define(module, "bwd", bwd,
         joined(common, {"dout", "x", "out", "dz", "delta_softplus", "recompute_out_z"}));
  define(module, "mixer_backward", mixer_backward,
         joined(common, {"seq_idx", "delta_softplus", "checkpoints", "dout", "dz"}));
}

}  // namespace pk::binding
