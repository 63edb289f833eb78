// y = activation(x w + bias) with mma.sync, as y^T = w^T x^T: a lane's 16 bytes of a tile decode to
// its fragments of the left operand, and x is first copied into those of the right.
//
// A thread block owns two tiles' columns for up to 32 tokens. Its warps take the tiles down in
// turn, scale each 32 rows' sums in fp32, and add up their totals in a fixed order.
#include "common/cuda/launch.cuh"
#include "common/cuda/mma_sm80.cuh"
#include "ops/gemm/decoder.cuh"
#include "ops/gemm/forward.cuh"

namespace pk::gemm {
namespace {

using namespace pk::cuda;

constexpr int kWarps = 8, kAcross = 2;
constexpr int kFragmentTokens = 8;

// (8 tokens, 32 rows, lane): each lane's two steps of mma.sync.
template <typename T>
__global__ void copy_factors_kernel(const Problem p, Pack<T, 8>* factors, int64_t count) {
  const int64_t index = global_thread(), runs = p.padded_inputs() / kLeastGroup;
  if (index >= count) return;
  const int64_t token = index / kWarp / runs * kFragmentTokens + lane() / 4;
  const int64_t row = index / kWarp % runs * kLeastGroup + lane() % 4 * 2;
  float values[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] = p.factor(token, row + i / 2 * 8 + i % 2);
  factors[index] = Pack<T, 8>::rounded(values);
}

template <typename T, int kBits, int kFragments>
__global__ __launch_bounds__(kWarps* kWarp) void mma_kernel(const Problem p,
                                                            const Pack<T, 8>* factors) {
  constexpr int kRuns = rows_in_tile(kBits) / kLeastGroup, kPairs = 16 / kBits;
  constexpr int kSums = kAcross * kFragments * 4;
  __shared__ float of_warps[kWarps][kSums][kWarp];
  const int64_t blocks_across = ceil_div(p.tiles_across, kAcross);
  const int64_t first_across = blockIdx.x % blocks_across * kAcross;
  const int64_t first_fragment = blockIdx.x / blocks_across * kFragments;
  const int warp = threadIdx.x / kWarp;
  float totals[kSums] = {};
  for (int64_t down = warp; down < p.tiles_down; down += kWarps) {
#pragma unroll
    for (int a = 0; a < kAcross; ++a) {
      const int64_t across = lesser(first_across + a, p.tiles_across - 1);
      const uint4 loaded = reinterpret_cast<const uint4*>(p.tile(across, down))[lane()];
      const uint32_t words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const int64_t group = p.group_of((down * kRuns + run) * kLeastGroup);
        float scales[2];
        uint32_t left[8];
#pragma unroll
        for (int upper = 0; upper < 2; ++upper) {
          const int64_t column =
              lesser(across * kTileColumns + lane() / 4 + 8 * upper, p.outputs - 1);
          scales[upper] = read(p.scales, group, column);
          const Decoder<T, kBits> decoder(p.zero(group, column));
#pragma unroll
          for (int i = upper; i < 8; i += 2)
            left[i] = decoder.steps(words[(8 * run + i) / kPairs], i % kPairs).words[0];
        }
#pragma unroll
        for (int f = 0; f < kFragments; ++f) {
          const Pack<T, 8> right =
              factors[(((first_fragment + f) * p.tiles_down + down) * kRuns + run) * kWarp +
                      lane()];
          float d[4] = {};
#pragma unroll
          for (int step = 0; step < 2; ++step)
            add_mma<T>(d, left + 4 * step, right.words + 2 * step);
#pragma unroll
          for (int i = 0; i < 4; ++i) totals[(a * kFragments + f) * 4 + i] += d[i] * scales[i / 2];
        }
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kSums; ++i) of_warps[warp][i][lane()] = totals[i];
  __syncthreads();
  for (int i = warp; i < kSums; i += kWarps) {
    float sum = 0;
#pragma unroll
    for (int other = 0; other < kWarps; ++other) sum += of_warps[other][i][lane()];
    const int64_t fragment = first_fragment + i / 4 % kFragments;
    const int64_t across = first_across + i / 4 / kFragments;
    p.finish(sum, fragment * kFragmentTokens + lane() % 4 * 2 + i % 2,
             across * kTileColumns + lane() / 4 + i / 2 % 2 * 8);
  }
}

template <typename T, int kFragments>
int forward(const Problem& p, pk_launch* context) {
  constexpr int kThreads = 128;
  const int64_t blocks_down = ceil_div(p.tokens, kFragments * kFragmentTokens);
  const int64_t count = blocks_down * kFragments * p.padded_inputs() / kLeastGroup * kWarp;
  Workspace workspace(context);
  auto* factors = workspace.take<Pack<T, 8>>(count);
  if (!workspace.fits()) return PK_NEEDS_WORKSPACE;
  PK_RETURN_IF_FAILED(launch(copy_factors_kernel<T>, {ceil_div(count, kThreads), kThreads}, context,
                             p, factors, count));
  return launch(p.bits == 4 ? mma_kernel<T, 4, kFragments> : mma_kernel<T, 8, kFragments>,
                {blocks_down * ceil_div(p.tiles_across, kAcross), kWarps * kWarp}, context, p,
                factors);
}

}  // namespace

int forward_with_mma(const Problem& p, pk_launch* launch) {
  return dispatch_among<Half, BFloat16>(p.x.dtype, [&](auto type) {
    using T = decltype(type);
    if (p.tokens <= kFragmentTokens) return forward<T, 1>(p, launch);
    return p.tokens <= 2 * kFragmentTokens ? forward<T, 2>(p, launch) : forward<T, 4>(p, launch);
  });
}

}  // namespace pk::gemm
