// The grouped products (products.h) on Hopper, in the frame of common/sm90/product.cuh.
//
// TMA fetches every factor but rows that have yet to be gathered, which the producer warpgroup
// copies itself. A gated product's four right panels are two of `gate` and the same two of `up`.
#if PK_CLUSTERS
#include "common/sm90/product.cuh"
#include "ops/moe/device_cuda.cuh"

namespace pk::moe {
namespace {

using namespace pk::cuda;
using namespace pk::sm90;
using namespace pk::sm90::product;
using gmma::Major;
using Sums = float[kRightPanels * kPanelSums];

static_assert(kJobRows == kTileRows);

struct Memory {
  Stage stages[kStages];
  StoreBuffers<2> buffers;
  Pipeline<kStages> pipeline;
};

// Leaves the last step in flight.
template <typename T, Major kLeft, Major kRight>
__device__ void start_product(Sums& sums, Memory& s, int warp, int steps, unsigned& use) {
  __builtin_assume(steps > 0);
  for (int step = 0; step < steps; ++step, ++use) {
    Stage& stage = s.stages[use % kStages];
    const auto left = operand_in_cluster<kLeft>(stage.left[warp / kWarpgroupWarps]);
    const auto right = operand_in_cluster<kRight>(stage.right[0]);
    s.pipeline.consumer_wait(use);
    wgmma_slab<typename Atoms<T, kJobColumns>::template SS<kLeft, kRight>>(sums, left, right,
                                                                           step > 0);
    cute::warpgroup_wait<1>();
    if (step > 0) s.pipeline.consumer_release_in_pair(use - 1);
  }
}

__device__ void finish_product(Sums& sums, Memory& s, unsigned use) {
  wgmma_wait<0>(sums);
  s.pipeline.consumer_release_in_pair(use - 1);
}

struct RowJob {
  int expert, first, end, column;
};

struct OfRows : RowProduct {
  MatrixMap left_map, right_maps[2], out_map, sums_maps[2];  // The second right one is of `up`.
  int across, steps_each;
  bool gathers;
  bool reads_once;  // Experts have few rows.

  __device__ int steps() const {
    return epilogue == Epilogue::kWithUp ? 2 * steps_each : steps_each;
  }
  __device__ unsigned jobs() const { return schedule.first_tiles[schedule.experts] * across; }
  __device__ unsigned blocks(unsigned count) const {
    return reads_once ? with_equal_shares(count, 2) : gridDim.x;
  }
  PK_INLINE int job_columns() const {
    return epilogue == Epilogue::kGated ? kJobColumns / 2 : kJobColumns;
  }

  // Beyond the last job, that one's columns without rows.
  __device__ RowJob job(unsigned wanted, unsigned count) const {
    const unsigned index = min(wanted, count - 1);
    const int expert = schedule.expert_of_tile[index / across];
    const int first_tile = schedule.first_tiles[expert], end = schedule.starts[expert + 1];
    const Position own =
        banded(index - first_tile * across, schedule.first_tiles[expert + 1] - first_tile, across);
    const int first = schedule.starts[expert] + own.down * kJobRows;
    return {expert, first, wanted < count ? min(end, first + kJobRows) : first,
            own.across * job_columns()};
  }
};

// Each thread of the producer warpgroup copies one chunk of every 16th row.
class Gatherer {
  static constexpr int kChunk = 8, kChunks = kPanel / kChunk;
  static constexpr int kRowsAtOnce = kWarpgroupThreads / kChunks, kRows = kJobRows / kRowsAtOnce;

 public:
  __device__ void start(const OfRows& p, const RowJob& job) {
    const int first = job.first + threadIdx.x / kChunks;
    count_ = ceil_div(max(0, job.end - first), kRowsAtOnce);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int64_t token = i < count_ ? p.left.token_of_row[first + i * kRowsAtOnce] : 0;
      from_[i] = address<uint16_t>(p.left.tensor, token) + within();
    }
  }

  // The stage's other rows stay stale, and reach only results that are not stored.
  __device__ void copy(Stage& stage, int inner, int end) const {
    char* to = stage.left[0].at(Panel::offset(threadIdx.x / kChunks, within()));
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (i < count_)
        copy_async<16>(to + i * kRowsAtOnce * kSwizzleBytes, from_[i] + inner,
                       inner + within() < end);
    }
  }

 private:
  __device__ static int within() { return threadIdx.x % kChunks * kChunk; }

  const uint16_t* from_[kRows];
  int count_;
};

template <typename T, Major kRight>
struct RowWork {
  using Shared = Memory;
  static constexpr int kProducerRegisters = 72;

  // Each warp fetches one right panel, unless the partner does, and two of them a left one.
  __device__ static void produce(const OfRows& p, Memory& s, int warp) {
    const unsigned jobs = p.jobs(), blocks = p.blocks(jobs);
    if (blockIdx.x >= blocks) return;
    const bool is_gated = p.epilogue == Epilogue::kGated, is_partners = warp / 2 != blockIdx.x % 2;
    Gatherer gatherer;
    for (unsigned index = blockIdx.x, use = 0; has_job(index, jobs); index += blocks) {
      const RowJob job = p.job(index, jobs);
      if (p.gathers) gatherer.start(p, job);
      const RowJob partner = p.job(index ^ 1, jobs);
      const bool shares = uniform(partner.expert == job.expert && partner.column == job.column);
      const int row = uniform(job.first + warp % 2 * kPanel);
      const int column = uniform(job.column + (is_gated ? warp % 2 : warp) * kPanel);
      const bool has_left = uniform(!p.gathers && is_partners && row < job.end);
      for (int second = 0; second <= (p.epilogue == Epilogue::kWithUp); ++second) {
        const bool is_up = is_gated ? warp >= 2 : second;
        const MatrixMap& map = p.right_maps[is_up];
        const Origin origin = uniform(map.at((is_up ? p.up : p.right).dense(job.expert).data));
#pragma unroll 1
        for (int inner = 0; inner < int(p.inner); inner += kPanel, ++use) {
          Stage& stage = s.stages[use % kStages];
          s.pipeline.producer_acquire(use);
          if (cute::elect_one_sync()) {
            uint64_t* barrier = s.pipeline.producer_expect(use, (1 + has_left) * sizeof(Panel));
            if (!shares || !is_partners) {
              map.load(stage.right + warp, barrier, origin, kRight == Major::K ? column : inner,
                       kRight == Major::K ? inner : column, shares);
            }
            if (has_left)
              p.left_map.load(stage.left + warp % 2, barrier, {}, row,
                              second * int(p.inner) + inner);
          }
          if (p.gathers)
            gatherer.copy(stage, inner, p.inner), s.pipeline.producer_commit_copies(use);
        }
      }
    }
  }

  __device__ static void consume(const OfRows& p, Memory& s, int warp) {
    const unsigned jobs = p.jobs(), blocks = p.blocks(jobs);
    if (blockIdx.x >= blocks || !has_job(blockIdx.x, jobs)) return;
    Sums sums = {};
    RowJob next = p.job(blockIdx.x, jobs);
    for (unsigned index = blockIdx.x, use = 0; has_job(index, jobs); index += blocks) {
      const RowJob job = next;
      if (uniform(job.first + warp / kWarpgroupWarps * kPanel >= job.end)) {
        for (int step = 0; step < p.steps(); ++step, ++use)
          s.pipeline.consumer_wait(use), s.pipeline.consumer_release_in_pair(use);
        next = p.job(index + blocks, jobs);
        continue;
      }
      start_product<T, Major::K, kRight>(sums, s, warp, p.steps(), use);
      next = p.job(index + blocks, jobs);
      finish_product(sums, s, use);
      if (job.first + warp * kMmaRows < job.end) store(p, s, warp, job, sums);
    }
  }

  __device__ static void store(const OfRows& p, Memory& s, int warp, const RowJob& job,
                               Sums& sums) {
    const auto store_panel = [&](const MatrixMap& map, const float* values, int panel) {
      s.buffers.store<T>(values, warp, panel, map, map.ending_at(job.end), job.first,
                         job.column + panel * kPanel);
    };
    if (p.epilogue == Epilogue::kGated) {
      if (p.sums.data) {
#pragma unroll
        for (int i = 0; i < kRightPanels; ++i)
          store_panel(p.sums_maps[i / 2], sums + i * kPanelSums, i % 2);
      }
      with_activation(p.activation, [&](auto activation) {
#pragma unroll
        for (int panel = 0; panel < 2; ++panel) {
          float values[kPanelSums];
#pragma unroll
          for (int i = 0; i < kPanelSums; ++i) {
            values[i] = gemm::activated(activation, sums[panel * kPanelSums + i]).value *
                        sums[(2 + panel) * kPanelSums + i];
          }
          store_panel(p.out_map, values, panel);
        }
      });
    } else if (p.bias.data || p.activation) {
      store_finished(p, warp, job, sums, store_panel);
    } else {
#pragma unroll
      for (int i = 0; i < kRightPanels; ++i) store_panel(p.out_map, sums + i * kPanelSums, i);
    }
  }

  // One copy of the code serves all panels, which move to the front in turn.
  template <typename Store>
  __device__ static void store_finished(const OfRows& p, int warp, const RowJob& job, Sums& sums,
                                        const Store& store_panel) {
#pragma unroll 1
    for (int panel = 0; panel < kRightPanels; ++panel) {
#pragma unroll
      for (int i = 0; i < kPanelSums; ++i) {
        const int row = min(job.first + warp * kMmaRows + lane() / 4 + i / 2 % 2 * 8, job.end - 1);
        const int column =
            lesser(job.column + panel * kPanel + i / 4 * 8 + lane() % 4 * 2 + i % 2, p.columns - 1);
        const float other = p.epilogue == Epilogue::kSlope ? read(p.other, row, column) : 0;
        sums[i] = finished(p.epilogue, p.activation,
                           sums[i] + read_or_zero(p.bias, job.expert, column), other);
      }
      store_panel(p.out_map, sums, panel);
#pragma unroll
      for (int i = kPanelSums; i < kRightPanels * kPanelSums; ++i) sums[i - kPanelSums] = sums[i];
    }
  }

  template <typename Body>
  __device__ static void with_activation(int activation, const Body& body) {
    if (activation == PK_EPILOGUE_SILU)
      return body(std::integral_constant<int, PK_EPILOGUE_SILU>());
    if (activation == PK_EPILOGUE_GELU)
      return body(std::integral_constant<int, PK_EPILOGUE_GELU>());
    if (activation == PK_EPILOGUE_RELU)
      return body(std::integral_constant<int, PK_EPILOGUE_RELU>());
    body(std::integral_constant<int, PK_EPILOGUE_NONE>());
  }
};

struct WeightJob {
  int expert, first, end, input, output;

  // An idle expert's one step is of zeros.
  __device__ int steps() const { return max(1, ceil_div(end - first, kPanel)); }
};

struct OfWeights : WeightGradient {
  MatrixMap maps[2], out_map;  // Left and right.
  static constexpr bool gathers = false;
  int down, across;  // `down` is even, so that a pair shares its right factor.

  PK_INLINE int64_t jobs() const { return schedule.experts * down * across; }

  __device__ WeightJob job(unsigned index) const {
    const int expert = lesser(index / (down * across), schedule.experts - 1);
    const Position own = banded(index % (down * across), down, across);
    return {expert, int(schedule.starts[expert]), int(schedule.starts[expert + 1]),
            own.down * kJobRows, own.across * kJobColumns};
  }
};

template <typename T>
struct WeightWork {
  using Shared = Memory;
  static constexpr int kProducerRegisters = 56;

  // Two warps each fetch a right panel for both blocks, and the others a left one.
  __device__ static void produce(const OfWeights& p, Memory& s, int warp) {
    const bool is_right = warp < 2;
    const int panel = is_right ? blockIdx.x % 2 * 2 + warp : warp - 2;
    const MatrixMap& map = p.maps[is_right];
    for (unsigned index = blockIdx.x, use = 0; index < p.jobs(); index += gridDim.x) {
      const WeightJob job = p.job(index);
      const Origin origin = uniform(map.ending_at(job.end));
      const int column = uniform((is_right ? job.output : job.input) + panel * kPanel);
      const int first = uniform(job.first), steps = uniform(job.steps());
#pragma unroll 1
      for (int step = 0; step < steps; ++step, ++use) {
        Stage& stage = s.stages[use % kStages];
        s.pipeline.producer_acquire(use);
        if (!cute::elect_one_sync()) continue;
        map.load((is_right ? stage.right : stage.left) + panel,
                 s.pipeline.producer_expect(use, (1 + is_right) * sizeof(Panel)), origin,
                 first + step * kPanel, column, is_right);
      }
    }
  }

  __device__ static void consume(const OfWeights& p, Memory& s, int warp) {
    Sums sums = {};
    WeightJob next = p.job(blockIdx.x);
    for (unsigned index = blockIdx.x, use = 0; index < p.jobs(); index += gridDim.x) {
      const WeightJob job = next;
      start_product<T, Major::MN, Major::MN>(sums, s, warp, uniform(job.steps()), use);
      next = p.job(index + gridDim.x);
      const Origin out = p.out_map.at(p.out.dense(job.expert).data);
      finish_product(sums, s, use);
#pragma unroll
      for (int i = 0; i < kRightPanels; ++i) {
        s.buffers.store<T>(sums + i * kPanelSums, warp, i, p.out_map, out, job.input,
                           job.output + i * kPanel);
      }
    }
  }
};

// Describes matrices, and remembers whether TMA could address them all.
struct Describer {
  int64_t dtype;
  bool succeeded = true;

  void operator()(MatrixMap& map, const pk_tensor& matrix, int64_t rows, int64_t columns,
                  int tile_rows) {
    succeeded = succeeded && matrix.dtype == dtype && has_aligned_rows(matrix, rows, columns) &&
                map.describe(static_cast<uint16_t*>(matrix.data), rows, columns, matrix.stride[0],
                             tile_rows) == PK_OK;
  }
};

}  // namespace

bool Gpu::run_with_wgmma(const RowProduct& product) {
  OfRows p{product};
  const int64_t rows = p.schedule.rows;
  const bool is_gated = p.epilogue == Epilogue::kGated, adds_up = p.epilogue == Epilogue::kWithUp;
  p.across = ceil_div(p.columns, p.job_columns()), p.steps_each = ceil_div(p.inner, kPanel);
  const int64_t most_jobs = p.schedule.most_tiles() * p.across;
  if (!suits_wgmma(greater(rows, most_jobs), 2 * p.inner, p.columns)) return false;
  if (p.schedule.tile_rows != kJobRows || p.epilogue == Epilogue::kAdded) return false;

  const bool is_inner_dense = (p.right.stacked.stride[2] == 1) == p.transposes_right;
  Describer describe{dtype_};
  const auto describe_weights = [&](MatrixMap& map, const Matrices& m) {
    pk_tensor first = aligned_example(m);
    if (is_inner_dense != p.transposes_right) std::swap(first.stride[0], first.stride[1]);
    describe(map, first, is_inner_dense ? p.columns : p.inner, is_inner_dense ? p.inner : p.columns,
             kPanel);
  };
  describe_weights(p.right_maps[0], p.right);
  if (is_gated || adds_up) describe_weights(p.right_maps[1], p.up);
  describe(p.out_map, p.out, rows, p.columns, kMmaRows);
  for (int i = 0; i < 2 && p.sums.data; ++i)
    describe(p.sums_maps[i], from_column(p.sums, i * p.columns), rows, p.columns, kMmaRows);
  const pk_tensor& left = p.left.tensor;
  const bool gathers = p.left.token_of_row;
  if (!gathers) describe(p.left_map, left, rows, adds_up ? 2 * p.inner : p.inner, kPanel);
  if (gathers && (left.dtype != dtype_ || !can_pack(left, 1, 8))) return false;
  if (!describe.succeeded || ((gathers || adds_up) && p.inner % 8)) return false;

  p.gathers = gathers;
  p.reads_once = rows <= p.schedule.experts * kPanel;
  status = dispatch_among<Half, BFloat16>(dtype_, [&](auto type) {
    using T = decltype(type);
    return is_inner_dense ? launch_product<RowWork<T, Major::K>>(p, most_jobs, context)
                          : launch_product<RowWork<T, Major::MN>>(p, most_jobs, context);
  });
  return true;
}

bool Gpu::run_with_wgmma(const WeightGradient& gradient) {
  OfWeights p{gradient};
  p.down = ceil_div(p.inputs, 2 * kJobRows) * 2, p.across = ceil_div(p.outputs, kJobColumns);
  if (!suits_wgmma(greater(p.inputs, p.jobs()), p.schedule.rows, p.outputs)) return false;
  Describer describe{dtype_};
  describe(p.maps[0], p.left.tensor, p.schedule.rows, p.inputs, kPanel);
  describe(p.maps[1], p.right.tensor, p.schedule.rows, p.outputs, kPanel);
  describe(p.out_map, aligned_example(p.out), p.inputs, p.outputs, kMmaRows);
  if (!describe.succeeded || p.left.token_of_row || p.right.token_of_row) return false;
  status = dispatch_among<Half, BFloat16>(dtype_, [&](auto type) {
    return launch_product<WeightWork<decltype(type)>>(p, p.jobs(), context);
  });
  return true;
}

}  // namespace pk::moe
#endif
