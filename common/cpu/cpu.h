// Threads, vector dispatch and tile conversion for the CPU kernels.
#pragma once

#include <functional>

#include "common/tensor.h"

namespace pk::cpu {

// How many threads are worth using for `tasks` tasks of about `operations` arithmetic in all.
int worker_count(int64_t tasks, int64_t operations);

void run_tasks(int64_t tasks, int workers, const std::function<void(int64_t, int)>& task);

constexpr int64_t kWidestVector = 16;  // In floats, of any processor.

// In this processor's widest vector. Tests lower it with PADDLE_KERNELS_VECTOR_FLOATS.
int vector_floats();

#ifdef __x86_64__
template <typename Body>
__attribute__((target("avx2,fma"), flatten, noinline)) void run_with_avx2(const Body& body) {
  body();
}

template <typename Body>
__attribute__((target("avx512f,fma"), flatten, noinline)) void run_with_avx512(const Body& body) {
  body();
}
#endif

// Runs `body`, compiled for AVX2 if this processor has it.
template <typename Body>
void vectorized(const Body& body) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return run_with_avx2(body);
#endif
  body();
}

template <int kLanes>
struct Vectors {
  typedef float Floats __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
  typedef uint32_t Words __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
};

// Runs body(lanes as a constant), compiled for vectors of `vector_floats()` lanes.
template <typename Body>
void with_vectors(int lanes, const Body& body) {
#ifdef __x86_64__
  if (lanes == 16) return run_with_avx512([&] { body(std::integral_constant<int, 16>()); });
  if (lanes == 8) return run_with_avx2([&] { body(std::integral_constant<int, 8>()); });
#endif
  body(std::integral_constant<int, 4>());
}

// Calls task(index, worker) for each index. Results must not depend on which worker ran what.
template <typename Task>
void parallel_for(int64_t tasks, int workers, const Task& task) {
  run_tasks(tasks, workers,
            [&](int64_t index, int worker) { vectorized([&] { task(index, worker); }); });
}

// Calls body(index) for many small, independent pieces of work.
template <typename Body>
void for_each(int64_t count, int64_t operations_each, const Body& body) {
  constexpr int64_t kPerTask = 256;
  const int64_t tasks = ceil_div(count, kPerTask);
  parallel_for(tasks, worker_count(tasks, count * operations_each), [&](int64_t task, int) {
    const int64_t end = lesser(count, (task + 1) * kPerTask);
    for (int64_t index = task * kPerTask; index < end; ++index) body(index);
  });
}

// Adds in blocks, so that rounding does not grow with the count.
template <typename Term>
double sum_of(int64_t count, const Term& term) {
  constexpr int64_t kBlock = 1024;
  double total = 0;
  for (int64_t start = 0; start < count; start += kBlock) {
    const int64_t end = lesser(count, start + kBlock);
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = start; i < end; ++i) sum += term(i);
    total += sum;
  }
  return total;
}

// Calls store(column, sum) with the sum of each column of a dense matrix.
template <typename Store>
void sum_columns(const float* matrix, int64_t rows, int64_t columns, const Store& store) {
  for_each(columns, rows, [&](int64_t column) {
    double sum = 0;
    for (int64_t row = 0; row < rows; ++row) sum += matrix[row * columns + column];
    store(column, static_cast<float>(sum));
  });
}

// A rectangle of a tensor's elements.
struct Window {
  const pk_tensor& tensor;
  int64_t offset, rows, row_stride, columns, column_stride;
};

// Part of one row: `index` addresses its first element and it runs along `axis`.
template <typename... Index>
Window line(const pk_tensor& tensor, int axis, int64_t count, Index... index) {
  return {tensor, offset(tensor, index...), 1, 0, count, tensor.stride[axis]};
}

// Steps by channels of a (batch, channel, step) tensor.
inline Window steps_by_channels(const pk_tensor& tensor, int64_t batch, int64_t first_channel,
                                int64_t channels, int64_t first_step, int64_t steps,
                                int64_t direction = 1) {
  return {tensor,   offset(tensor, batch, first_channel, first_step),
          steps,    direction * tensor.stride[2],
          channels, tensor.stride[1]};
}

// Both leave an absent tensor alone. Row r of the window is at tile[r * pitch].
void load(const Window& window, float* tile, int64_t pitch = 0);
void store(const Window& window, const float* tile, int64_t pitch = 0);

void round_to_dtype(int64_t dtype, float* values, int64_t count);

}  // namespace pk::cpu
