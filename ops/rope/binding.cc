#include "common/binding/operator.h"
#include "ops/rope/rope.h"

namespace pk::binding {
namespace {

// The kernels' tensors have steps before batch rows.
pk_tensor with_steps_first(pk_tensor tensor, bool batch_first) {
  if (batch_first) std::swap(tensor.stride[0], tensor.stride[1]);
  return tensor;
}

// As (positions, rotary).
pk_tensor table_of(const Call& call, const char* name, In table, pk_rope_params& p) {
  const Shape shape = table.shape();
  const auto is_long = [](int64_t size) { return size != 1; };
  call.require(shape.size() >= 2 && shape.size() <= 4 &&
                   std::count_if(shape.begin(), shape.end() - 1, is_long) <= 1,
               name, " must be (positions, rotary), with up to 2 more axes of size 1, got ", shape);
  const size_t last = shape.size() - 1;
  size_t axis = 0;
  while (axis + 1 < last && shape[axis] == 1) ++axis;
  p.positions = shape[axis];
  p.rotary = shape[last];
  call.require(p.rotary % 2 == 0 && p.rotary <= p.features, "the last axis of ", name,
               " must be even and at most the head size, ", p.features, ", got ", p.rotary);
  const pk_tensor whole = call.floats(name, table, shape);
  return {whole.data, whole.dtype, {whole.stride[axis], whole.stride[last]}};
}

pk_tensor positions_of(const Call& call, In ids, const pk_rope_params& p) {
  const Shape shape = ids.shape();
  call.require(
      shape == Shape{p.batch, p.length} || shape == Shape{1, p.length} || shape == Shape{p.length},
      "position_ids must have shape ", Shape{p.batch, p.length}, " or ", Shape{p.length}, ", got ",
      shape);
  return with_steps_first(call.integers("position_ids", ids, shape), shape.size() == 2);
}

Tensor empty_result(const Call& call, In t, bool transposed) {
  if (!transposed || t.numel() == 0) return call.empty_like(t);
  Shape shape = t.shape();
  std::swap(shape[0], shape[1]);
  return paddle::experimental::transpose(call.empty(shape, t.dtype()), {1, 0, 2, 3});
}

// `table` holds angles, or cosines if `sin` is given. `other` may be absent.
Tensors rotate(In t, Optional other, In table, Optional sin, Optional position_ids,
               bool batch_first, bool interleaved, bool transpose_output, bool backward) {
  const char* name = other.defined() ? "q" : "t";
  const Call call(sin.defined() ? "rotary_embedding_cached" : "rotary_embedding", name, t);
  Shape shape = call.shape(name, t, 4);
  pk_rope_params p{shape[batch_first], shape[!batch_first], shape[2], shape[3]};
  p.interleaved = interleaved;
  p.transposed = backward;
  p.t = with_steps_first(call.floats(name, t, shape), batch_first);
  if (other.defined()) {
    shape[2] = p.other_heads = call.shape("k", other, 4)[2];
    p.other_t = with_steps_first(call.typed("k", other, shape, t.dtype()), batch_first);
  }
  if (sin.defined()) {
    p.cos = table_of(call, "cos", table, p);
    call.typed("sin", sin, table.shape(), table.dtype());
    p.sin = table_of(call, "sin", sin, p);
  } else {
    p.angles = table_of(call, "freqs", table, p);
  }
  if (position_ids.defined()) {
    p.position_ids = positions_of(call, position_ids, p);
  } else {
    call.require(p.positions >= p.length, sin.defined() ? "cos" : "freqs", " must have at least ",
                 p.length, " positions, got ", p.positions);
  }

  Tensors results{empty_result(call, t, transpose_output)};
  p.y = with_steps_first(view(results[0]), batch_first);
  if (other.defined()) {
    results.push_back(empty_result(call, other, transpose_output));
    p.other_y = with_steps_first(view(results[1]), batch_first);
  }
  call.run(PK_KERNEL(pk_rope), p);
  return results;
}

template <bool kBackward>
Tensors rotate_two(In q, In k, In table, Optional sin, Optional ids, bool batch_first,
                   bool interleaved, bool transpose_output) {
  return rotate(q, k, table, sin, ids, batch_first, interleaved, transpose_output, kBackward);
}

template <bool kBackward>
Tensors rotate_one(In t, In table, Optional sin, Optional ids, bool batch_first, bool interleaved,
                   bool transpose_output) {
  return rotate(t, {}, table, sin, ids, batch_first, interleaved, transpose_output, kBackward);
}

Schema schema(const char* name, const Names& inputs, const Names& outputs, Inference infer) {
  const Names tables{"table", "sin", "position_ids"};
  Names gradients;
  for (const std::string& output : outputs) gradients.push_back(Grad(output));
  return {
      .name = name,
      .inputs = joined(inputs, tables),
      .attributes = {"batch_first", "interleaved"},
      .outputs = outputs,
      .backward_inputs = joined(gradients, tables),
      .constants = tables,
      .infer = infer,
      .gradients_like = gradients,
      .eager_arguments = {"transpose_output"},
  };
}

}  // namespace

PK_EXTENSION(module) {
  declare<rotate_one<false>, rotate_one<true>>(
      module, "rope", schema("paddle_kernels_rope", {"t"}, {"y"}, like<0>));
  declare<rotate_two<false>, rotate_two<true>>(
      module, "rope_qk",
      schema("paddle_kernels_rope_qk", {"q", "k"}, {"q_out", "k_out"}, like<0, 1>));
  define(module, "rotate", rotate,
         {"t", "other", "table", "sin", "position_ids", "batch_first", "interleaved",
          "transpose_output", "backward"});
}

}  // namespace pk::binding
