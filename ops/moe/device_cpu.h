// What the steps of routing.h, grouped.h and mlp.h run on, for the CPU.
#pragma once

#include <initializer_list>

#include "common/cpu/loops.h"
#include "ops/moe/access.h"

namespace pk::moe {

// One thread routes a token (routing.h).
struct SoleTeam {
  static constexpr int kSize = 1;

  template <typename T, typename Combine>
  static T reduce(T value, const Combine&) {
    return value;
  }
  static void sync() {}
};

class Cpu : public cpu::Loops {
 public:
  using Team = SoleTeam;
  // Whether a product reads quantised weights through `Matrices::at` even if it does not transpose.
  static constexpr bool kMultipliesElements = false;

  explicit Cpu(pk_launch* launch, int64_t = 0) : Loops(launch) {}

  // These come first, in this order. The start completes the workspace.
  Schedule schedule(int64_t experts, int64_t rows, bool) {
    return Schedule::in(workspace, experts, rows, kTileRows);
  }
  void admit(Matrices& matrices);
  int start(int64_t dtype, bool will_sort = false);

  void sort(const Sorting& sorting);
  void run(const RowProduct& product);
  void run(const WeightGradient& gradient);

  bool wants_sorted_factors() const { return false; }
  bool wants_quantized_sums() const { return false; }

  template <typename Body>
  void with_access(int64_t, std::initializer_list<pk_tensor>, const Body& body) {
    body(ElementAccess());
  }

 private:
  void run_quantized(const RowProduct& product);

  int workers_ = 1;
  float* panels_ = nullptr;  // For each worker.
  int64_t quantized_inputs_ = 0, quantized_outputs_ = 0;
  float *quantized_left_ = nullptr, *quantized_sums_ = nullptr;
  pk_launch quantized_launch_{};
};

}  // namespace pk::moe
