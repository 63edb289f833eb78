#include "common/cpu/cpu.h"

#include <sched.h>

#include <algorithm>
#include <cstdlib>

#include "common/cpu/thread_pool.h"

namespace pk::cpu {
namespace {

// OpenMP's setting is of no use: Paddle sets OMP_NUM_THREADS=1 when it is imported.
int thread_limit() {
  if (const char* setting = std::getenv("PADDLE_KERNELS_NUM_THREADS")) return std::atoi(setting);
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof(allowed), &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
}

template <typename Body>
void with_storage_type(int64_t dtype, const Body& body) {
  vectorized([&] {
    dispatch_among<float, Half, BFloat16>(dtype, [&](auto type) {
      body(type);
      return PK_OK;
    });
  });
}

// Visits the window in the order of its memory, calling visit(element, tile_index).
template <typename Visit>
void walk(const Window& window, int64_t pitch, const Visit& visit) {
  if (!window.tensor.data) return;
  with_storage_type(window.tensor.dtype, [&](auto type) {
    const auto [tensor, offset, rows, row_stride, columns, column_stride] = window;
    auto* origin = static_cast<decltype(type)*>(tensor.data) + offset;
    if (column_stride == 1) {
      for (int64_t r = 0; r < rows; ++r) {
        for (int64_t c = 0; c < columns; ++c) visit(origin[r * row_stride + c], r * pitch + c);
      }
    } else {
      for (int64_t c = 0; c < columns; ++c) {
        for (int64_t r = 0; r < rows; ++r) {
          visit(origin[r * row_stride + c * column_stride], r * pitch + c);
        }
      }
    }
  });
}

}  // namespace

int worker_count(int64_t tasks, int64_t operations) {
  constexpr int64_t kOperationsPerThread = 1 << 19;  // Several times the cost of waking one.
  const int64_t useful = std::min(tasks, operations / kOperationsPerThread);
  return useful <= 1 ? 1 : std::clamp<int64_t>(thread_limit(), 1, useful);
}

void run_tasks(int64_t tasks, int workers, const std::function<void(int64_t, int)>& task) {
  std::atomic<int64_t> next{0};
  const auto work = [&](int worker) {
    for (int64_t index; (index = next++) < tasks;) task(index, worker);
  };
  workers > 1 ? ThreadPool::of_process().run(workers, work) : work(0);
}

int vector_floats() {
#ifdef __x86_64__
  const char* setting = std::getenv("PADDLE_KERNELS_VECTOR_FLOATS");
  const int most = setting ? std::atoi(setting) : 16;
  if (most >= 16 && __builtin_cpu_supports("avx512f")) return 16;
  if (most >= 8 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return 8;
#endif
  return 4;
}

void load(const Window& window, float* tile, int64_t pitch) {
  walk(window, pitch, [tile](auto& element, int64_t index) { tile[index] = to_float(element); });
}

void store(const Window& window, const float* tile, int64_t pitch) {
  walk(window, pitch, [tile](auto& element, int64_t index) {
    element = from_float<std::decay_t<decltype(element)>>(tile[index]);
  });
}

void round_to_dtype(int64_t dtype, float* values, int64_t count) {
  with_storage_type(dtype, [=](auto type) {
    for (int64_t i = 0; i < count; ++i) values[i] = round_to<decltype(type)>(values[i]);
  });
}

}  // namespace pk::cpu
