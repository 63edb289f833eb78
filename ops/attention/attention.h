// Scaled dot-product attention, and its backward from the forward's output and log-sum-exp.
//
//   s   = scale q k^T, then softcap tanh(s / softcap), then + mask
//   lse = log(sum over the keys seen of exp(s)), and p = exp(s - lse), or 0 where hidden
//   out = dropout(p) v
#pragma once

#include "common/api.h"

typedef struct pk_attention_params {
  int64_t batch, heads, key_heads, queries, keys, head_size;
  int64_t causal;  // A query sees no key after the one that it is aligned with.

  pk_tensor q, out, dout, dq;  // (batch, queries, heads, head_size)
  pk_tensor k, v, dk, dv;      // (batch, keys, key_heads, head_size)
  pk_tensor lse;               // (batch, heads, queries); -inf for a query that sees no key.
  // (batch, heads, queries, keys), optional: terms, which hide from -2^24 down, or bytes, of which
  // 0 hides.
  pk_tensor mask;

  // FlashMask, optional: (batch, bound_heads, keys, bound_count) integers s0, s1, ... for each key.
  // Query i is masked where
  //   1 bound:              i >= s0
  //   2 bounds, causal:     s0 <= i < s1
  //   2 bounds, not causal: i >= s0 or i < s1
  //   4 bounds:             s0 <= i < s1 or s2 <= i < s3
  // The second and the last form exclude a window.
  pk_tensor row_bounds;
  int64_t bound_heads, bound_count;

  int64_t deterministic;  // On the GPU, adds dq in a fixed order. The CPU always does.
  int64_t as_sm;          // 80 or 86 picks that GPU's kernels on a newer one, to test or time them.

  int64_t value_size;    // That of v, out and their gradients, if it is not head_size.
  double softmax_scale;  // Positive, or 0 for 1 / sqrt(head_size).
  double softcap, dropout;
  pk_tensor seed;  // (2) int64, for dropout.

  int64_t aligns_ends;  // Aligns the last query with the last key, not the first with the first.
  int64_t window[2];    // 1 + how many keys a query sees before, and after, the aligned one.

  // Packed sequences, optional, in a batch of 1 without row_bounds: (sequences + 1) integers that
  // ascend from 0 to at most the queries, or keys. Tokens after the last see nothing and are
  // unseen.
  pk_tensor query_starts, key_starts;
  int64_t sequences;
  // (batch) or (sequences) integers, optional: how many of the keys are used. A length or a start
  // that is out of range or order gives an `out` and `lse` of NaN.
  pk_tensor key_lengths;

  pk_tensor dlse;   // Like lse, optional.
  pk_tensor dmask;  // (batch, heads, queries, keys) fp32, optional. The caller fills it with zeros.
} pk_attention_params;

PK_EXPORT int pk_attention_forward_cpu(const pk_attention_params* params, pk_launch* launch);
PK_EXPORT int pk_attention_backward_cpu(const pk_attention_params* params, pk_launch* launch);

// These need sm_80, q in fp16 or bf16, lse in fp32, sizes up to 256 and lengths up to 2^29. A
// tensor with features is copied to the workspace unless it has q's dtype, a multiple of 8 dense
// features, rows that are aligned to 16 bytes, and no negative stride.
PK_EXPORT int pk_attention_forward_cuda(const pk_attention_params* params, pk_launch* launch);
PK_EXPORT int pk_attention_backward_cuda(const pk_attention_params* params, pk_launch* launch);
