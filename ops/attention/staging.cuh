// Copies the tensors that the kernels cannot use in place to and from the workspace, where their
// features are padded with zeros to a multiple of 8.
#pragma once

#include <vector>

#include "common/cuda/launch.cuh"
#include "ops/attention/attention.h"
#include "ops/attention/layout.h"

namespace pk::attention {

// A tensor of (batch, tokens, heads, size).
struct Features {
  pk_tensor pk_attention_params::* tensor;
  int64_t tokens, heads, size;
  bool is_result;
};

// Writes `to_size` features of each head, which are zeros after `from_size`.
inline int copy_features(pk_tensor from, int64_t from_size, pk_tensor to, int64_t to_size,
                         int64_t batch, int64_t tokens, int64_t heads, const pk_launch* context) {
  return cuda::for_each(batch * tokens * heads * to_size, context, [=] __device__(int64_t i) {
    const int64_t feature = i % to_size, head = i / to_size % heads, token = i / to_size / heads;
    const float value =
        feature < from_size ? read(from, token / tokens, token % tokens, head, feature) : 0;
    write(value, to, token / tokens, token % tokens, head, feature);
  });
}

class Staging {
 public:
  Staging(const pk_attention_params& given, std::initializer_list<Features> all,
          Workspace& workspace)
      : params(given), given_(given) {
    params.head_size = padded(given.head_size), params.value_size = padded(given.value_size);
    for (const Features& f : all) {
      pk_tensor& tensor = params.*f.tensor;
      if (tensor.dtype == given.q.dtype && f.size % 8 == 0 && has_gpu_layout(tensor)) continue;
      const int64_t row = f.heads * padded(f.size);
      tensor = {workspace.take<uint16_t>(given.batch * f.tokens * row),
                given.q.dtype,
                {f.tokens * row, row, padded(f.size), 1}};
      staged_.push_back(f);
    }
  }

  int copy_in(const pk_launch* context) const {
    for (const Features& f : staged_) {
      if (f.is_result) continue;
      PK_RETURN_IF_FAILED(copy_features(given_.*f.tensor, f.size, params.*f.tensor, padded(f.size),
                                        params.batch, f.tokens, f.heads, context));
    }
    return PK_OK;
  }

  int copy_out(const pk_launch* context) const {
    for (const Features& f : staged_) {
      if (!f.is_result) continue;
      PK_RETURN_IF_FAILED(copy_features(params.*f.tensor, f.size, given_.*f.tensor, f.size,
                                        params.batch, f.tokens, f.heads, context));
    }
    return PK_OK;
  }

  pk_attention_params params;  // For the kernels.

 private:
  static int64_t padded(int64_t size) { return ceil_div(size, 8) * 8; }

  const pk_attention_params& given_;
  std::vector<Features> staged_;
};

}  // namespace pk::attention
