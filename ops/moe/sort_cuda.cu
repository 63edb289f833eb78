// The sort of schedule.h on the GPU, in one launch. Each expert's thread block reads all the pairs:
// it counts those of earlier experts, and then places its own. One more block makes the schedule,
// and others store the tables of experts.
#include "ops/moe/device_cuda.cuh"

namespace pk::moe {
namespace {

using namespace pk::cuda;

constexpr int kThreads = 1024;

__device__ int sum_of_lanes(int value) { return __reduce_add_sync(kAllLanes, value); }

// Calls body(pair, expert) for this warp's run of pairs in order. Beyond it both are -1.
template <bool kIsDense, int kInFlight, typename Body>
__device__ void for_own_pairs(const Sorting& s, const Body& body) {
  const int64_t each = ceil_div(s.schedule.rows, kThreads) * kWarp;
  const int64_t begin = threadIdx.x / kWarp * each, end = lesser(s.schedule.rows, begin + each);
  for (int64_t first = begin; first < end; first += kInFlight * kWarp) {
    int experts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t pair = first + i * kWarp + lane();
      experts[i] = pair >= end ? Sorting::kSkipped
                   : kIsDense  ? static_cast<const int32_t*>(s.experts.data)[pair]
                               : s.expert_of(pair);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t pair = first + i * kWarp + lane();
      body(pair < end ? pair : -1, experts[i]);
    }
  }
}

template <bool kIsDense, int kInFlight>
__device__ void place_pairs(const Sorting& s, unsigned expert) {
  __shared__ int earlier_of_warps[kWarp], own_of_warps[kWarp];
  const int warp = threadIdx.x / kWarp;
  int earlier = 0, own = 0;
  for_own_pairs<kIsDense, kInFlight>(
      s, [&](int64_t, unsigned other) { earlier += other < expert, own += other == expert; });
  earlier = sum_of_lanes(earlier), own = sum_of_lanes(own);
  if (lane() == 0) earlier_of_warps[warp] = earlier, own_of_warps[warp] = own;
  __syncthreads();
  int64_t next =
      sum_of_lanes(earlier_of_warps[lane()] + (lane() < warp ? own_of_warps[lane()] : 0));
  if (own == 0) return;
  for_own_pairs<kIsDense, kInFlight>(s, [&](int64_t pair, unsigned other) {
    const unsigned found = __ballot_sync(kAllLanes, other == expert);
    if (other == expert) {
      const int64_t row = next + __popc(found & ((1u << lane()) - 1));
      s.row_of_pair[pair] = row, s.token_of_row[row] = unsigned(pair) / unsigned(s.k);
    }
    next += __popc(found);
  });
}

// The sum of this thread's value and those before it. `total` is raised by all of them.
__device__ int running_sum(int value, int& total) {
  __shared__ int of_warps[kWarp];
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane() >= distance) value += earlier;
  }
  __syncthreads();
  if (lane() == kWarp - 1) of_warps[threadIdx.x / kWarp] = value;
  __syncthreads();
  value += total + sum_of_lanes(lane() < threadIdx.x / kWarp ? of_warps[lane()] : 0);
  total += sum_of_lanes(of_warps[lane()]);
  return value;
}

template <bool kIsDense, int kInFlight>
__device__ void make_schedule(const Sorting& s) {
  __shared__ unsigned counts[kThreads];
  const Schedule& schedule = s.schedule;
  int rows = 0, tiles = 0;
  if (threadIdx.x == 0) schedule.starts[0] = schedule.first_tiles[0] = 0;
  for (int first = 0; first == 0 || first < schedule.experts; first += kThreads) {
    counts[threadIdx.x] = 0;
    __syncthreads();
    for_own_pairs<kIsDense, kInFlight>(s, [&](int64_t pair, int expert) {
      if (expert >= 0 && expert < schedule.experts) {
        if (unsigned(expert - first) < kThreads) atomicAdd(counts + expert - first, 1);
      } else if (pair >= 0) {
        s.row_of_pair[pair] = expert == Sorting::kSkipped ? Sorting::kSkipped : Sorting::kInvalid;
      }
    });
    __syncthreads();
    const int own = counts[threadIdx.x], expert = first + threadIdx.x;
    const int own_tiles = (own + schedule.tile_rows - 1u) / schedule.tile_rows;
    const int end = running_sum(own, rows), end_tile = running_sum(own_tiles, tiles);
    if (expert >= schedule.experts) continue;
    schedule.starts[expert + 1] = end, schedule.first_tiles[expert + 1] = end_tile;
    schedule.claim_tiles(expert, end_tile - own_tiles, end_tile);
  }
}

template <bool kIsDense, int kInFlight>
__global__ __launch_bounds__(kThreads) void sort_kernel(const Sorting s,
                                                        const __grid_constant__ TableParts tables) {
  const int part = blockIdx.x - 1;
  if (part < 0) return make_schedule<kIsDense, kInFlight>(s);
  part < tables.count ? tables.store(part)
                      : place_pairs<kIsDense, kInFlight>(s, part - tables.count);
}

}  // namespace

void Gpu::sort(const Sorting& s) {
  if (status != PK_OK) return;
  const int64_t pairs = s.schedule.rows;
  const bool is_dense = s.experts.dtype == PK_INT32 && (s.k == 1 || s.experts.stride[1] == 1) &&
                        (s.k == pairs || s.experts.stride[0] == s.k);
  // A few pairs take as long as fetching the kernel's code does, so theirs is not unrolled.
  const auto kernel = !is_dense               ? sort_kernel<false, 1>
                      : pairs <= 2 * kThreads ? sort_kernel<true, 1>
                                              : sort_kernel<true, 8>;
  status = pairs > INT_MAX ? PK_UNSUPPORTED_LAYOUT
                           : launch(kernel, {1 + unsent_.count + s.schedule.experts, kThreads},
                                    context, s, unsent_);
}

}  // namespace pk::moe
