// y = activation(x w + bias) on Hopper, as y^T = w^T x^T: each lane decodes its 16 bytes of a tile
// into a tensor core's left operand, and x is the right one, in shared memory.
//
// A job is some tokens by some columns, of which a warpgroup owns 64. Four producer warps fetch x,
// the codes and the scales. With too few jobs, the inputs are split among a block's warpgroups and
// a cluster's blocks, which add up their sums in a fixed order through shared memory.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "common/cuda/launch.cuh"
#include "ops/gemm/consumer_sm90.cuh"

namespace pk::gemm::hopper {

constexpr int kXWarp = 2;  // Among the producers.

// Each consumer warp starts a part of the first step towards L2. The producers get there a
// microsecond later, which a product of few tokens notices.
template <typename S>
__device__ void prefetch(const Product& p, const Job& job, int warp) {
  const int top = p.first_step() * S::kStep, down = top / rows_in_tile(S::kBits);
  const Job of_lane = job.of_side<S>(lane()), of_warp = job.of_side<S>(warp / kWarpgroupWarps);
  const int64_t group = (top >> p.group_shift) + warp, column = of_lane.first_column + lane() * 64;
  if (p.has_groups && group < p.groups && lane() < S::kSide && column < p.outputs)
    prefetch_to_l2(static_cast<const uint16_t*>(of_lane.scales) + group * p.scale_pitch + column);
  if (warp < S::kAcross && job.first_column + warp * kTileColumns < p.outputs &&
      cute::elect_one_sync()) {
    bulk_prefetch(p.tile(of_warp, warp, down), min(S::kDown, p.tiles_down - down) * kTileBytes,
                  cache_policy(p.reads_once));
  }
}

// In place of TMA for x, by a whole warp. Other tokens' rows stay stale, and reach no result.
template <typename S, typename P>
__device__ void gather(const P& p, const Job& job, typename S::Shared& s, unsigned& use) {
  const auto* own = lane() < job.tokens ? p.row_of(job.first_token + lane()) : nullptr;
  for (int step = p.first_step(), end = p.end_step(); step < end; ++step, ++use) {
    auto& x = s.ring.x[use % S::kStages];
    const int input = step * S::kStep + lane() * 8;
    static_assert(S::kStep <= kWarp * 8);
    s.pipeline.producer_acquire(use);
    for (int token = 0; token < job.tokens; ++token) {
      const uint64_t row = __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own), token);
      if (lane() * 8 < S::kStep) {
        copy_async<16>(x.at(x.offset(token, lane() * 8)),
                       reinterpret_cast<const uint16_t*>(row) + input, input < p.inputs);
      }
    }
    s.pipeline.producer_commit_copies(use), s.pipeline.producer_commit(use);
  }
}

// A step's scales and zeros. The two sides of a gated shape have their own.
template <typename S>
__device__ void fetch_groups(const Product& p, const Job& job, typename S::Shared& s, int step,
                             unsigned use) {
  constexpr int kParts = 1 + S::kIsGated, kColumns = S::kColumns / kParts;
  const int columns = min(kColumns, p.outputs - job.first_column);
  const int groups = max(1, S::kStep >> p.group_shift);
  const int scale_bytes = p.has_groups ? ceil_div(2 * columns, 16) * 16 : 0;
  const int zero_bytes = ceil_div(columns, 16) * 16;
  const int with_zeros = bool(job.zeros) + (S::kIsGated && job.up_zeros);
  uint64_t* barrier =
      s.pipeline.producer_expect(use, groups * (kParts * scale_bytes + with_zeros * zero_bytes));
  auto& weights = s.ring.weights[use % S::kStages];
#pragma unroll 1
  for (int i = 0; i < groups; ++i) {
    // Beyond the inputs x is zero, and the scales need only be as finite as the last.
    const int64_t group = min((step * S::kStep >> p.group_shift) + i, p.groups - 1);
#pragma unroll
    for (int side = 0; side < kParts; ++side) {
      const Job own = job.of_side<S>(side);
      const int within = side * kColumns, first = own.first_column + within;
      const auto* scales = static_cast<const uint16_t*>(own.scales) + group * p.scale_pitch;
      const auto* zeros = static_cast<const uint8_t*>(own.zeros) + group * p.zero_pitch;
      if (scale_bytes) bulk_load(weights.scales[i] + within, scales + first, scale_bytes, barrier);
      if (own.zeros) bulk_load(weights.zeros[i] + within, zeros + first, zero_bytes, barrier);
    }
  }
}

// One thread of each producer warp runs this. Two fetch the codes.
template <typename S>
__device__ void produce(const Product& p, const Job& job, typename S::Shared& s, int warp,
                        unsigned& use) {
  const int columns = min(S::kColumns, p.outputs - job.first_column);
  const int first_across = warp % 2 * (S::kAcross / 2);
  const int across = max(0, min(S::kAcross / 2, ceil_div(columns, kTileColumns) - first_across));
  const uint64_t policy = cache_policy(p.reads_once);
  for (int step = p.first_step(), end = p.end_step(); step < end; ++step, ++use) {
    auto& weights = s.ring.weights[use % S::kStages];
    s.pipeline.producer_acquire(use);
    if (warp < 2) {
      if (S::kInFlight < S::kStages && use >= S::kInFlight)
        s.pipeline.consumer_wait(use - S::kInFlight);
      const int bytes = min(S::kDown, p.tiles_down - step * S::kDown) * kTileBytes;
      uint64_t* barrier = s.pipeline.producer_expect(use, across * bytes);
      const char* from = p.tile(job.of_side<S>(warp), first_across, step * S::kDown);
#pragma unroll 1
      for (int i = 0; i < across; ++i, from += int64_t{p.tiles_down} * kTileBytes)
        bulk_load(weights.codes[first_across + i], from, bytes, barrier, policy);
    } else if (warp == kXWarp) {
      auto& x = s.ring.x[use % S::kStages];
      uint64_t* barrier = s.pipeline.producer_expect(use, p.fetched_tokens * S::kStep * 2);
      tma_load(x, p.x_map, barrier, step * S::kStep, job.first_token);
    } else {
      fetch_groups<S>(p, job, s, step, use);
    }
  }
}

__device__ inline float4 read_from_block(const float* shared, int rank) {
  float4 values;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(values.x), "=f"(values.y), "=f"(values.z), "=f"(values.w)
               : "r"(cute::set_block_rank(shared_address(shared), rank))
               : "memory");
  return values;
}

// The cluster's consumers share out the job's sums, four columns each.
template <typename T, typename S>
__device__ void add_up(const Product& p, const Job& job, typename S::Shared& s, int warp) {
  constexpr int kQuads = S::kColumns / 4;
  const bool is_dense = p.y.dtype == kDtype<T> && p.y.stride[1] == 1;
  // Whole warps take turns, so that every thread block has work.
  const int first = (warp * p.splits + cute::block_rank_in_cluster()) * kWarp + lane();
  for (int item = first; item < job.tokens * kQuads; item += p.splits * S::kConsumerThreads) {
    const int token = item / kQuads, within = item % kQuads * 4;
    float totals[4] = {};
#pragma unroll 2
    for (int split = 0; split < p.splits; ++split) {
#pragma unroll
      for (int slice = 0; slice < S::kSlices; ++slice) {
        const float4 term = read_from_block(&s.sums[slice][token][within], split);
        totals[0] += term.x, totals[1] += term.y, totals[2] += term.z, totals[3] += term.w;
      }
    }
    if (p.activation) {
#pragma unroll
      for (float& total : totals) total = activated(p.activation, total).value;
    }
    const int row = job.first_token + token, column = job.first_output + job.first_column + within;
    const int left = p.outputs - job.first_column - within;
    T* to = address<T>(p.y, row, column);
    if (is_dense && left >= 4 && reinterpret_cast<uintptr_t>(to) % 8 == 0) {
      Pack<T, 4>::rounded(totals).store(to);
      continue;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i < left) write(totals[i], p.y, row, column + i);
    }
  }
}

template <typename T, typename S, typename P>
__global__ __launch_bounds__(S::kThreads,
                             S::kResident) void product_kernel(const __grid_constant__ P p) {
  extern __shared__ __align__(1024) char memory[];
  auto& s = *reinterpret_cast<typename S::Shared*>(memory);
  const int warp = uniform(threadIdx.x / kWarp) - kWarpgroupWarps;
  int index = cute::cluster_id_in_grid().x;
  constexpr bool kGathers = P::kGathers && !S::kUsesWgmma;
  if (threadIdx.x == 0) {
    if (!kGathers) cute::prefetch_tma_descriptor(&p.x_map);
    s.pipeline.init(kWarpgroupWarps + kGathers * kWarp, S::kWarpgroups * kWarpgroupWarps);
    cutlass::arch::fence_barrier_init();
  }
  Job job = p.template job<S::kTokens, S::kColumns>(index);
  const bool is_persistent = (S::kStoresTiles || S::kStoresElements) && p.is_persistent;
  const int blocks = p.template blocks<S::kColumns>();
  if (job.tokens == 0 || (is_persistent && index >= blocks)) return;
  if (S::kTokens <= 64 && warp >= 0) prefetch<S>(p, job, warp);
  __syncthreads();
  const auto takes_next = [&] {
    if (!is_persistent || (index += blocks) >= p.jobs) return false;
    job = p.template job<S::kTokens, S::kColumns>(index);
    return job.tokens > 0;
  };
  if (warp < 0) {
    if constexpr (S::kRegisters > 0) cutlass::arch::warpgroup_reg_dealloc<40>();
    unsigned use = 0;
    if (kGathers && warp + kWarpgroupWarps == kXWarp) {
      do {
        if constexpr (kGathers) gather<S>(p, job, s, use);
      } while (takes_next());
    } else if (cute::elect_one_sync()) {
      do {
        produce<S>(p, job, s, warp + kWarpgroupWarps, use);
      } while (takes_next());
    }
    __syncwarp();
    if (p.splits > 1) meet_cluster(), meet_cluster();
  } else {
    if constexpr (S::kRegisters > 0) cutlass::arch::warpgroup_reg_alloc<S::kRegisters>();
    Consumer<T, S> consumer(p, s, warp);
    do {
      consumer.multiply(job.of_side<S>(warp / kWarpgroupWarps));
      if (!is_persistent) break;
      if constexpr (S::kStoresTiles) consumer.store_tiles(job);
      if constexpr (S::kIsGated) consumer.gate();
      if constexpr (S::kStoresElements) consumer.store_elements(job);
    } while (takes_next());
    if (is_persistent) return cute::tma_store_wait<0>();
    sync_consumers<S>();
    consumer.share_sums();
    p.splits > 1 ? cute::cluster_sync() : sync_consumers<S>();
    add_up<T, S>(p, job, s, warp);
    if (p.splits > 1) meet_cluster();  // Others may still be reading this block's sums.
  }
}

template <typename S>
bool can_persist(const Product& p, int64_t dtype) {
  return (S::kIsGated || !p.activation) && p.y.dtype == dtype &&
         (S::kStoresElements || (S::kStoresTiles && p.suits_tma_stores));
}

// x is (rows, inputs), dense and aligned. The product has its sizes, y, `jobs` and `splits`, which
// are no more than its steps.
template <typename T, typename S, typename P>
int launch_product(P p, const pk_tensor& x, int64_t rows, const pk_launch* context) {
  const auto describe = [&](CUtensorMap& map, const pk_tensor& tensor, int64_t columns, int tile) {
    const Axis axes[] = {{columns, 1}, {rows, tensor.stride[0]}};
    return make_tensor_map(map, static_cast<T*>(tensor.data), axes, tile);
  };
  const int64_t steps = ceil_div(p.inputs, S::kStep);
  for (int split = 0; split <= p.splits; ++split) p.first_steps[split] = split * steps / p.splits;
  p.is_persistent = p.splits == 1 && can_persist<S>(p, x.dtype);
  p.fetched_tokens = lesser(rows, S::kTokens);
  if (!P::kGathers || S::kUsesWgmma)
    PK_RETURN_IF_FAILED(describe(p.x_map, x, p.inputs, p.fetched_tokens));
  if (S::kStoresTiles && p.is_persistent)
    PK_RETURN_IF_FAILED(describe(p.y_map, p.y, p.outputs, S::kStoredTokens));
  const int64_t blocks = p.is_persistent ? lesser(p.jobs, S::kResident * multiprocessor_count())
                                         : int64_t{p.jobs} * p.splits;
  const Grid grid{blocks, S::kThreads, sizeof(typename S::Shared), p.splits};
  return launch(product_kernel<T, S, P>, grid, context, p);
}

}  // namespace pk::gemm::hopper
