#include "common/python.h"
#include "selective_scan/scan.h"
#include "selective_scan/scan_binding.h"

namespace pk::binding {
namespace {

struct ScanInputs {
  Tensor u, delta, A, B, C, D, z, delta_bias, initial_state, seq_idx;
  bool delta_softplus, reverse;
};

struct ScanGradients {
  Tensor du, ddelta, dA, dB, dC, dD, ddelta_bias, dz, dinitial_state, out;
};

// Per-step B and C may come without their group axis.
pk_tensor with_groups(pk_tensor view, const Tensor& tensor) {
  return tensor.dims().size() == 3 ? with_unit_axis(view, 1) : view;
}

class Scan {
 public:
  Scan(const char* op, const ScanInputs& in) : call_(op, "u", in.u), in_(in) {
    const Shape shape = call_.shape("u", in.u, 3);
    p_.batch = shape[0];
    p_.channels = shape[1];
    p_.length = shape[2];
    p_.states = call_.shape("A", in.A, 2)[1];
    call_.require(p_.states > 0, "A must have at least 1 state, got shape ", in.A.shape());
    p_.delta_softplus = in.delta_softplus;
    p_.reverse = in.reverse;
    p_.u = call_.floats("u", in.u, shape);
    call_.shape("delta", in.delta);
    p_.delta = like_u("delta", in.delta);
    p_.z = like_u("z", in.z);
    p_.A = numbers("A", in.A, {p_.channels, p_.states});
    p_.B_constant = call_.shape("B", in.B).size() == 2;
    p_.C_constant = call_.shape("C", in.C).size() == 2;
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

  ScanGradients backward(const Tensor& dout, const Tensor& dlast_state, const Tensor& dz,
                         bool recompute_out) {
    call_.shape("dout", dout);
    p_.dout = like_u("dout", dout);
    p_.dlast_state = numbers("dlast_state", dlast_state, state_shape());
    ScanGradients d;
    d.du = attach(p_.du, call_.empty_in_layout_of(in_.u));
    d.ddelta = attach(p_.ddelta, call_.empty_in_layout_of(in_.delta));
    d.dz = dz.defined() && in_.z.defined() ? dz : call_.empty_in_layout_of(in_.z);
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

  const Call call_;
  const ScanInputs in_;
  pk_scan_params p_{};
};

Tensors fwd(In u, In delta, In A, In B, In C, In D, In z, In delta_bias, bool delta_softplus) {
  Scan scan("selective_scan.fwd", {u, delta, A, B, C, D, z, delta_bias, {}, {}, delta_softplus});
  const Tensor x = scan.add_chunk_states();
  if (!z.defined()) return {scan.forward(), x};
  const Tensor ungated = scan.add_ungated();
  return {ungated, x, scan.forward()};
}

// The backward finds the states and the ungated output again, so it has no use for x and out.
Tensors bwd(In u, In delta, In A, In B, In C, In D, In z, In delta_bias, In dout, In /*x*/,
            In /*out*/, In dz, bool delta_softplus, bool recompute_out_z) {
  Scan scan("selective_scan.bwd", {u, delta, A, B, C, D, z, delta_bias, {}, {}, delta_softplus});
  const ScanGradients d = scan.backward(dout, {}, dz, recompute_out_z);
  Tensors results{d.du, d.ddelta, d.dA, d.dB, d.dC, d.dD, d.ddelta_bias};
  if (z.defined()) results.push_back(d.dz);
  if (recompute_out_z) results.push_back(d.out);
  return results;
}

Tensor state_update(In state, In x, In dt, In A, In B, In C, In D, In z, In dt_bias,
                    bool dt_softplus, In state_batch_indices) {
  const Call call("selective_state_update", "state", state);
  const bool has_heads = state.dims().size() == 4;
  const Shape pool = call.shape("state", state, has_heads ? 4 : 3);
  pk_scan_update_params p{};
  p.batch = call.shape("x", x, pool.size() - 1)[0];
  p.slots = state_batch_indices.defined() ? pool[0] : p.batch;
  p.heads = has_heads ? pool[1] : 1;
  p.channels = pool.end()[-2];
  p.states = pool.back();
  p.dt_softplus = dt_softplus;
  const bool has_groups = call.shape("B", B).size() == 3;
  p.groups = has_groups ? B.dims()[1] : 1;
  call.require(p.groups > 0 && p.heads % p.groups == 0, "the groups of B and C must divide ",
               p.heads, " heads, got ", p.groups);
  call.shape("dt", dt);
  call.shape("A", A);
  call.shape("C", C);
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
  return out;
}

}  // namespace

Tensors scan_forward(In u, In delta, In A, In B, In C, In D, In z, In delta_bias, In initial_state,
                     In seq_idx, bool delta_softplus, bool reverse, bool return_last_state,
                     bool return_checkpoints) {
  Scan scan("selective_scan",
            {u, delta, A, B, C, D, z, delta_bias, initial_state, seq_idx, delta_softplus, reverse});
  const Tensor last_state = return_last_state ? scan.add_last_state() : Tensor();
  const Tensor checkpoints = return_checkpoints ? scan.add_checkpoints() : Tensor();
  return {scan.forward(), last_state, checkpoints};
}

Tensors scan_backward(In u, In delta, In A, In B, In C, In D, In z, In delta_bias, In initial_state,
                      In seq_idx, bool delta_softplus, bool reverse, In checkpoints, In dout,
                      In dlast_state, In dz, bool recompute_out) {
  Scan scan("selective_scan",
            {u, delta, A, B, C, D, z, delta_bias, initial_state, seq_idx, delta_softplus, reverse});
  scan.use_checkpoints(checkpoints);
  const ScanGradients d = scan.backward(dout, dlast_state, dz, recompute_out);
  return {d.du, d.ddelta, d.dA, d.dB, d.dC, d.dD, d.dz, d.ddelta_bias, d.dinitial_state, d.out};
}

PYBIND11_MODULE(_native, module) {
  using namespace pybind11::literals;
  translate_errors();
  module.def("fwd", &fwd, "u"_a, "delta"_a, "A"_a, "B"_a, "C"_a, "D"_a, "z"_a, "delta_bias"_a,
             "delta_softplus"_a);
  module.def("bwd", &bwd, "u"_a, "delta"_a, "A"_a, "B"_a, "C"_a, "D"_a, "z"_a, "delta_bias"_a,
             "dout"_a, "x"_a, "out"_a, "dz"_a, "delta_softplus"_a, "recompute_out_z"_a);
  module.def("scan_forward", &scan_forward);
  module.def("scan_backward", &scan_backward);
  module.def("state_update", &state_update);
}

}  // namespace pk::binding
