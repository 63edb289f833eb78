// y = activation(x w + bias) for a quantised w, whose row r is that of x's column order[r]:
//
//   w[r, n] = (code[r, n] - zeros[r / group_size, n]) scales[r / group_size, n]
//
// Hopper's product rounds the groups' scales to x's dtype, and for more than 32 tokens then w too.
//
// The codes lie in tiles of 128 words, each for 16 columns and 256 / bits rows. Word 16 g + 4 t + i
// has F = 32 / bits fields, low bits first. Field f, with j = i F / 2 + f % (F / 2), is the tile's
// column g + 8 (j % 2) and row 8 (j / 2) + 2 t + f / (F / 2). Codes beyond the matrix do not count.
#pragma once

#include "common/api.h"

enum pk_epilogue { PK_EPILOGUE_NONE, PK_EPILOGUE_RELU, PK_EPILOGUE_GELU, PK_EPILOGUE_SILU };

typedef struct pk_weight_only_params {
  int64_t tokens, inputs, outputs;
  int64_t bits;        // 4 or 8
  int64_t group_size;  // 32, 64, 128, or 0 for a whole column.
  pk_tensor codes;     // (tiles across, tiles down, 128) int32, dense and aligned to 16 bytes.
  pk_tensor scales;    // (groups, outputs)
  pk_tensor zeros;     // (groups, outputs) uint8. If absent, each is 2^(bits - 1).
  pk_tensor order;     // (inputs) integers, a permutation. If absent, the identity.
  pk_tensor weight;    // (inputs, outputs), in x's order.
  pk_tensor x;         // (tokens, inputs). The GPU takes fp16 and bf16.
  pk_tensor bias;      // (outputs), optional.
  pk_tensor y, dy;     // (tokens, outputs)
  pk_tensor dsums;     // (tokens, outputs): the gradient of x w + bias.
  pk_tensor dbias;     // (outputs), optional.
  int64_t activation;
  int64_t as_sm;  // 80 picks that GPU's kernels on a newer one, to test or time them.
} pk_weight_only_params;

// Writes y.
PK_EXPORT int pk_weight_only_forward_cpu(const pk_weight_only_params* params, pk_launch* launch);
PK_EXPORT int pk_weight_only_forward_cuda(const pk_weight_only_params* params, pk_launch* launch);

// Writes dsums and dbias from dy. With an activation, y must hold the forward's result without it.
// The gradient of x is dsums times the transposed weight.
PK_EXPORT int pk_weight_only_backward_cpu(const pk_weight_only_params* params, pk_launch* launch);
PK_EXPORT int pk_weight_only_backward_cuda(const pk_weight_only_params* params, pk_launch* launch);

// Writes codes, scales and, if present, zeros, from weight. It takes no order.
PK_EXPORT int pk_quantize_weight_cpu(const pk_weight_only_params* params, pk_launch* launch);
PK_EXPORT int pk_quantize_weight_cuda(const pk_weight_only_params* params, pk_launch* launch);

// Writes weight.
PK_EXPORT int pk_dequantize_weight_cpu(const pk_weight_only_params* params, pk_launch* launch);
PK_EXPORT int pk_dequantize_weight_cuda(const pk_weight_only_params* params, pk_launch* launch);
