// The softmax on the CPU. A task is a run of rows, each converted to fp32 and then read from cache.
#include <algorithm>

#include "common/cpu/cpu.h"
#include "common/functions.h"
#include "ops/softmax/softmax_row.h"
#include "ops/softmax/valid_dtypes.h"

namespace pk::cpu {
namespace {

using softmax::Row;

Window keys_of(const pk_tensor& tensor, const Row& row, int64_t count) {
  return line(tensor, 3, count, row.batch, row.head, row.query);
}

// Calls body(row, visible, values, others), and stores the visible values with zeros after them.
template <typename Body>
int for_each_row(const pk_softmax_params& p, const pk_tensor& result, pk_launch* launch,
                 const Body& body) {
  if (p.keys == 0) return PK_OK;
  const int64_t rows = p.batch * p.heads * p.queries,
                rows_each = ceil_div<int64_t>(1 << 14, p.keys);
  const int64_t tasks = ceil_div(rows, rows_each);
  const int workers = worker_count(tasks, 16 * rows * p.keys);
  Workspace workspace(launch);
  float* scratch = workspace.take(workers * 2 * p.keys);
  if (!workspace.fits()) return PK_NEEDS_WORKSPACE;
  parallel_for(tasks, workers, [&](int64_t task, int worker) {
    float* values = scratch + worker * 2 * p.keys;
    for (int64_t i = task * rows_each; i < lesser(rows, (task + 1) * rows_each); ++i) {
      const Row row{i / p.queries / p.heads, i / p.queries % p.heads, i % p.queries};
      const int64_t visible = row.visible(p);
      body(row, visible, values, values + p.keys);
      std::fill(values + visible, values + p.keys, 0.f);
      store(keys_of(result, row, p.keys), values);
    }
  });
  return PK_OK;
}

void load_scores(const pk_softmax_params& p, const Row& row, int64_t count, float* scores,
                 float* terms) {
  const float scale = p.scale;
  load(keys_of(p.x, row, count), scores);
  for (int64_t j = 0; j < count; ++j) scores[j] *= scale;
  if (!p.mask.data) return;
  if (p.mask.dtype == PK_UINT8) {
    const uint8_t* hides = static_cast<const uint8_t*>(p.mask.data) + row.in(p.mask);
    const int64_t step = p.mask.stride[3];
    for (int64_t j = 0; j < count; ++j) scores[j] = hides[j * step] ? -INFINITY : scores[j];
  } else {
    load(keys_of(p.mask, row, count), terms);
    for (int64_t j = 0; j < count; ++j) scores[j] += terms[j];
  }
}

}  // namespace

PK_EXPORT int pk_softmax_forward_cpu(const pk_softmax_params* params, pk_launch* launch) {
  if (!has_valid_dtypes(*params)) return PK_UNSUPPORTED_DTYPE;
  const pk_softmax_params& p = *params;
  return for_each_row(p, p.y, launch, [&](const Row& row, int64_t count, float* y, float* terms) {
    load_scores(p, row, count, y, terms);
    float largest = -INFINITY;
#pragma omp simd reduction(max : largest)
    for (int64_t j = 0; j < count; ++j) largest = y[j] > largest ? y[j] : largest;
    const float pivot = softmax::pivot(largest);
    for (int64_t j = 0; j < count; ++j) y[j] = power_of_two((y[j] - pivot) * kLog2E);
    const float total = sum_of(count, [&](int64_t j) { return y[j]; });
    const float factor = softmax::reciprocal_or_zero(total);
    for (int64_t j = 0; j < count; ++j) y[j] *= factor;
  });
}

PK_EXPORT int pk_softmax_backward_cpu(const pk_softmax_params* params, pk_launch* launch) {
  if (!has_valid_dtypes(*params)) return PK_UNSUPPORTED_DTYPE;
  const pk_softmax_params& p = *params;
  return for_each_row(p, p.dx, launch, [&](const Row& row, int64_t count, float* dx, float* y) {
    load(keys_of(p.dy, row, count), dx);
    load(keys_of(p.y, row, count), y);
    const float mean = sum_of(count, [&](int64_t j) { return softmax::weighted(y[j], dx[j]); }),
                scale = p.scale;
    for (int64_t j = 0; j < count; ++j) dx[j] = softmax::weighted(scale * y[j], dx[j] - mean);
  });
}

}  // namespace pk::cpu
