// moe_route.
#pragma once

#include "common/binding/operator.h"
#include "common/binding/rows.h"
#include "ops/moe/moe.h"

namespace pk::binding::route {

struct Options {
  int k;
  bool is_sigmoid, normalizes;
  int groups, top_groups;
};

inline void check(const Call& call, int64_t count, const Options& o) {
  call.require(o.k >= 0 && o.k <= count, "k must be from 0 to the ", count, " experts, got ", o.k);
  if (o.groups == 0) return;
  call.require(o.groups > 0 && count % o.groups == 0, "groups must divide the ", count,
               " experts, got ", o.groups);
  call.require(o.top_groups > 0 && o.top_groups <= o.groups, "top_groups must be from 1 to ",
               o.groups, ", got ", o.top_groups);
  const int64_t eligible = count / o.groups * o.top_groups;
  call.require(o.k <= eligible, "k must be at most the ", eligible,
               " experts of the top groups, got ", o.k);
}

// The backward if `dshares` is present.
inline Tensors run(In logits, In bias, In experts, In dshares, const Options& o) {
  const Call call("moe_route", "logits", logits);
  Shape shape = logits.shape();
  call.require(!shape.empty(), "logits must have at least 1 axis, got shape ", shape);
  call.require_floats("logits", logits, shape);
  call.require_sm80("logits", "for experts on tensor cores");
  const int64_t count = std::exchange(shape.back(), o.k);
  check(call, count, o);
  call.require_floats("dshares", dshares, shape);
  const bool is_backward = dshares.defined();
  const Tensor chosen = is_backward ? experts : call.empty(shape, DataType::INT32);
  const Tensor result =
      is_backward ? call.empty_like(logits) : call.empty(shape, DataType::FLOAT32);
  const Rows<1> rows({shape.begin(), shape.end() - 1}, {logits, chosen, dshares, result});
  pk_moe_route_params p{rows.size(0), count,    o.k,         o.is_sigmoid,
                        o.normalizes, o.groups, o.top_groups};
  p.logits = rows[0], p.experts = rows[1], p.dshares = rows[2];
  p.bias = call.floats("bias", bias, {count});
  (is_backward ? p.dlogits : p.shares) = rows[3];
  if (!is_backward) {
    call.run(PK_KERNEL(pk_moe_route_forward), p);
    return {result, chosen};
  }
  call.run(PK_KERNEL(pk_moe_route_backward), p);
  if (!bias.defined()) return {result, Tensor()};
  return {result, paddle::experimental::full({count}, 0, bias.dtype(), bias.place())};
}

inline Tensors forward(In logits, Optional bias, int k, bool is_sigmoid, bool normalizes,
                       int groups, int top_groups) {
  return run(logits, bias, Tensor(), Tensor(), {k, is_sigmoid, normalizes, groups, top_groups});
}

inline Tensors backward(In logits, Optional bias, In experts, In dshares, int k, bool is_sigmoid,
                        bool normalizes) {
  return run(logits, bias, experts, dshares, {k, is_sigmoid, normalizes});
}

inline Specs infer(const Specs& inputs, const AttributeOf& attribute_of) {
  Shape shape = inputs[0].shape;
  if (!shape.empty()) shape.back() = attribute_of("k");
  return {{shape, DataType::FLOAT32}, {shape, DataType::INT32}};
}

inline void declare_in(pybind11::module_& module) {
  declare<forward, backward>(
      module, "moe_route",
      {
          .name = "paddle_kernels_moe_route",
          .inputs = {"logits", "bias"},
          .attributes = {"k", "is_sigmoid", "normalizes", "groups", "top_groups"},
          .outputs = {"shares", "experts"},
          .backward_inputs = {"logits", "bias", "experts", Grad("shares")},
          .constants = {"experts"},
          .infer = infer,
      });
}

}  // namespace pk::binding::route
