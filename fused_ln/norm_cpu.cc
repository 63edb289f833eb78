// The norms on the CPU. A task is a run of rows, each converted to fp32 and then read from cache.
// With n = (x - mean) * invvar and g = dy * scale:
//
//   dx = invvar * (g - mean(g) - n * mean(g * n)), without mean(g) for RMSNorm
#include <algorithm>
#include <cmath>

#include "common/cpu.h"
#include "fused_ln/norm.h"

namespace pk::cpu {
namespace {

// Adds in blocks, so that rounding does not grow with the width.
template <typename Term>
float mean_of(int64_t count, const Term& term) {
  constexpr int64_t kBlock = 1024;
  double total = 0;
  for (int64_t start = 0; start < count; start += kBlock) {
    const int64_t end = lesser(count, start + kBlock);
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = start; i < end; ++i) sum += term(i);
    total += sum;
  }
  return total / std::max<int64_t>(count, 1);
}

// The split depends on the shape alone, so the thread count cannot change a gradient.
struct RowTasks {
  explicit RowTasks(const pk_norm_params& p)
      : rows(p.rows),
        rows_each(std::max<int64_t>(16, ceil_div(p.rows, 256))),
        count(ceil_div(p.rows, rows_each)),
        workers(worker_count(count, 8 * p.rows * p.width)) {}

  int64_t begin(int64_t task) const { return task * rows_each; }
  int64_t end(int64_t task) const { return lesser(rows, begin(task + 1)); }

  int64_t rows, rows_each, count;
  int workers;
};

}  // namespace

PK_EXPORT int pk_norm_forward_cpu(const pk_norm_params* params, pk_launch* launch) {
  const pk_norm_params& p = *params;
  const int64_t width = p.width;
  const RowTasks tasks(p);
  Workspace workspace(launch);
  float* scale = workspace.take(width);
  float* bias = workspace.take(width);
  float* buffers = workspace.take(tasks.workers * width);
  if (!workspace.fits()) return PK_NEEDS_WORKSPACE;

  std::fill_n(bias, width, 0.f);
  load(line(p.scale, 0, width, 0), scale);
  load(line(p.bias, 0, width, 0), bias);
  parallel_for(tasks.count, tasks.workers, [&, width](int64_t task, int worker) {
    float* x = buffers + worker * width;
    for (int64_t row = tasks.begin(task); row < tasks.end(task); ++row) {
      load(line(p.x, 1, width, row), x);
      const float mean = p.mean.data ? mean_of(width, [=](int64_t i) { return x[i]; }) : 0.f;
      const float variance =
          mean_of(width, [=](int64_t i) { return (x[i] - mean) * (x[i] - mean); });
      const float invvar = 1 / std::sqrt(variance + p.epsilon);
      write(mean, p.mean, row);
      write(invvar, p.invvar, row);
      for (int64_t i = 0; i < width; ++i) x[i] = (x[i] - mean) * invvar;
      round_to_dtype(p.y.dtype, x, width);
      for (int64_t i = 0; i < width; ++i) x[i] = x[i] * scale[i] + bias[i];
      store(line(p.y, 1, width, row), x);
    }
  });
  return PK_OK;
}

PK_EXPORT int pk_norm_backward_cpu(const pk_norm_params* params, pk_launch* launch) {
  const pk_norm_params& p = *params;
  const int64_t width = p.width;
  const RowTasks tasks(p);
  Workspace workspace(launch);
  float* scale = workspace.take(width);
  float* buffers = workspace.take(tasks.workers * 2 * width);
  float* partials = workspace.take(tasks.count * 2 * width);
  if (!workspace.fits()) return PK_NEEDS_WORKSPACE;

  load(line(p.scale, 0, width, 0), scale);
  parallel_for(tasks.count, tasks.workers, [&, width](int64_t task, int worker) {
    float *n = buffers + worker * 2 * width, *g = n + width;
    float *dscale = partials + task * 2 * width, *dbias = dscale + width;
    std::fill_n(dscale, 2 * width, 0.f);
    for (int64_t row = tasks.begin(task); row < tasks.end(task); ++row) {
      load(line(p.x, 1, width, row), n);
      load(line(p.dy, 1, width, row), g);
      const float mean = read_or_zero(p.mean, row), invvar = read(p.invvar, row);
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) {
        n[i] = (n[i] - mean) * invvar;
        dscale[i] += g[i] * n[i];
        dbias[i] += g[i];
        g[i] *= scale[i];
      }
      const float shift = p.mean.data ? mean_of(width, [=](int64_t i) { return g[i]; }) : 0.f;
      const float projection = mean_of(width, [=](int64_t i) { return g[i] * n[i]; });
      for (int64_t i = 0; i < width; ++i) g[i] = invvar * (g[i] - shift - n[i] * projection);
      store(line(p.dx, 1, width, row), g);
    }
  });
  sum_columns(partials, tasks.count, 2 * width, [&](int64_t column, float sum) {
    write(sum, column < width ? p.dscale : p.dbias, column % width);
  });
  return PK_OK;
}

}  // namespace pk::cpu
