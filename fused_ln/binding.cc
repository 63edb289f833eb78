#include "fused_ln/plain_binding.h"

namespace pk::binding {
namespace {

constexpr char kLayerNorm[] = "fused_ln", kRmsNorm[] = "fused_rms_norm";
constexpr char kRmsGradient[] = "fused_rms_norm_grad_func";

// invvar already holds epsilon.
Tensors rms_norm_gradient(In x, In scale, In invvar, In dy, float /*epsilon*/) {
  return PlainNorm<kRmsGradient, Statistics::kNone>::rms_norm_backward(x, scale, invvar, dy);
}

NormNames names_of(bool centered) { return {centered ? "layer_norm" : "rms_norm", "weight"}; }

Tensors forward(In x, Optional weight, Optional bias, Optional residual, Optional gate,
                bool centered, double epsilon, double weight_offset,
                std::optional<int64_t> group_size, bool norm_before_gate, bool residual_in_fp32,
                bool has_statistics) {
  return norm_forward(names_of(centered),
                      {centered, epsilon, weight_offset, group_size, norm_before_gate}, x, weight,
                      bias, residual, gate, residual_in_fp32,
                      has_statistics ? Statistics::kFlat : Statistics::kNone);
}

Tensors backward(In x, Optional weight, Optional bias, Optional gate, Optional mean, In invvar,
                 In dy, Optional dsum, bool centered, double epsilon, double weight_offset,
                 std::optional<int64_t> group_size, bool norm_before_gate, int dx_dtype,
                 int dresidual_dtype) {
  return norm_backward(names_of(centered),
                       {centered, epsilon, weight_offset, group_size, norm_before_gate}, x, weight,
                       bias, gate, mean, invvar, dy, dsum, paddle_dtype(dx_dtype),
                       paddle_dtype(dresidual_dtype));
}

int dtype_of(Optional tensor) { return tensor.defined() ? dtype_code(tensor->dtype()) : -1; }

}  // namespace

PK_EXTENSION(module) {
  PlainNorm<kLayerNorm, Statistics::kFlat>::declare_layer_norm(module);
  PlainNorm<kRmsNorm, Statistics::kLikeRows>::declare_rms_norm(module);
  declare<rms_norm_gradient>(module, kRmsGradient,
                             {
                                 .name = kRmsGradient,
                                 .inputs = {"x", "scale", "invvar", "dy"},
                                 .attributes = {"epsilon"},
                                 .outputs = {"dx", "d_scale"},
                                 .infer = like<0, 1>,
                                 .takes_distributed = true,
                             });
  const Names options{"centered", "epsilon", "weight_offset", "group_size", "norm_before_gate"};
  define(module, "norm_forward", forward,
         joined(joined({"x", "weight", "bias", "residual", "gate"}, options),
                {"residual_in_fp32", "has_statistics"}));
  define(module, "norm_backward", backward,
         joined(joined({"x", "weight", "bias", "gate", "mean", "invvar", "dy", "dsum"}, options),
                {"dx_dtype", "dresidual_dtype"}));
  define(module, "dtype_of", dtype_of, {"tensor"});
}

}  // namespace pk::binding
