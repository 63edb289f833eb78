// The norms' SPMD rules: rows stay sharded as x's are, and the last axis and the weights are
// gathered. Paddle 2.6 takes no rules, and gathers everything.
#pragma once

#include "fused_ln/lines_binding.h"
#include "paddle/phi/api/ext/op_meta_info.h"

#if __has_include("paddle/phi/api/ext/spmd_infer.h")
// As in errors.h.
#pragma push_macro("PADDLE_WITH_CUDA")
#undef PADDLE_WITH_CUDA
#include "paddle/phi/core/distributed/auto_parallel/dist_meta_tensor.h"
#pragma pop_macro("PADDLE_WITH_CUDA")

namespace pk::binding {

template <bool kCentered, Statistics kStatistics, bool kIsBackward>
phi::distributed::SpmdInfo shard_norm(const std::vector<paddle::CustomSpmdInferTensorArg>& inputs,
                                      const std::vector<paddle::any>&) {
  using phi::distributed::TensorDistAttr;
  const TensorDistAttr& given = paddle::get<0>(inputs[0]).dist_attr();
  const auto sharded = [&](const Shape& mesh_axes) {
    TensorDistAttr result(Shape(mesh_axes.size(), 1));
    result.set_process_mesh(given.process_mesh());
    result.set_dims_mapping(mesh_axes);
    return result;
  };
  // The mesh axis of each of x's, or -1. Flat statistics can follow only the first.
  Shape axes = given.dims_mapping();
  if (axes.empty()) fail(kValueError, "norm", "x must have at least 1 axis, got a scalar");
  const bool is_flat = kStatistics == Statistics::kFlat;
  std::fill(is_flat && axes.size() > 1 ? axes.begin() + 1 : axes.end() - 1, axes.end(), -1);
  const TensorDistAttr x = sharded(axes), weight = sharded({-1});
  const TensorDistAttr statistic =
      sharded({axes.begin(), is_flat ? axes.begin() + 1 : axes.end() - 1});

  phi::distributed::SpmdInfo info{{x, weight}, {x}};
  auto& [operands, results] = info;
  if (!kIsBackward) {
    if (kCentered) operands.push_back(weight);
    results.insert(results.end(), 1 + kCentered, statistic);
    return info;
  }
  operands.insert(operands.end(), 1 + kCentered, statistic);
  operands.push_back(x);
  // Each rank has the sum over its own rows.
  axes.erase(std::remove(axes.begin(), axes.end(), -1), axes.end());
  TensorDistAttr partial_sum = weight;
  partial_sum.set_partial_status(axes);
  results.insert(results.end(), 1 + kCentered, partial_sum);
  return info;
}

template <bool kCentered, Statistics kStatistics>
void add_norm_sharding(paddle::OpMetaInfoBuilder& builder, bool is_backward) {
  builder.SetInferSpmdFn(is_backward ? shard_norm<kCentered, kStatistics, true>
                                     : shard_norm<kCentered, kStatistics, false>);
}

}  // namespace pk::binding
#else
namespace pk::binding {

template <bool, Statistics>
constexpr auto add_norm_sharding = nullptr;

}  // namespace pk::binding
#endif
