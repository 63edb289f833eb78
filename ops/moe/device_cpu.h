// What the steps of routing.h, grouped.h and mlp.h run on, for the CPU.
#pragma once

#include "common/cpu/cpu.h"
#include "ops/moe/products.h"

namespace pk::moe {

class Cpu {
 public:
  // Whether a product reads quantised weights through `Matrices::at` even if it does not transpose.
  static constexpr bool kMultipliesElements = false;

  explicit Cpu(pk_launch* launch) : workspace(launch) {}

  Workspace workspace;
  int status = PK_OK;

  // Each set of matrices is admitted before the start, which completes the workspace.
  void admit(Matrices& matrices);
  int start(int64_t dtype);

  void run(const RowProduct& product);
  void run(const WeightGradient& gradient);

  template <typename Body>
  void for_each(int64_t count, int64_t operations_each, const Body& body) {
    cpu::for_each(count, operations_each, body);
  }

  template <typename Body>
  void for_rows(int64_t rows, int64_t columns, const Body& body) {
    in_parallel(rows, columns, [&](int64_t row) {
      const Body own = body;  // No store can alias this copy, so its fields stay in registers.
      for (int64_t column = 0; column < columns; ++column) own(row, column);
    });
  }

  // store(row, the sum of terms_of(row)(column))
  template <typename Terms, typename Store>
  void sum_rows(int64_t rows, int64_t columns, const Terms& terms_of, const Store& store) {
    in_parallel(rows, columns,
                [&](int64_t row) { store(row, cpu::sum_of(columns, terms_of(row))); });
  }

 private:
  template <typename Body>
  static void in_parallel(int64_t rows, int64_t columns, const Body& body) {
    cpu::parallel_for(rows, cpu::worker_count(rows, 32 * rows * columns),
                      [&](int64_t row, int) { body(row); });
  }

  void run_quantized(const RowProduct& product);

  int workers_ = 1;
  float* panels_ = nullptr;  // For each worker.
  int64_t quantized_inputs_ = 0, quantized_outputs_ = 0;
  float *quantized_left_ = nullptr, *quantized_sums_ = nullptr;
  pk_launch quantized_launch_{};
};

}  // namespace pk::moe
