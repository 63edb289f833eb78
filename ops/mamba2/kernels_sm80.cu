// sweep.cuh and gradients.cuh with mma.sync, whose products are complete at once.
#include "ops/mamba2/gradients.cuh"
#include "ops/mamba2/sweep.cuh"

namespace pk::ssd {
namespace {

struct WarpProducts {
  static constexpr int kGradientStages = 2;
  static constexpr bool kIsAsync = false;

  template <typename T, int kInner, bool kTransposedB, typename To, typename A, typename B>
  __device__ static void start(To& to, A& a, B& b) {
    to.template add_product<T, kInner, false, kTransposedB>(a, b);
  }

  template <typename To, typename A, typename B>
  __device__ static void start_adding(To& to, A& a, B& b) {
    const A row_tiles[] = {a};
    to.add_product(row_tiles, b);
  }

  template <typename To>
  __device__ static void wait(To&) {}

  __device__ static void publish() {}
};

}  // namespace

int sweep_sm80(const Sweeps& sweeps, const pk_launch* context) {
  return sweep<WarpProducts>(sweeps, context);
}

int gradients_sm80(const ChunkGradients& gradients, const pk_launch* context) {
  return chunk_gradients<WarpProducts>(gradients, context);
}

}  // namespace pk::ssd
