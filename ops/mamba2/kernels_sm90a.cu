// sweep.cuh and gradients.cuh with wgmma.
#include <cutlass/arch/barrier.h>

#include "common/sm90/wgmma.cuh"
#include "ops/mamba2/gradients.cuh"
#include "ops/mamba2/sweep.cuh"

namespace pk::ssd {
namespace {

using namespace pk::sm90;

struct WarpgroupProducts {
  static constexpr int kGradientStages = 3;
  static constexpr bool kIsAsync = true;

  template <typename T, int kInner, bool kTransposedB, typename To, typename A, typename B>
  __device__ static void start(To& to, A& a, B& b) {
    if constexpr (kTransposedB) {
      wgmma_async<T, kInner>(to.sums[0], k_major(a), mn_major(b), false);
    } else {
      wgmma_async<T, kInner>(to.sums[0], k_major(a), k_major(b), false);
    }
  }

  template <typename To, typename A, typename B>
  __device__ static void start_adding(To& to, A& a, B& b) {
    fence_registers(to.sums[0]);
    wgmma_async(to.sums[0], a, mn_major(b));
  }

  template <typename To>
  __device__ static void wait(To& to) {
    wgmma_wait<0>(to.sums[0]);
  }

  __device__ static void publish() { cutlass::arch::fence_view_async_shared(); }
};

}  // namespace

int sweep_sm90(const Sweeps& sweeps, const pk_launch* context) {
  return sweep<WarpgroupProducts>(sweeps, context);
}

int gradients_sm90(const ChunkGradients& gradients, const pk_launch* context) {
  return chunk_gradients<WarpgroupProducts>(gradients, context);
}

}  // namespace pk::ssd
