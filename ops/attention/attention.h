// The backward of scaled dot-product attention, from the forward's output and log-sum-exp.
//
//   p  = exp(q k^T / sqrt(head_size) + mask - lse), and 0 where masked
//   ds = p * (dout v^T - sum over features of dout * out) / sqrt(head_size)
//   dq = ds k    dk = ds^T q    dv = p^T dout
#pragma once

#include "common/api.h"

typedef struct pk_attention_params {
  int64_t batch, heads, key_heads, queries, keys, head_size;
  int64_t causal;  // Query i does not see key j if i < j.

  pk_tensor q, out, dout, dq;  // (batch, queries, heads, head_size)
  pk_tensor k, v, dk, dv;      // (batch, keys, key_heads, head_size)
  pk_tensor lse;               // (batch, heads, queries)
  pk_tensor mask;              // (batch, heads, queries, keys), additive, optional.

  // FlashMask, optional: (batch, bound_heads, keys, bound_count) integers s0, s1, ... for each key.
  // Query i is masked where
  //   1 bound:              i >= s0
  //   2 bounds, causal:     s0 <= i < s1
  //   2 bounds, not causal: i >= s0 or i < s1
  //   4 bounds:             s0 <= i < s1 or s2 <= i < s3
  pk_tensor row_bounds;
  int64_t bound_heads, bound_count;

  int64_t deterministic;  // On the GPU, adds dq in a fixed order. The CPU always does.
  int64_t as_sm;          // 80 or 86 picks that GPU's kernel on a newer one, to test or time it.
} pk_attention_params;

PK_EXPORT int pk_attention_backward_cpu(const pk_attention_params* params, pk_launch* launch);

// Needs sm_80, fp16 or bf16, and a head size that is a multiple of 8 up to 256. The eight tensors
// with features share one dtype, and have dense features in rows that are aligned to 16 bytes.
PK_EXPORT int pk_attention_backward_cuda(const pk_attention_params* params, pk_launch* launch);
