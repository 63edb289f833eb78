#include "fused_ln/plain_binding.h"

namespace pk::binding {

constexpr char kLayerNorm[] = "fast_ln", kRmsNorm[] = "fast_rms_norm";

PK_EXTENSION(module) {
  PlainNorm<kLayerNorm, Statistics::kLikeRows>::declare_layer_norm(module);
  PlainNorm<kRmsNorm, Statistics::kFlat>::declare_rms_norm(module);
}

}  // namespace pk::binding
