// y = a b^T + bias on Hopper, in the frame of common/sm90/product.cuh.
//
// A warpgroup has half of a job's columns, so it reads their scales once for all rows. It
// multiplies a step's 128 inputs for 64 rows at a time, and adds the result to its totals in fp32
// while the other warpgroup's product runs. The scales of blocks are first laid out by step, and
// then arrive with the codes. Other scales are applied at the end.
#include "common/sm90/product.cuh"
#include "ops/fp8/matmul.cuh"

namespace pk::fp8 {
namespace {

using namespace pk::cuda;
using namespace pk::sm90;
using namespace pk::sm90::product;

constexpr int kHalfSums = 2 * kPanelSums;

template <int kA, int kB>
using Atom = std::tuple_element_t<
    2 * kA + kB,
    std::tuple<gmma::MMA_64x128x32_F32E4M3E4M3_SS_TN<>, gmma::MMA_64x128x32_F32E4M3E5M2_SS_TN<>,
               gmma::MMA_64x128x32_F32E5M2E4M3_SS_TN<>, gmma::MMA_64x128x32_F32E5M2E5M2_SS_TN<>>>;

// How many of b's scales a step of a job has: none, one for each half and padding, or all.
enum StepScales { kNone = 0, kOfHalves = 4, kOfColumns = kJobColumns };

StepScales step_scales(const pk_fp8_matmul_params& p) {
  if (!has_blocks(p.a.scaling) && !has_blocks(p.b.scaling)) return kNone;
  return p.b.scaling == PK_BY_TENSOR || p.b.scaling == PK_BY_BLOCK_2D ? kOfHalves : kOfColumns;
}

struct Product : pk_fp8_matmul_params {
  MatrixMap a_map, b_map, y_map;
  const float *a_scales, *b_scales;  // (job down or across, step, row or column)
  static constexpr bool gathers = false;
  int down, across, steps;
  bool stores_panels;

  __device__ unsigned jobs() const { return down * across; }

  // Beyond the last job, one without rows.
  __device__ Position job(unsigned index) const {
    const Position own = banded(min(index, jobs() - 1), down, across);
    return {index < jobs() ? own.down : down, own.across};
  }
};

template <int kA, int kB, StepScales kScales>
struct Work {
  static constexpr int kProducerRegisters = 24;

  struct Scales {
    alignas(16) float a[kJobRows], b[kScales ? kScales : 4];
  };

  struct Shared {
    Stage stages[kStages];
    StoreBuffers<kScales == kOfColumns ? 1 : 2> buffers;
    Scales scales[kStages];
    Pipeline<kStages> pipeline;
  };

  // The warps fetch b's two halves, a, and the scales.
  __device__ static void produce(const Product& p, Shared& s, int warp) {
    if (!cute::elect_one_sync()) return;
    for (unsigned index = blockIdx.x, use = 0; has_job(index, p.jobs()); index += gridDim.x) {
      const Position job = p.job(index);
      const bool shares = p.job(index ^ 1).across == job.across;
#pragma unroll 1
      for (int step = 0; step < p.steps; ++step, ++use) {
        Stage& stage = s.stages[use % kStages];
        Scales& scales = s.scales[use % kStages];
        s.pipeline.producer_acquire(use);
        const int bytes = warp < 3 ? 2 * sizeof(Panel) : kScales ? sizeof(Scales) : 0;
        uint64_t* barrier = s.pipeline.producer_expect(use, bytes);
        if (warp < 2) {
          if (shares && warp != blockIdx.x % 2) continue;
          p.b_map.load(stage.right + 2 * warp, barrier, {},
                       job.across * kJobColumns + warp * kBlock, step * kBlock, shares);
        } else if (warp == 2) {
          p.a_map.load(stage.left, barrier, {}, job.down * kJobRows, step * kBlock);
        } else if (kScales) {
          const int64_t down = min(job.down, p.down - 1), across = job.across;
          bulk_load(scales.a, p.a_scales + (down * p.steps + step) * kJobRows, sizeof(scales.a),
                    barrier);
          bulk_load(scales.b, p.b_scales + (across * p.steps + step) * kScales, sizeof(scales.b),
                    barrier);
        }
      }
    }
  }

  __device__ static void consume(const Product& p, Shared& s, int warp) {
    const int side = warp / kWarpgroupWarps;
    const auto left = operand_in_cluster<gmma::Major::K>(s.stages[0].left[0]);
    const auto right = operand_in_cluster<gmma::Major::K>(s.stages[0].right[2 * side]);
    float sums[kHalfSums] = {};
    unsigned stage = 0;  // Its distance from the first, in a descriptor's units.
    s.pipeline.consumer_wait(0);
    for (unsigned index = blockIdx.x, use = 0; has_job(index, p.jobs()); index += gridDim.x) {
      float totals[2 * kHalfSums] = {};
      const int steps_with_next = p.steps - !has_job(index + gridDim.x, p.jobs());
      for (int step = 0; step < p.steps; ++step, ++use) {
        const Scales& scales = s.scales[use % kStages];
        float2 of_columns[kHalfSums / 4];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          fence_registers(sums);
          wgmma_slab<Atom<kA, kB>>(sums, left.moved(stage + half * sizeof(Panel) / 16),
                                   right.moved(stage), false);
          float factors[2];
#pragma unroll
          for (int lower = 0; kScales && lower < 2; ++lower) {
            factors[lower] =
                scales.a[own_row(warp, half, lower)] * (kScales == kOfHalves ? scales.b[side] : 1);
          }
#pragma unroll
          for (int i = 0; kScales == kOfColumns && !half && i < kHalfSums / 4; ++i)
            of_columns[i] =
                reinterpret_cast<const float2*>(scales.b + side * kBlock)[4 * i + lane() % 4];
          // The next step is made ready while the tensor cores work.
          if (half) stage = (use + 1) % kStages * (sizeof(Stage) / 16);
          if (half && step < steps_with_next) s.pipeline.consumer_wait(use + 1);
          wgmma_wait<0>(sums);
          if (half) s.pipeline.consumer_release_in_pair(use);
          add(totals + half * kHalfSums, sums, factors, of_columns);
        }
      }
      store(p, s, warp, p.job(index), totals);
    }
  }

  __device__ static int own_row(int warp, int half, int lower) {
    return half * kPanel + warp % kWarpgroupWarps * kMmaRows + lane() / 4 + 8 * lower;
  }

  __device__ static void add(float* totals, const float* sums, const float* of_rows,
                             const float2* of_columns) {
#pragma unroll
    for (int i = 0; i < kHalfSums; ++i) {
      const float2& pair = of_columns[i / 4];
      if (kScales == kNone) totals[i] += sums[i];
      if (kScales == kOfHalves) totals[i] += sums[i] * of_rows[i / 2 % 2];
      // From nvcc 12.9, a run of FFMA yields to the other warps, and a run of FMUL does not.
      if (kScales == kOfColumns)
        totals[i] += fmaf(sums[i], of_rows[i / 2 % 2], 0) * (i % 2 ? pair.y : pair.x);
    }
  }

  __device__ static void store(const Product& p, Shared& s, int warp, Position job,
                               float (&totals)[2 * kHalfSums]) {
    const int side = warp / kWarpgroupWarps;
    const int top = job.down * kJobRows, left = job.across * kJobColumns + side * kBlock;
    const bool by_column = kScales == kNone && p.b.scaling == PK_BY_ROW;
    float factors[4] = {1, 1, 1, 1};
#pragma unroll
    for (int i = 0; kScales == kNone && i < 4; ++i) {
      factors[i] = inverse_scale(p.a, lesser(top + own_row(warp, i / 2, i % 2), p.rows - 1), 0) *
                   (by_column ? 1 : inverse_scale(p.b, 0, 0));
    }
    if (by_column || p.bias.data) {
      finish_columns(p, left, by_column, factors, totals);
    } else if (kScales == kNone) {
#pragma unroll
      for (int i = 0; i < 2 * kHalfSums; ++i) totals[i] *= factors[i / kHalfSums * 2 + i / 2 % 2];
    }
    if (!p.stores_panels)
      return store_pairs(p, top + own_row(warp, 0, 0), left + lane() % 4 * 2, totals);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto store_as = [&](auto type) {
        s.buffers.template store<decltype(type)>(totals + i * kPanelSums, warp, i, p.y_map, {},
                                                 top + (i / 2 - side) * kPanel,
                                                 left + i % 2 * kPanel, p.adds);
      };
      p.y.dtype == PK_FLOAT16 ? store_as(Half()) : store_as(BFloat16());
    }
  }

  // Each lane reads every 32nd column's scale and bias, for the whole warp.
  __device__ static void finish_columns(const Product& p, int left, bool by_column,
                                        const float* factors, float* totals) {
    float scales[kBlock / kWarp], biases[kBlock / kWarp];
#pragma unroll
    for (int i = 0; i < kBlock / kWarp; ++i) {
      const int column = lesser(left + i * kWarp + lane(), p.columns - 1);
      scales[i] = by_column ? *address<float>(p.b.inverse_scales, column) : 1;
      biases[i] = read_or_zero(p.bias, column);
    }
#pragma unroll
    for (int i = 0; i < kPanelSums; ++i) {
      const int owner = i / 2 % 4 * 8 + lane() % 4 * 2 + i % 2;
      const float scale = __shfl_sync(kAllLanes, scales[i / 8], owner);
      const float bias = __shfl_sync(kAllLanes, biases[i / 8], owner);
#pragma unroll
      for (int row = 0; row < 4; ++row) {
        float& total = totals[row / 2 * kHalfSums + i / 2 * 4 + row % 2 * 2 + i % 2];
        total = total * (factors[row] * scale) + bias;
      }
    }
  }

  __device__ static void put(const Product& p, float total, int row, int column) {
    if (p.adds) total += read(p.y, row, column);
    write(total, p.y, row, column);
  }

  // For fp32, and for rows that TMA cannot address. The panels move to the front in turn.
  __device__ static void store_pairs(const Product& p, int row, int column, float* totals) {
    const bool are_whole =
        p.y.dtype == PK_FLOAT32 && p.y.stride[1] == 1 &&
        (p.y.stride[0] | p.columns | reinterpret_cast<uintptr_t>(p.y.data) / 4) % 2 == 0;
#pragma unroll 1
    for (int panel = 0; panel < 4; ++panel) {
#pragma unroll
      for (int i = 0; i < kPanelSums; i += 2) {
        const int own_row = row + panel / 2 * kPanel + i / 2 % 2 * 8;
        const int own = column + panel % 2 * kPanel + i / 4 * 8;
        if (own_row >= p.rows || own >= p.columns) continue;
        if (are_whole) {
          float* to = address<float>(p.y, own_row) + own;
          if (p.adds) atomicAdd(to, totals[i]), atomicAdd(to + 1, totals[i + 1]);
          if (!p.adds) *reinterpret_cast<float2*>(to) = {totals[i], totals[i + 1]};
        } else {
          put(p, totals[i], own_row, own);
          if (own + 1 < p.columns) put(p, totals[i + 1], own_row, own + 1);
        }
      }
#pragma unroll
      for (int i = kPanelSums; i < 2 * kHalfSums; ++i) totals[i - kPanelSums] = totals[i];
    }
  }
};

int64_t a_scale_floats(const pk_fp8_matmul_params& p) {
  return step_scales(p) ? ceil_div(p.rows, kJobRows) * kJobRows * ceil_div(p.inner, kBlock) : 0;
}

int lay_out_scales(const pk_fp8_matmul_params& p, float* scales, pk_launch* context) {
  const int64_t of_a = a_scale_floats(p), steps = ceil_div(p.inner, kBlock), width = step_scales(p);
  return for_each(wgmma_scale_floats(p), context, [=] __device__(int64_t index) {
    const bool is_a = index < of_a;
    const int64_t own = is_a ? index : index - of_a, size = is_a ? kJobRows : width;
    const int64_t first = own / size / steps * (is_a ? kJobRows : kJobColumns);
    const int64_t row = first + own % size * (size == kOfHalves ? kBlock : 1);
    scales[index] = is_a ? inverse_scale(p.a, lesser(row, p.rows - 1), own / size % steps)
                         : inverse_scale(p.b, lesser(row, p.columns - 1), own / size % steps);
  });
}

}  // namespace

int64_t wgmma_scale_floats(const pk_fp8_matmul_params& p) {
  return a_scale_floats(p) +
         ceil_div(p.columns, kJobColumns) * step_scales(p) * ceil_div(p.inner, kBlock);
}

int multiply_with_wgmma(const pk_fp8_matmul_params& params, float* scales, pk_launch* context) {
  Product p{params};
  p.a_scales = scales, p.b_scales = scales + a_scale_floats(p);
  p.steps = ceil_div(p.inner, kBlock);
  p.down = ceil_div(p.rows, kJobRows), p.across = ceil_div(p.columns, kJobColumns);
  p.stores_panels = p.y.dtype != PK_FLOAT32 && has_aligned_rows(p.y, p.rows, p.columns);
  const auto describe = [&](MatrixMap& map, const pk_tensor& codes, int64_t rows) {
    return map.describe(static_cast<uint8_t*>(codes.data), rows, p.inner, codes.stride[0], kBlock);
  };
  PK_RETURN_IF_FAILED(describe(p.a_map, p.a.codes, p.rows));
  PK_RETURN_IF_FAILED(describe(p.b_map, p.b.codes, p.columns));
  if (p.stores_panels) {
    const auto describe_y = [&](auto* y) {
      return p.y_map.describe(y, p.rows, p.columns, p.y.stride[0], kMmaRows);
    };
    PK_RETURN_IF_FAILED(p.y.dtype == PK_FLOAT16 ? describe_y(static_cast<Half*>(p.y.data))
                                                : describe_y(static_cast<BFloat16*>(p.y.data)));
  }
  PK_RETURN_IF_FAILED(lay_out_scales(params, scales, context));
  return with_formats(p, [&](auto a, auto b) {
    constexpr int kA = decltype(a)::value, kB = decltype(b)::value;
    const auto launch = step_scales(p) == kNone ? launch_product<Work<kA, kB, kNone>, Product>
                        : step_scales(p) == kOfHalves
                            ? launch_product<Work<kA, kB, kOfHalves>, Product>
                            : launch_product<Work<kA, kB, kOfColumns>, Product>;
    return launch(p, int64_t{p.down} * p.across, context);
  });
}

}  // namespace pk::fp8
