// The norms on the CPU. A task is a run of rows, whose lines are each converted to fp32 and then
// read from cache. With n = (v - mean) * invvar and g = dy * scale:
//
//   dv = invvar * (g - mean(g) - n * mean(g * n)), without mean(g) for RMSNorm
#include <algorithm>
#include <cmath>

#include "common/cpu/cpu.h"
#include "fused_ln/norm_problem.h"
#include "fused_ln/valid_dtypes.h"

namespace pk::cpu {
namespace {

using norm::Problem;

template <typename Term>
float mean_of(int64_t count, const Term& term) {
  return sum_of(count, term) / std::max<int64_t>(count, 1);
}

// The split depends on the shape alone, so the thread count cannot change a gradient.
struct RowTasks {
  explicit RowTasks(const Problem& p)
      : rows(p.rows),
        rows_each(std::max<int64_t>(16, ceil_div(p.rows, 256))),
        count(ceil_div(p.rows, rows_each)),
        workers(worker_count(count, 8 * p.lines * p.width)) {}

  int64_t begin(int64_t task) const { return task * rows_each; }
  int64_t end(int64_t task) const { return lesser(rows, begin(task + 1)); }

  int64_t rows, rows_each, count;
  int workers;
};

// The scale, with its offset, and the bias, in fp32.
class Weights {
 public:
  Weights(const Problem& p, Workspace& workspace)
      : p_(p), values_(workspace.take(2 * p.weight_groups * p.width)) {}

  void load_all() const {
    std::fill_n(values_, 2 * p_.weight_groups * p_.width, 0.f);
    for (int64_t group = 0; group < p_.weight_groups; ++group) {
      load(line(p_.scale, 0, p_.width, 0, group), scale(group));
      load(line(p_.bias, 0, p_.width, 0, group), bias(group));
      for (int64_t i = 0; i < p_.width; ++i) scale(group)[i] += p_.added_to_scale;
    }
  }

  float* scale(int64_t group) const { return values_ + 2 * (group % p_.weight_groups) * p_.width; }
  float* bias(int64_t group) const { return scale(group) + p_.width; }

 private:
  const Problem& p_;
  float* values_;
};

struct Line {
  Window in(const pk_tensor& tensor) const { return line(tensor, 1, p.width, row, 0, group); }

  const Problem& p;
  int64_t row, group;
};

constexpr int kForwardBuffers = 2, kBackwardBuffers = 5;

void forward_line(const Line& at, const Weights& weights, float* buffers) {
  const Problem& p = at.p;
  const int64_t width = p.width;
  const float *scale = weights.scale(at.group), *bias = weights.bias(at.group);
  float *v = buffers, *other = v + width;
  const auto apply_gate = [&] {
    load(at.in(p.gate), other);
    for (int64_t i = 0; i < width; ++i) v[i] *= silu(other[i]);
  };
  load(at.in(p.x), v);
  if (p.residual.data) {
    load(at.in(p.residual), other);
    for (int64_t i = 0; i < width; ++i) v[i] += other[i];
    round_to_dtype(p.sum.dtype, v, width);
    store(at.in(p.sum), v);
  }
  if (p.gates_before) apply_gate();
  const float mean = p.centered ? mean_of(width, [=](int64_t i) { return v[i]; }) : 0.f;
  const float variance = mean_of(width, [=](int64_t i) { return (v[i] - mean) * (v[i] - mean); });
  const float invvar = 1 / std::sqrt(variance + p.epsilon);
  write(mean, p.mean, at.row, at.group);
  write(invvar, p.invvar, at.row, at.group);
  for (int64_t i = 0; i < width; ++i) v[i] = (v[i] - mean) * invvar;
  if (!p.gates_after) round_to_dtype(p.y.dtype, v, width);
  for (int64_t i = 0; i < width; ++i) v[i] = v[i] * scale[i] + bias[i];
  if (p.gates_after) apply_gate();
  store(at.in(p.y), v);
}

// `sums` is a line of partials.
void backward_line(const Line& at, const Weights& weights, float* buffers, float* sums) {
  const Problem& p = at.p;
  const int64_t width = p.width;
  const float *scale = weights.scale(at.group), *bias = weights.bias(at.group);
  const float mean = read_or_zero(p.mean, at.row, at.group),
              invvar = read(p.invvar, at.row, at.group);
  float *x = buffers, *n = x + width, *g = n + width, *gate = g + width, *other = gate + width;
  load(at.in(p.x), x);
  load(at.in(p.dy), g);
  load(at.in(p.gate), gate);
  if (p.gates_before) {  // Rounded before the mean is subtracted, as in the forward.
    for (int64_t i = 0; i < width; ++i) n[i] = x[i] * silu(gate[i]);
  }
  const float* v = p.gates_before ? n : x;
  for (int64_t i = 0; i < width; ++i) n[i] = (v[i] - mean) * invvar;
  if (p.gates_after) {
    for (int64_t i = 0; i < width; ++i)
      other[i] = g[i] * (n[i] * scale[i] + bias[i]) * silu_slope(gate[i]);
    for (int64_t i = 0; i < width; ++i) g[i] *= silu(gate[i]);
    store(at.in(p.dgate), other);
  }
  if (p.dbias.data) {
    for (int64_t i = 0; i < width; ++i) sums[width + i] += g[i];
  }
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) {
    sums[i] += g[i] * n[i];
    g[i] *= scale[i];
  }
  const float shift = p.centered ? mean_of(width, [=](int64_t i) { return g[i]; }) : 0.f;
  const float projection = mean_of(width, [=](int64_t i) { return g[i] * n[i]; });
  for (int64_t i = 0; i < width; ++i) g[i] = invvar * (g[i] - shift - n[i] * projection);
  if (p.gates_before) {
    for (int64_t i = 0; i < width; ++i) other[i] = g[i] * x[i] * silu_slope(gate[i]);
    for (int64_t i = 0; i < width; ++i) g[i] *= silu(gate[i]);
    store(at.in(p.dgate), other);
  }
  if (p.dsum.data) {
    load(at.in(p.dsum), other);
    for (int64_t i = 0; i < width; ++i) g[i] += other[i];
  }
  store(at.in(p.dx), g);
  store(at.in(p.dresidual), g);
}

}  // namespace

PK_EXPORT int pk_norm_forward_cpu(const pk_norm_params* params, pk_launch* launch) {
  if (!has_valid_dtypes(*params)) return PK_UNSUPPORTED_DTYPE;
  const Problem p(*params, norm::kForward);
  const RowTasks tasks(p);
  Workspace workspace(launch);
  const Weights weights(p, workspace);
  float* buffers = workspace.take(tasks.workers * kForwardBuffers * p.width);
  if (!workspace.fits()) return PK_NEEDS_WORKSPACE;

  weights.load_all();
  parallel_for(tasks.count, tasks.workers, [&](int64_t task, int worker) {
    for (int64_t row = tasks.begin(task); row < tasks.end(task); ++row) {
      for (int64_t group = 0; group < p.groups; ++group) {
        forward_line({p, row, group}, weights, buffers + worker * kForwardBuffers * p.width);
      }
    }
  });
  return PK_OK;
}

PK_EXPORT int pk_norm_backward_cpu(const pk_norm_params* params, pk_launch* launch) {
  if (!has_valid_dtypes(*params)) return PK_UNSUPPORTED_DTYPE;
  const Problem p(*params, norm::kBackward);
  const RowTasks tasks(p);
  const int64_t columns = p.weight_groups * p.partial_width();
  Workspace workspace(launch);
  const Weights weights(p, workspace);
  float* buffers = workspace.take(tasks.workers * kBackwardBuffers * p.width);
  float* partials = workspace.take(tasks.count * columns);
  if (!workspace.fits()) return PK_NEEDS_WORKSPACE;

  weights.load_all();
  parallel_for(tasks.count, tasks.workers, [&](int64_t task, int worker) {
    float* sums = partials + task * columns;
    std::fill_n(sums, columns, 0.f);
    for (int64_t row = tasks.begin(task); row < tasks.end(task); ++row) {
      for (int64_t group = 0; group < p.groups; ++group) {
        backward_line({p, row, group}, weights, buffers + worker * kBackwardBuffers * p.width,
                      sums + group % p.weight_groups * p.partial_width());
      }
    }
  });
  sum_columns(partials, tasks.count, columns, norm::StoreWeightGradient(p));
  return PK_OK;
}

}  // namespace pk::cpu
