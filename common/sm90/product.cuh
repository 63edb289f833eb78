// The frame of a large matrix product on Hopper.
//
// One thread block stays on each multiprocessor, and takes jobs of 128 x 256 results in turn. A
// producer warpgroup fetches 128 bytes of the inner dimension a step, and two others each own 64
// rows. The blocks form clusters of two, whose jobs have equally many steps. If those also have the
// same right factor, each block fetches half of it for both.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90.hpp>

#include "common/cuda/launch.cuh"
#include "common/cuda/staging.cuh"
#include "common/sm90/matrix_map.cuh"
#include "common/sm90/pipeline.cuh"
#include "common/sm90/wgmma.cuh"

namespace pk::sm90::product {

constexpr int kPanel = 64, kLeftPanels = 2, kRightPanels = 4;
constexpr int kJobRows = kLeftPanels * kPanel, kJobColumns = kRightPanels * kPanel;
constexpr int kStages = 4, kConsumerWarps = kLeftPanels * kWarpgroupWarps;
constexpr int kThreads = (1 + kLeftPanels) * kWarpgroupThreads;
constexpr int kPanelSums = kPanel / 2;  // A thread's share of a panel's columns.

using Panel = Tile<uint16_t, kPanel, kPanel>;  // Or of twice as many bytes in a row.

struct Stage {
  Panel left[kLeftPanels], right[kRightPanels];
};

struct Position {
  int down, across;
};

// Jobs run down bands of rows, so that those running together share both factors in L2.
__device__ inline Position banded(unsigned index, unsigned down, unsigned across) {
  constexpr unsigned kBand = 16;
  const unsigned bands = max(1u, (down + kBand / 2) / kBand);
  const unsigned first = min(index / (kBand * across), bands - 1) * kBand;
  const unsigned within = index - first * across;
  const unsigned height = first + kBand < bands * kBand ? kBand : down - first;
  return {int(first + within % height), int(within / height)};
}

// A warp's 16 rows go out through these, a panel's columns at a time.
template <int kBuffers>
struct StoreBuffers {
  Tile<uint16_t, cuda::kMmaRows, kPanel> tiles[kConsumerWarps][kBuffers];

  // `count` is the number of this warp's earlier stores, modulo 2.
  template <typename T>
  __device__ void store(const float* sums, int warp, int count, const MatrixMap& map, Origin origin,
                        int row, int column, bool adds = false) {
    using cuda::lane;
    auto& tile = tiles[warp][count % kBuffers];
    const unsigned own = tile.offset(lane() % 16, lane() / 16 * 8);
    if (lane() == 0) cute::tma_store_wait<kBuffers - 1>();
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kPanel; first += 16) {
      const auto pack = cuda::Pack<T, 8>::rounded(sums + first / 2);
      cute::SM90_U32x4_STSM_N::copy(
          pack.words[0], pack.words[1], pack.words[2], pack.words[3],
          cuda::at_byte<cute::uint128_t>(&tile, tile.moved(own, 0, first)));
    }
    cutlass::arch::fence_view_async_shared();
    __syncwarp();
    row += warp * cuda::kMmaRows;
    if (lane() == 0)
      adds ? map.add(&tile, origin, row, column) : map.store(tile, origin, row, column);
  }
};

// A block's jobs are index, index + gridDim.x and so on, while this holds. Its partner's are
// index ^ 1, so if `jobs` is odd, the job of that index must exist and store nothing.
__device__ inline bool has_job(unsigned index, unsigned jobs) { return (index & ~1u) < jobs; }

// Work has `Shared`, with a Pipeline<kStages> called `pipeline`, produce(p, s, warp) and
// consume(p, s, warp). One warp could not start all of a step's copies in a step's time, so each
// producer warp expects its own. If the product `gathers`, all their threads commit copies too.
template <typename Work, typename P>
__global__ __launch_bounds__(kThreads, 1) void product_kernel(const __grid_constant__ P p) {
  extern __shared__ __align__(1024) char memory[];
  auto& s = *reinterpret_cast<typename Work::Shared*>(memory);
  const int warp = cuda::uniform(threadIdx.x / cuda::kWarp);
  if (threadIdx.x == 0) {
    // Unless a count is constant CUTLASS asserts, and any call makes ptxas serialise wgmma.
    p.gathers ? s.pipeline.init(kWarpgroupWarps + kWarpgroupThreads, 2 * kConsumerWarps)
              : s.pipeline.init(kWarpgroupWarps, 2 * kConsumerWarps);
    cutlass::arch::fence_barrier_init();
  }
  cute::cluster_sync();
  if (warp < kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<Work::kProducerRegisters>();
    Work::produce(p, s, warp);
    __syncwarp();
  } else {
    cutlass::arch::warpgroup_reg_alloc<252 - Work::kProducerRegisters / 2>();
    Work::consume(p, s, warp - kWarpgroupWarps);
    cute::tma_store_wait<0>();
    __syncwarp();
  }
  meet_cluster();  // The partner's last arrivals must find this block.
}

template <typename Work, typename P>
int launch_product(const P& p, int64_t most_jobs, const pk_launch* context) {
  static_assert(sizeof(typename Work::Shared) <= 227 << 10);
  const int64_t pairs =
      lesser(ceil_div(most_jobs, 2), greater(1, cuda::multiprocessor_count() / 2));
  const cuda::Grid grid{2 * pairs, kThreads, sizeof(typename Work::Shared), 2};
  return cuda::launch(product_kernel<Work, P>, grid, context, p);
}

}  // namespace pk::sm90::product
