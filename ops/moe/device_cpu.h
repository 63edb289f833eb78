// What the steps of routing.h, grouped.h and mlp.h run on, for the CPU.
#pragma once

#include "common/cpu/loops.h"
#include "ops/moe/products.h"

namespace pk::moe {

class Cpu : public cpu::Loops {
 public:
  // Whether a product reads quantised weights through `Matrices::at` even if it does not transpose.
  static constexpr bool kMultipliesElements = false;

  using Loops::Loops;

  // Each set of matrices is admitted before the start, which completes the workspace.
  void admit(Matrices& matrices);
  int start(int64_t dtype);

  void run(const RowProduct& product);
  void run(const WeightGradient& gradient);

 private:
  void run_quantized(const RowProduct& product);

  int workers_ = 1;
  float* panels_ = nullptr;  // For each worker.
  int64_t quantized_inputs_ = 0, quantized_outputs_ = 0;
  float *quantized_left_ = nullptr, *quantized_sums_ = nullptr;
  pk_launch quantized_launch_{};
};

}  // namespace pk::moe
