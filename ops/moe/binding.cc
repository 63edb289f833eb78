// grouped_matmul and moe_mlp. Graphs get operators that take stacked weights. Eager mode gets
// functions that take lists too, and whose backward is told which gradients are wanted.
#include "common/binding/imitation.h"
#include "ops/moe/experts_binding.h"
#include "ops/moe/route_binding.h"

namespace pk::binding {
namespace {

using Object = pybind11::object;
using Gradients = std::vector<Tensors>;  // For each input, as it was given.

struct Wanted {
  int mask = -1;  // A bit for each input, in order.

  bool operator[](int input) const { return mask >> input & 1; }
};

Experts required(const Parameter& parameter, Object given) {
  if (given.is_none()) parameter.refuse_none();
  return {parameter, given};
}

class Grouped {
 public:
  static constexpr const char* kName = "grouped_matmul";

  Grouped(In x, In ends, In bias, Experts given, int activation)
      : call(kName, "x", x), x(x), bias(bias), weights(std::move(given)) {
    const Shape rows = call.shape("x", x, 2);
    require_tensor_core_input(call, x);
    shape = weights.shape(call, "weights"), shape[1] = rows[1];
    p = {rows[0], shape[0], shape[1], shape[2], activation, view(x)};
    p.as_sm = imitated_gemm_sm(call);
    p.weights = weights.checked(call, "weights", shape);
    p.bias = call.floats("bias", bias, {p.expert_count, p.outputs});
    p.ends = call.integers("ends", ends, {p.expert_count});
    for (int64_t e = 0, start = 0; !call.on_gpu() && e < p.expert_count; ++e) {
      const int64_t end = read_integer(p.ends, e);
      call.require(start <= end && end <= p.rows, "ends[", e, "] must be from ", start, " to ",
                   p.rows, ", got ", end);
      start = end;
    }
  }

  Tensors forward() {
    const Tensor y = call.empty({p.rows, p.outputs}, x.dtype());
    p.y = view(y);
    call.run(PK_KERNEL(pk_grouped_forward), p);
    return {y};
  }

  Gradients backward(In dy, Wanted wanted) {
    p.dy = call.floats("dy", dy, {p.rows, p.outputs});
    const Tensor dx = wanted[0] ? call.empty_like(x) : Tensor();
    const Tensor dbias = wanted[2] ? call.empty_like(bias) : Tensor();
    Experts dweights = wanted[3] ? weights.empty_like(call) : Experts();
    p.dx = view(dx), p.dbias = view(dbias), p.dweights = dweights.checked(call, "dweights", shape);
    call.run(PK_KERNEL(pk_grouped_backward), p);
    return {{dx}, {}, {dbias}, dweights.tensors()};
  }

 private:
  const Call call;
  In x, bias;
  Experts weights;
  Shape shape;  // Of the weights.
  pk_grouped_matmul_params p;
};

class Mlp {
 public:
  static constexpr const char* kName = "moe_mlp";
  using Weights = std::array<Experts, 3>;  // gate, up and down.

  Mlp(In x, In experts, In shares, Weights given, int activation)
      : call(kName, "x", x), x(x), experts(experts), shares(shares), weights(std::move(given)) {
    auto& [gate, up, down] = weights;
    leading = x.shape();
    call.require(!leading.empty(), "x must have at least 1 axis, got shape ", leading);
    require_tensor_core_input(call, x);
    Shape choices = leading;
    choices.back() = call.shape("experts", experts, leading.size()).back();
    call.require(is_index(dtype_code(experts.dtype())), "experts must be int32 or int64, got ",
                 experts.dtype());
    call.require_shape("experts", experts, choices);
    call.require_floats("shares", shares, choices);
    call.require(!up.defined() || up.is_quantized() == gate.is_quantized(),
                 "gate and up must both be quantised, or neither");
    const Shape sizes = down.shape(call, "down");
    call.require(up.defined() || sizes[1] == 0 || gate.shape(call, "gate")[2] != sizes[1],
                 "up must be a tensor, got None, unless gate holds both halves");
    p = {0, sizes[0], choices.back(), leading.back(), sizes[1], activation};
    p.as_sm = imitated_gemm_sm(call);
    leading.pop_back();
    describe(weights, p.gate, p.up, p.down);
  }

  Tensors forward(bool keeps_sums) {
    const Tensor y = call.empty_like(x);
    const Tensor sums = keeps_sums ? call.empty(sums_shape(), x.dtype()) : Tensor();
    const Rows<1> rows(leading, {x, experts, shares, y});
    describe(rows, sums);
    p.y = rows[3];
    call.run(PK_KERNEL(pk_moe_mlp_forward), p);
    return {y, sums};
  }

  Gradients backward(In given_sums, In dy, Wanted wanted) {
    call.require_floats("dy", dy, x.shape());
    call.require_floats("sums", given_sums, sums_shape());
    const Tensor sums = contiguous(given_sums), dshares = call.empty_like(shares);
    const Tensor dx = wanted[0] ? call.empty_like(x) : Tensor();
    const Rows<1> rows(leading, {x, experts, shares, dy, dx, dshares});
    describe(rows, sums);
    p.dy = rows[3], p.dx = rows[4], p.dshares = rows[5];
    Weights gradients;
    for (int i = 0; i < 3; ++i)
      gradients[i] = wanted[3 + i] ? weights[i].empty_like(call) : Experts();
    describe(gradients, p.dgate, p.dup, p.ddown);
    call.run(PK_KERNEL(pk_moe_mlp_backward), p);
    return {{dx},
            {},
            {dshares},
            gradients[0].tensors(),
            gradients[1].tensors(),
            gradients[2].tensors()};
  }

 private:
  Shape sums_shape() const {
    Shape shape = experts.shape();
    shape.push_back(2 * p.intermediate);
    return shape;
  }

  void describe(Weights& from, pk_experts& gate, pk_experts& up, pk_experts& down) const {
    const int64_t count = p.expert_count, width = p.intermediate;
    down = from[2].checked(call, "down", {count, width, p.hidden});
    gate =
        from[0].checked(call, "gate", {count, p.hidden, weights[1].defined() ? width : 2 * width});
    up = from[1].checked(call, "up", {count, p.hidden, width});
  }

  void describe(const Rows<1>& rows, In sums) {
    p.tokens = rows.size(0), p.x = rows[0], p.experts = rows[1], p.shares = rows[2];
    p.sums = as_matrix(sums);
    for (int64_t token = 0; !call.on_gpu() && token < p.tokens; ++token) {
      for (int64_t j = 0; j < p.k; ++j) {
        const int64_t id = read_integer(p.experts, token, j);
        call.require(id >= -1 && id < p.expert_count, "experts must be from -1 to ",
                     p.expert_count - 1, ", got ", id);
      }
    }
  }

  const Call call;
  In x, experts, shares;
  Weights weights;
  Shape leading;  // Of x.
  pk_moe_mlp_params p;
};

// Without the second input's, which is an index.
Tensors of_stacked(const Gradients& gradients) {
  Tensors result;
  for (const Tensors& own : gradients) result.push_back(own.empty() ? Tensor() : own[0]);
  result.erase(result.begin() + 1);
  return result;
}

Tensors grouped_forward(In x, In ends, Optional bias, In weights, int activation) {
  return Grouped(x, ends, bias, weights, activation).forward();
}

Tensors grouped_backward(In x, In ends, Optional bias, In weights, In dy, int activation) {
  return of_stacked(Grouped(x, ends, bias, weights, activation).backward(dy, {}));
}

Tensors eager_grouped_forward(In x, In ends, Optional bias, Object weights, int activation, bool) {
  return Grouped(x, ends, bias, required({Grouped::kName, "weights"}, weights), activation)
      .forward();
}

Gradients eager_grouped_backward(In x, In ends, Optional bias, Object weights, In dy,
                                 int activation, int wanted) {
  return Grouped(x, ends, bias, required({Grouped::kName, "weights"}, weights), activation)
      .backward(dy, {wanted});
}

Specs infer_grouped(const Specs& inputs, const AttributeOf&) {
  TensorSpec y = inputs[0];
  if (!y.shape.empty() && !inputs[3].shape.empty()) y.shape.back() = inputs[3].shape.back();
  return {y};
}

Tensors mlp_forward(In x, In experts, In shares, In gate, Optional up, In down, int activation) {
  return Mlp(x, experts, shares, {gate, In(up), down}, activation).forward(true);
}

Tensors mlp_backward(In x, In experts, In shares, In gate, Optional up, In down, In sums, In dy,
                     int activation) {
  return of_stacked(
      Mlp(x, experts, shares, {gate, In(up), down}, activation).backward(sums, dy, {}));
}

Mlp::Weights mlp_weights(Object gate, Object up, Object down) {
  return {required({Mlp::kName, "gate"}, gate), Experts({Mlp::kName, "up"}, up),
          required({Mlp::kName, "down"}, down)};
}

Tensors eager_mlp_forward(In x, In experts, In shares, Object gate, Object up, Object down,
                          int activation, bool for_backward) {
  return Mlp(x, experts, shares, mlp_weights(gate, up, down), activation).forward(for_backward);
}

Gradients eager_mlp_backward(In x, In experts, In shares, Object gate, Object up, Object down,
                             In sums, In dy, int activation, int wanted) {
  return Mlp(x, experts, shares, mlp_weights(gate, up, down), activation)
      .backward(sums, dy, {wanted});
}

Specs infer_mlp(const Specs& inputs, const AttributeOf&) {
  TensorSpec sums{inputs[1].shape, inputs[0].dtype};
  const Shape& down = inputs[5].shape;
  sums.shape.push_back(down.size() == 3 && down[1] >= 0 ? 2 * down[1] : -1);
  return {inputs[0], sums};
}

}  // namespace

PK_EXTENSION(module) {
  route::declare_in(module);

  const Names grouped{"x", "ends", "bias", "weights"};
  declare<grouped_forward, grouped_backward>(module, Grouped::kName,
                                             {
                                                 .name = "paddle_kernels_grouped_matmul",
                                                 .inputs = grouped,
                                                 .attributes = {"activation"},
                                                 .outputs = {"y"},
                                                 .backward_inputs = joined(grouped, {Grad("y")}),
                                                 .constants = {"ends"},
                                                 .infer = infer_grouped,
                                             });
  const Names mlp{"x", "experts", "shares", "gate", "up", "down"};
  declare<mlp_forward, mlp_backward>(module, Mlp::kName,
                                     {
                                         .name = "paddle_kernels_moe_mlp",
                                         .inputs = mlp,
                                         .attributes = {"activation"},
                                         .outputs = {"y", "sums"},
                                         .backward_inputs = joined(mlp, {"sums", Grad("y")}),
                                         .constants = {"experts", "sums"},
                                         .infer = infer_mlp,
                                     });

  const auto add_eager = [&](const char* op, auto forward, auto backward, const Names& inputs,
                             const Names& kept) {
    module.attr(op).attr("eager_forward") =
        function(op, forward, joined(inputs, {"activation", "for_backward"}));
    module.attr(op).attr("eager_backward") =
        function(op, backward, joined(joined(inputs, kept), {"dy", "activation", "wanted"}));
  };
  add_eager(Grouped::kName, eager_grouped_forward, eager_grouped_backward, grouped, {});
  add_eager(Mlp::kName, eager_mlp_forward, eager_mlp_backward, mlp, {"sums"});
}

}  // namespace pk::binding
