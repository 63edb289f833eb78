// y = a b^T + bias with mma.sync. A thread block owns 128 x 128 of y, and steps along the inner
// dimension by 128, two steps behind its copies. After each step it scales the sums, in fp32.
//
// The fragments of two 8-bit neighbours lie as those of one half, so the tiles are of halves.
#include "common/cuda/mma_sm80.cuh"
#include "ops/fp8/matmul.cuh"

#if PK_FP8

namespace pk::fp8 {

template <int kA, int kB>
struct Formats {};

}  // namespace pk::fp8

#define PK_FP8_ATOM(A, B, types)                                                                \
  template <>                                                                                   \
  struct pk::cuda::MmaAtom<pk::fp8::Formats<A, B>> {                                            \
    __device__ static void fma(float& d0, float& d1, float& d2, float& d3, uint32_t a0,         \
                               uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0, uint32_t b1, \
                               float c0, float c1, float c2, float c3) {                        \
      asm("mma.sync.aligned.m16n8k32.row.col.f32." types                                        \
          ".f32 "                                                                               \
          "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};"                 \
          : "=f"(d0), "=f"(d1), "=f"(d2), "=f"(d3)                                              \
          : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1), "f"(c0), "f"(c1), "f"(c2),    \
            "f"(c3));                                                                           \
    }                                                                                           \
  }
PK_FP8_ATOM(PK_E4M3, PK_E4M3, "e4m3.e4m3");
PK_FP8_ATOM(PK_E4M3, PK_E5M2, "e4m3.e5m2");
PK_FP8_ATOM(PK_E5M2, PK_E4M3, "e5m2.e4m3");
PK_FP8_ATOM(PK_E5M2, PK_E5M2, "e5m2.e5m2");

namespace pk::fp8 {
namespace {

using namespace pk::cuda;

constexpr int kTile = 128, kWarps = 8, kThreads = kWarps * kWarp, kStages = 3;
constexpr int kPairs = kBlock / 2;

using Sums = WarpTile<kTile, kTile, kWarps>;
using Panel = Tile<Half, kTile, kPairs>;

struct Stage {
  Panel a, b;
};

__device__ void copy(Panel& panel, const pk_tensor& codes, int64_t top, int64_t rows, int64_t strip,
                     int64_t inner) {
  const auto row_address = [&](int row) {
    return reinterpret_cast<const Half*>(address<uint8_t>(codes, top + row, strip * kBlock));
  };
  copy_tile<kThreads>(panel, row_address, codes.stride[0] / 2, lesser(kTile, rows - top),
                      ceil_div(inner - strip * kBlock, 2));
}

template <int kA, int kB>
__global__ __launch_bounds__(kThreads) void mma_kernel(const pk_fp8_matmul_params p) {
  extern __shared__ __align__(1024) char shared[];
  Stage* stages = reinterpret_cast<Stage*>(shared);
  const int64_t across = ceil_div(p.columns, kTile), strips = ceil_div(p.inner, kBlock);
  const int64_t top = blockIdx.x / across * kTile, first = blockIdx.x % across * kTile;
  Sums totals;
  for (int64_t strip = 1 - kStages; strip < strips; ++strip) {
    wait_for_batches<kStages - 2>();
    __syncthreads();  // This step's copies are visible, and the last step's stage is free.
    if (const int64_t ahead = strip + kStages - 1; ahead < strips) {
      copy(stages[ahead % kStages].a, p.a.codes, top, p.rows, ahead, p.inner);
      copy(stages[ahead % kStages].b, p.b.codes, first, p.columns, ahead, p.inner);
    }
    commit_copies();
    if (strip < 0) continue;
    Sums step;
    Stage& stage = stages[strip % kStages];
    step.add_product<Formats<kA, kB>, kPairs, false, false>(stage.a, stage.b);
    Sums::for_each([&](int tile, int i, int row, int column) {
      const float scale = inverse_scale(p.a, lesser(top + row, p.rows - 1), strip) *
                          inverse_scale(p.b, lesser(first + column, p.columns - 1), strip);
      totals.sums[tile][i] += step.sums[tile][i] * scale;
    });
  }
  const auto for_results = [&](const auto& body) {
    Sums::for_each([&](int tile, int i, int row, int column) {
      if (top + row < p.rows && first + column < p.columns)
        body(totals.sums[tile][i], top + row, first + column);
    });
  };
  if (p.adds) for_results([&](float& total, auto... at) { total += read(p.y, at...); });
  for_results([&](float total, int64_t row, int64_t column) {
    write(total + read_or_zero(p.bias, column), p.y, row, column);
  });
}

}  // namespace

int multiply_with_mma(const pk_fp8_matmul_params& p, pk_launch* context) {
  const int64_t blocks = ceil_div(p.rows, kTile) * ceil_div(p.columns, kTile);
  return with_formats(p, [&](auto a, auto b) {
    return launch(mma_kernel<decltype(a)::value, decltype(b)::value>,
                  {blocks, kThreads, kStages * sizeof(Stage)}, context, p);
  });
}

}  // namespace pk::fp8

#endif
