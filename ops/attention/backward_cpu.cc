// The attention backward on the CPU. A task is one key head of one batch row, so it alone writes
// its gradients. It keeps one query head in fp32 and visits every pair of a key and a query that
// is not masked; vectors run across the features.
#include <algorithm>
#include <cmath>

#include "common/cpu/cpu.h"
#include "common/functions.h"
#include "ops/attention/mask.h"
#include "ops/attention/valid_dtypes.h"

namespace pk::cpu {
namespace {

template <typename Term>
float sum_over(int64_t count, const Term& term) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; ++i) sum += term(i);
  return sum;
}

void add_scaled(float* to, float factor, const float* from, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) to[i] += factor * from[i];
}

int64_t scratch_floats(const pk_attention_params& p) {
  return 4 * (p.keys + p.queries) * p.head_size + p.queries;
}

void key_head_backward(const pk_attention_params& p, int64_t b, int64_t key_head, float* scratch) {
  const int64_t size = p.head_size, per_keys = p.keys * size, per_queries = p.queries * size;
  float *k = scratch, *v = k + per_keys, *dk = v + per_keys, *dv = dk + per_keys;
  float *q = dv + per_keys, *dout = q + per_queries, *dq = dout + per_queries;
  float *out = dq + per_queries, *lse = out + per_queries;
  const auto matrix = [&](const pk_tensor& tensor, int64_t head, int64_t rows) {
    return Window{tensor,          offset(tensor, b, 0, head), rows, tensor.stride[1], size,
                  tensor.stride[3]};
  };
  const float scale = 1 / std::sqrt(static_cast<float>(size));
  load(matrix(p.k, key_head, p.keys), k, size);
  load(matrix(p.v, key_head, p.keys), v, size);
  std::fill_n(dk, 2 * per_keys, 0.f);

  const int64_t sharing = p.heads / p.key_heads;
  for (int64_t head = key_head * sharing; head < (key_head + 1) * sharing; ++head) {
    load(matrix(p.q, head, p.queries), q, size);
    load(matrix(p.dout, head, p.queries), dout, size);
    load(matrix(p.out, head, p.queries), out, size);
    load(line(p.lse, 2, p.queries, b, head), lse);
    std::fill_n(dq, per_queries, 0.f);
    for (int64_t j = 0; j < p.keys; ++j) {
      const auto hidden = attention::hidden_queries(p, b, head, j);
      for (int64_t i = p.causal ? j : 0; i < p.queries; ++i) {
        const float mask = read_or_zero(p.mask, b, head, i, j);
        if (hidden.contains(i) || mask == -INFINITY || std::abs(lse[i]) >= attention::kMaskedRowLse)
          continue;
        const float score = mask + scale * sum_over(size, [&](int64_t f) {
                                     return q[i * size + f] * k[j * size + f];
                                   });
        const float weight = power_of_two((score - lse[i]) * kLog2E);
        const float ds = weight * scale * sum_over(size, [&](int64_t f) {
                           return dout[i * size + f] * (v[j * size + f] - out[i * size + f]);
                         });
        add_scaled(dq + i * size, ds, k + j * size, size);
        add_scaled(dk + j * size, ds, q + i * size, size);
        add_scaled(dv + j * size, weight, dout + i * size, size);
      }
    }
    store(matrix(p.dq, head, p.queries), dq, size);
  }
  store(matrix(p.dk, key_head, p.keys), dk, size);
  store(matrix(p.dv, key_head, p.keys), dv, size);
}

}  // namespace

PK_EXPORT int pk_attention_backward_cpu(const pk_attention_params* params, pk_launch* launch) {
  if (!has_valid_dtypes(*params)) return PK_UNSUPPORTED_DTYPE;
  const pk_attention_params& p = *params;
  const int64_t tasks = p.batch * p.key_heads;
  const int workers = worker_count(tasks, 5 * p.batch * p.heads * p.queries * p.keys * p.head_size);
  Workspace workspace(launch);
  float* scratch = workspace.take(workers * scratch_floats(p));
  if (!workspace.fits()) return PK_NEEDS_WORKSPACE;
  parallel_for(tasks, workers, [&](int64_t task, int worker) {
    key_head_backward(p, task / p.key_heads, task % p.key_heads,
                      scratch + worker * scratch_floats(p));
  });
  return PK_OK;
}

}  // namespace pk::cpu
