// y = activation(gate) * up, and its gradients.
#pragma once

#include "common/api.h"

enum pk_activation { PK_SILU, PK_GELU, PK_GELU_TANH };

typedef struct pk_gated_params {
  int64_t shape[4];  // Of every tensor. They share one dtype.
  int64_t activation;
  pk_tensor gate, up, y;
  pk_tensor dy, dgate, dup;
  pk_tensor recomputed_y;  // Optional: the backward also writes y here. It may be `dy`.
} pk_gated_params;

PK_EXPORT int pk_gated_forward_cpu(const pk_gated_params* params, pk_launch* launch);
PK_EXPORT int pk_gated_forward_cuda(const pk_gated_params* params, pk_launch* launch);
PK_EXPORT int pk_gated_backward_cpu(const pk_gated_params* params, pk_launch* launch);
PK_EXPORT int pk_gated_backward_cuda(const pk_gated_params* params, pk_launch* launch);
