// Cross-entropy on the CPU (loss.h). A task is one token, whose logits pass through in runs.
#include "common/cpu/cpu.h"
#include "ops/loss/token.h"

namespace pk::loss {
namespace {

using namespace pk::cpu;

constexpr int64_t kRun = 1024;
// A probability below e^-64 underflows, as its products with the head would be subnormal, and slow.
constexpr float kUnderflow = 0x1p-92f;

template <typename Body>
void for_each_token(const Params& p, const Body& body) {
  const int64_t rows = p.batch * p.tokens;
  parallel_for(rows, worker_count(rows, 12 * rows * p.width),
               [&](int64_t row, int) { body(Token(p, row)); });
}

void load_logits(const Params& p, const Token& token, int64_t first, int64_t count, float* logits) {
  load(line(p.logits, 2, count, token.batch, token.index, first), logits);
  if (!p.bias.data) return;
  float bias[kRun];
  load(line(p.bias, 0, count, first), bias);
  for (int64_t i = 0; i < count; ++i) logits[i] += bias[i];
}

void token_forward(const Params& p, const Token& token) {
  Sums sums;
  float x[kRun];
  for (int64_t first = 0; first < p.width && !token.is_ignored; first += kRun) {
    const int64_t count = lesser(kRun, p.width - first);
    load_logits(p, token, first, count, x);
    if (const float softcap = p.softcap) {
      for (int64_t i = 0; i < count; ++i) x[i] = capped(x[i], softcap);
    }
    float peak = -INFINITY;
#pragma omp simd reduction(max : peak)
    for (int64_t i = 0; i < count; ++i) peak = x[i] > peak ? x[i] : peak;
    const float base = sums.raise_peak(peak);
    sums.weights += sum_of(count, [&](int64_t i) { return power_of_two((x[i] - base) * kLog2E); });
    if (p.label_smoothing) sums.logits += sum_of(count, [&](int64_t i) { return x[i]; });
  }
  token.write_loss(p, sums);
}

template <bool kCaps>
void token_backward(const Params& p, const Token& token) {
  const Gradient gradient(p, token);
  const float least = kUnderflow * fabsf(gradient.per_weight());
  float x[kRun] = {};
  for (int64_t first = 0; first < p.width; first += kRun) {
    const int count = lesser(kRun, p.width - first);
    if (!token.is_ignored) {
      const int label = token.column < first ? -1 : lesser(token.column - first, kRun);
      load_logits(p, token, first, count, x);
      for (int i = 0; i < count; ++i) {
        const float own = gradient.of<kCaps>(x[i], i == label);
        x[i] = fabsf(own) < least ? 0 : own;
      }
    }
    store(line(p.dlogits, 2, count, token.batch, token.index, first), x);
  }
}

}  // namespace

PK_EXPORT int pk_cross_entropy_forward_cpu(const Params* params, pk_launch*) {
  const Params& p = *params;
  if (!has_valid_dtypes(p)) return PK_UNSUPPORTED_DTYPE;
  for_each_token(p, [&](const Token& token) { token_forward(p, token); });
  double total = 0;
  int64_t count = 0;
  for (int64_t row = 0; row < p.batch * p.tokens; ++row) {
    const Token token(p, row);
    total += read(p.losses, token.batch, token.index), count += !token.is_ignored;
  }
  write_reduced(p, total, count);
  return PK_OK;
}

PK_EXPORT int pk_cross_entropy_backward_cpu(const Params* params, pk_launch*) {
  const Params& p = *params;
  if (!has_valid_dtypes(p)) return PK_UNSUPPORTED_DTYPE;
  for_each_token(p, [&](const Token& token) {
    p.softcap ? token_backward<true>(p, token) : token_backward<false>(p, token);
  });
  return PK_OK;
}

PK_EXPORT int pk_cross_entropy_forward_backward_cpu(const Params* params, pk_launch*) {
  const Params& p = *params;
  PK_RETURN_IF_FAILED(status_of_both_passes(p));
  for_each_token(p, [&](const Token& token) {
    token_forward(p, token);
    p.softcap ? token_backward<true>(p, token) : token_backward<false>(p, token);
  });
  return PK_OK;
}

PK_EXPORT int pk_accumulate_cpu(const pk_accumulate_params* params, pk_launch*) {
  const pk_accumulate_params& p = *params;
  if (!are_floats(p.sums, p.terms)) return PK_UNSUPPORTED_DTYPE;
  const int64_t runs = ceil_div(p.columns, kRun);
  for_each(p.rows * runs, 4 * lesser(kRun, p.columns), [&](int64_t index) {
    const int64_t row = index / runs, first = index % runs * kRun;
    const int64_t count = lesser(kRun, p.columns - first);
    float sums[kRun], terms[kRun];
    load(line(p.sums, 1, count, row, first), sums);
    load(line(p.terms, 1, count, row, first), terms);
    for (int64_t i = 0; i < count; ++i) sums[i] += terms[i];
    store(line(p.sums, 1, count, row, first), sums);
  });
  return PK_OK;
}

}  // namespace pk::loss
