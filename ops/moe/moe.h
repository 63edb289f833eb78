// Mixtures of experts: routing, products with each row's own expert, and the whole gated MLP.
#pragma once

#include "common/api.h"
#include "ops/gemm/weight_only.h"

// One expert's (inputs, outputs) matrix, or the dense fields of a quantised one (weight_only.h).
typedef struct pk_expert {
  void* values;  // Or the codes.
  void* scales;
  void* zeros;  // Optional.
  void* order;  // int32, optional.
} pk_expert;

// A matrix for each expert. Absent if it has neither `stacked.data` nor `each`.
typedef struct pk_experts {
  // (experts, inputs, outputs). With `each`, it gives only the last two strides and the dtype,
  // which with `bits` is that of the scales.
  pk_tensor stacked;
  pk_expert* each;           // On the host. Nothing reads it once the entry point has returned.
  int64_t bits, group_size;  // 0 unless quantised, which needs `each`.
} pk_experts;

// scores = softmax or sigmoid of the logits. A token's experts are those with the greatest
// score + bias, best first. NaN comes before all numbers, and of equals the lower index.
//
// With groups, only the `top_groups` best runs of experts count. Without a bias, a group is as good
// as its best expert. With one, it is as good as its two best together, and the experts of the
// other groups take part with a score + bias of 0.
typedef struct pk_moe_route_params {
  int64_t tokens, expert_count, k;
  int64_t is_sigmoid;
  int64_t normalizes;          // Divides the shares by their sum + 1e-20.
  int64_t groups, top_groups;  // 0 for none.
  pk_tensor logits, dlogits;   // (tokens, expert_count)
  pk_tensor bias;              // (expert_count), optional.
  pk_tensor experts;           // (tokens, k) int32
  pk_tensor shares, dshares;   // (tokens, k): the chosen experts' scores.
} pk_moe_route_params;

// y[r] = activation(x[r] weights[e] + bias[e]) for ends[e - 1] <= r < ends[e]. Later rows are zero.
// If the ends decrease or leave the rows, y and dx are NaN.
typedef struct pk_grouped_matmul_params {
  int64_t rows, expert_count, inputs, outputs;
  int64_t activation;            // A pk_epilogue.
  pk_tensor x, dx;               // (rows, inputs). The GPU takes fp16 and bf16.
  pk_tensor ends;                // (expert_count) integers.
  pk_experts weights, dweights;  // (inputs, outputs)
  pk_tensor bias, dbias;         // (expert_count, outputs), optional.
  pk_tensor y, dy;               // (rows, outputs)
  int64_t as_sm;                 // As in weight_only.h.
} pk_grouped_matmul_params;

// y[t] = sum over j of shares[t, j] (activation(x[t] gate[e]) * (x[t] up[e])) down[e], where
// e = experts[t, j]. An expert of -1 adds nothing, and any other that does not exist gives NaN.
typedef struct pk_moe_mlp_params {
  int64_t tokens, expert_count, k, hidden, intermediate;
  int64_t activation;         // A pk_epilogue.
  pk_tensor x, dx, y, dy;     // (tokens, hidden). The GPU takes fp16 and bf16.
  pk_tensor experts;          // (tokens, k) integers.
  pk_tensor shares, dshares;  // (tokens, k)
  pk_experts gate, dgate;     // (hidden, intermediate), or without `up` both side by side.
  pk_experts up, dup;         // Quantised if `gate` is.
  pk_experts down, ddown;     // (intermediate, hidden)
  // (tokens k, 2 intermediate): x gate and x up, sorted by expert. The backward reads them, and the
  // forward writes them if they are present.
  pk_tensor sums;
  int64_t as_sm;  // As in weight_only.h.
} pk_moe_mlp_params;

// A backward writes those gradients that are present. An idle expert's are zeros.
PK_EXPORT int pk_moe_route_forward_cpu(const pk_moe_route_params* params, pk_launch* launch);
PK_EXPORT int pk_moe_route_forward_cuda(const pk_moe_route_params* params, pk_launch* launch);
PK_EXPORT int pk_moe_route_backward_cpu(const pk_moe_route_params* params, pk_launch* launch);
PK_EXPORT int pk_moe_route_backward_cuda(const pk_moe_route_params* params, pk_launch* launch);

PK_EXPORT int pk_grouped_forward_cpu(const pk_grouped_matmul_params* params, pk_launch* launch);
PK_EXPORT int pk_grouped_forward_cuda(const pk_grouped_matmul_params* params, pk_launch* launch);
PK_EXPORT int pk_grouped_backward_cpu(const pk_grouped_matmul_params* params, pk_launch* launch);
PK_EXPORT int pk_grouped_backward_cuda(const pk_grouped_matmul_params* params, pk_launch* launch);

PK_EXPORT int pk_moe_mlp_forward_cpu(const pk_moe_mlp_params* params, pk_launch* launch);
PK_EXPORT int pk_moe_mlp_forward_cuda(const pk_moe_mlp_params* params, pk_launch* launch);
PK_EXPORT int pk_moe_mlp_backward_cpu(const pk_moe_mlp_params* params, pk_launch* launch);
PK_EXPORT int pk_moe_mlp_backward_cuda(const pk_moe_mlp_params* params, pk_launch* launch);
