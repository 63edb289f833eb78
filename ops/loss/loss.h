// Cross-entropy of each token, with x = softcap tanh((logits + bias) / softcap):
//
//   loss = lse(x) - (1 - label_smoothing) x[label] - label_smoothing mean(x) + z_loss lse(x)^2
//
// An ignored token is not read, and gives zeros. A label out of range gives NaN.
#pragma once

#include "common/api.h"

typedef struct pk_cross_entropy_params {
  int64_t batch, tokens, width;
  pk_tensor logits, dlogits;       // (batch, tokens, width), of one dtype. They may be the same.
  pk_tensor bias;                  // (width), optional.
  pk_tensor labels;                // (batch, tokens) integers
  pk_tensor lse, losses, dlosses;  // (batch, tokens)
  int64_t ignore_index;
  double label_smoothing, softcap, z_loss;

  // Optional scalars: the sum of the losses over `divisor`, which with `averages` is the count of
  // tokens that are not ignored, and at least 1. The backward divides dlosses by it.
  pk_tensor loss, divisor;
  int64_t averages;

  // If `vocabulary` is not 0, the logits are its part from `first_label` on. The forward then gives
  // this part's lse, and its share of the two terms without lse. The backward takes the whole lse.
  int64_t first_label, vocabulary;
} pk_cross_entropy_params;

PK_EXPORT int pk_cross_entropy_forward_cpu(const pk_cross_entropy_params* params,
                                           pk_launch* launch);
PK_EXPORT int pk_cross_entropy_forward_cuda(const pk_cross_entropy_params* params,
                                            pk_launch* launch);
PK_EXPORT int pk_cross_entropy_backward_cpu(const pk_cross_entropy_params* params,
                                            pk_launch* launch);
PK_EXPORT int pk_cross_entropy_backward_cuda(const pk_cross_entropy_params* params,
                                             pk_launch* launch);

// Both passes, for which the GPU reads the logits once. It takes no `loss`, `divisor` or
// `vocabulary`.
PK_EXPORT int pk_cross_entropy_forward_backward_cpu(const pk_cross_entropy_params* params,
                                                    pk_launch* launch);
PK_EXPORT int pk_cross_entropy_forward_backward_cuda(const pk_cross_entropy_params* params,
                                                     pk_launch* launch);

// sums += terms, which gathers a weight's gradient from its chunks of tokens.
typedef struct pk_accumulate_params {
  int64_t rows, columns;
  pk_tensor sums, terms;  // (rows, columns)
} pk_accumulate_params;

PK_EXPORT int pk_accumulate_cpu(const pk_accumulate_params* params, pk_launch* launch);
PK_EXPORT int pk_accumulate_cuda(const pk_accumulate_params* params, pk_launch* launch);
