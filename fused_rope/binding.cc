// The rotary embedding: registered for graphs, and as a function that sees views.
#include "common/python.h"
#include "fused_rope/rope.h"
#include "paddle/phi/api/ext/op_meta_info.h"

namespace pk::binding {
namespace {

using In = const Tensor&;
using Optional = const paddle::optional<Tensor>&;

struct Options {
  bool batch_first, interleaved, transpose_output, backward;
};

// The kernels' tensors have steps before batch rows.
pk_tensor with_steps_first(pk_tensor tensor, bool batch_first) {
  if (batch_first) std::swap(tensor.stride[0], tensor.stride[1]);
  return tensor;
}

// As (positions, rotary).
pk_tensor table_of(const Call& call, const char* name, In table, pk_rope_params& p) {
  const Shape shape = call.shape(name, table);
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
Tensors rotate(In t, In other, In table, In sin, In position_ids, Options options) {
  const char* name = other.defined() ? "q" : "t";
  const Call call(sin.defined() ? "rotary_embedding_cached" : "rotary_embedding", name, t);
  Shape shape = call.shape(name, t, 4);
  pk_rope_params p{shape[options.batch_first], shape[!options.batch_first], shape[2], shape[3]};
  p.interleaved = options.interleaved;
  p.transposed = options.backward;
  p.t = with_steps_first(call.floats(name, t, shape), options.batch_first);
  if (other.defined()) {
    shape[2] = p.other_heads = call.shape("k", other, 4)[2];
    p.other_t = with_steps_first(call.typed("k", other, shape, t.dtype()), options.batch_first);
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

  Tensors results{empty_result(call, t, options.transpose_output)};
  p.y = with_steps_first(view(results[0]), options.batch_first);
  if (other.defined()) {
    results.push_back(empty_result(call, other, options.transpose_output));
    p.other_y = with_steps_first(view(results[1]), options.batch_first);
  }
  call.run(PK_KERNEL(pk_rope), p);
  return results;
}

template <bool kBackward>
Tensors rotate_two(In q, In k, In table, Optional sin, Optional ids, bool batch_first,
                   bool interleaved) {
  return rotate(q, k, table, or_absent(sin), or_absent(ids),
                {batch_first, interleaved, false, kBackward});
}

template <bool kBackward>
Tensors rotate_one(In t, In table, Optional sin, Optional ids, bool batch_first, bool interleaved) {
  return rotate_two<kBackward>(t, {}, table, sin, ids, batch_first, interleaved);
}

// Shape and dtype inference: each result is like its input.
template <typename T>
std::vector<T> like_one(const T& t, const T&, const paddle::optional<T>&,
                        const paddle::optional<T>&) {
  return {t};
}

template <typename T>
std::vector<T> like_two(const T& q, const T& k, const T&, const paddle::optional<T>&,
                        const paddle::optional<T>&) {
  return {q, k};
}

}  // namespace
}  // namespace pk::binding

using namespace pk::binding;
using paddle::Grad;

#define PK_TABLES "table", paddle::Optional("sin"), paddle::Optional("position_ids")
#define PK_KERNEL_AND_INFERENCE(kernel, like)       \
  Attrs({"batch_first: bool", "interleaved: bool"}) \
      .SetKernelFn(PD_KERNEL(kernel))               \
      .SetInferShapeFn(PD_INFER_SHAPE(like<Shape>)) \
      .SetInferDtypeFn(PD_INFER_DTYPE(like<DataType>))

// Saved models refer to these operator, input and output names: they must not change.
PD_BUILD_OP(paddle_kernels_rope)
    .Inputs({"t", PK_TABLES})
    .Outputs({"y"})
    .PK_KERNEL_AND_INFERENCE(rotate_one<false>, like_one);

PD_BUILD_GRAD_OP(paddle_kernels_rope)
    .Inputs({Grad("y"), PK_TABLES})
    .Outputs({Grad("t")})
    .PK_KERNEL_AND_INFERENCE(rotate_one<true>, like_one);

PD_BUILD_OP(paddle_kernels_rope_qk)
    .Inputs({"q", "k", PK_TABLES})
    .Outputs({"q_out", "k_out"})
    .PK_KERNEL_AND_INFERENCE(rotate_two<false>, like_two);

PD_BUILD_GRAD_OP(paddle_kernels_rope_qk)
    .Inputs({Grad("q_out"), Grad("k_out"), PK_TABLES})
    .Outputs({Grad("q"), Grad("k")})
    .PK_KERNEL_AND_INFERENCE(rotate_two<true>, like_two);

PYBIND11_MODULE(_native, module) {
  translate_errors();
  module.def("rotate", [](In t, In other, In table, In sin, In position_ids, bool batch_first,
                          bool interleaved, bool transpose_output, bool backward) {
    return rotate(t, other, table, sin, position_ids,
                  {batch_first, interleaved, transpose_output, backward});
  });
}
