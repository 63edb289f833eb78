// dv = invvar * (g - mean(g) - n * mean(g * n)), and the sums of dy * n and dy over rows.
//
// One block on each multiprocessor visits many rows. A thread keeps the same group and columns
// throughout, and sums their weight gradients in registers. It fetches its packs of later rows into
// slots of its own in shared memory, so the bytes in flight take no registers.
//
// Multiprocessors get unequal shares of the bandwidth, and the slow ones must catch up at the end.
// So the loop has no branches: columns and rows that do not exist are fetched as zeros.
#include <numeric>

#include "fused_ln/norm_lines.cuh"
#include "fused_ln/valid_dtypes.h"

namespace pk::norm {
namespace {

constexpr int kMostThreads = 512, kEnoughInFlight = 30 << 10;
constexpr int kHeldColumns = 16;  // The most that a thread's registers keep while a line is summed.

struct Schedule {
  int64_t row_step;                                       // Between a thread's rows.
  int64_t step_bytes[kMatrices], mean_step, invvar_step;  // The same in each tensor.
  int rounds, stages;
  bool merges;  // Whether all of a block's lines add to the same weights, column for column.
  float* partials;
};

__device__ char* shared_memory() {
  // Copies into misaligned shared memory cost 5% of the bandwidth.
  extern __shared__ __align__(128) uint4 dynamic_shared[];
  return reinterpret_cast<char*>(dynamic_shared);
}

__device__ unsigned block_threads() { return blockDim.x * blockDim.y; }
__device__ unsigned own_thread() { return threadIdx.y * blockDim.x + threadIdx.x; }

// The inputs of kCount columns. The last is the gate or dsum, if there is either.
template <typename K, int kCount = K::kVector>
struct Inputs {
  static constexpr TensorId kLast = K::kMayAdd ? kDsum : kGate;

  // Calls visit(id, values, bytes of the inputs before it), with the id as an integral_constant.
  template <typename Visit>
  __device__ void for_each(const Problem& p, const Visit& visit) {
    visit(std::integral_constant<TensorId, kSaved>{}, saved, 0);
    visit(std::integral_constant<TensorId, kDy>{}, dy, sizeof(saved));
    if (K::is_gated(p) || (K::kMayAdd && p.dsum.data))
      visit(std::integral_constant<TensorId, kLast>{}, last, sizeof(saved) + sizeof(dy));
  }

  template <TensorId kId>
  __device__ auto load() const {
    if constexpr (kId == kSaved) return saved;
    if constexpr (kId == kDy) return dy;
    if constexpr (kId != kSaved && kId != kDy) return last;
  }

  Values<K, kSaved, kCount> saved;
  Values<K, kDy, kCount> dy;
  Values<K, kLast, kCount> last;
  static constexpr int kBytes = sizeof(saved) + sizeof(dy) + K::kFused * sizeof(last);
};

// A thread's slots for one row. A stage has, for each pack, an array of each input.
template <typename K, int kPacks>
class Stage {
 public:
  static constexpr int kBytes = kPacks * kMostThreads * Inputs<K>::kBytes;

  __device__ explicit Stage(int index) : start_(shared_memory() + index * kBytes) {}

  __device__ void fetch(const Problem& p, const Line<K>& line, const OwnColumns<K>& own,
                        bool exists) const {
    Inputs<K>().for_each(p, [&](auto id, auto& values, int before) {
      FOR_EACH(k, kPacks) {
        copy_async<sizeof(values)>(slot(k, values, before),
                                   line.at(k * own.step).template in<id()>(), exists && own.has(k));
      }
    });
    commit_copies();
  }

  __device__ Inputs<K> read(const Problem& p, int pack) const {
    Inputs<K> inputs{};
    inputs.for_each(p,
                    [&](auto, auto& values, int before) { values = *slot(pack, values, before); });
    return inputs;
  }

 private:
  template <typename Values>
  __device__ Values* slot(int pack, const Values&, int before) const {
    return reinterpret_cast<Values*>(start_ + (pack * Inputs<K>::kBytes + before) * kMostThreads) +
           own_thread();
  }

  char* start_;
};

// Loads each row's statistics one round early; zeros for a row that does not exist.
class StatisticsAhead {
 public:
  __device__ StatisticsAhead(const Problem& p, RowAndGroup first, bool exists)
      : mean_(address<float>(p.mean, first.row, first.group)),
        invvar_(address<float>(p.invvar, first.row, first.group)) {
    load(p, exists);
  }

  __device__ Statistics take(const Problem& p, const Schedule& schedule, bool next_exists) {
    const Statistics current = next_;
    mean_ += schedule.mean_step, invvar_ += schedule.invvar_step;
    load(p, next_exists);
    return current;
  }

 private:
  __device__ void load(const Problem& p, bool exists) {
    next_ = {exists && p.centered ? *mean_ : 0.f, exists ? *invvar_ : 0.f};
  }

  const float *mean_, *invvar_;
  Statistics next_;
};

// Adds one pack's sums over the block's lines, and writes them to the block's row of partials.
template <int kCount>
__device__ void write_merged(const Problem& p, const WeightSums<kCount>& sums, int first_column,
                             float* partial) {
  constexpr int kQuads = kCount / 4;
  auto* staged = reinterpret_cast<float4*>(shared_memory());
  const int line_quads = blockDim.x * kQuads, quads = p.dbias.data ? 2 * line_quads : line_quads;
  __syncthreads();
  FOR_EACH(q, kQuads) {
    const auto quad = [&](const Floats<kCount>& v) {
      return float4{v[4 * q], v[4 * q + 1], v[4 * q + 2], v[4 * q + 3]};
    };
    float4* own = staged + threadIdx.y * quads + threadIdx.x * kQuads + q;
    own[0] = quad(sums.dscale);
    if (p.dbias.data) own[line_quads] = quad(sums.dbias);
  }
  __syncthreads();
  for (int quad = own_thread(); quad < quads; quad += block_threads()) {
    const bool is_bias = quad >= line_quads;
    const int column = first_column + 4 * (quad - is_bias * line_quads);
    float4 total = staged[quad];
#pragma unroll 4
    for (int line = 1; line < blockDim.y; ++line) {
      const float4 more = staged[line * quads + quad];
      total = {total.x + more.x, total.y + more.y, total.z + more.z, total.w + more.w};
    }
    if (column < p.width) *reinterpret_cast<float4*>(partial + is_bias * p.width + column) = total;
  }
}

template <typename K, int kPacks>
__global__ __launch_bounds__(kMostThreads,
                             1) void norm_backward(const __grid_constant__ Problem p,
                                                   const Layout layout,
                                                   const __grid_constant__ Schedule schedule) {
  constexpr bool kHolds = kPacks * K::kVector <= kHeldColumns;
  LineSum<2> line_sum(layout.cluster);
  const OwnColumns<K> own(p, layout);
  const int own_rounds =
      schedule.rounds - (own.row + (schedule.rounds - 1) * schedule.row_step >= p.rows);
  // Both start at the thread's first column.
  Line<K> line(p, own.row, own.group, own.first), ahead = line;
  StatisticsAhead statistics_ahead(p, own, own_rounds > 0);
  Values<K, kScale> scales[kPacks] = {};
  Values<K, kScale, 1> edge_scale{};
  FOR_EACH(k, kPacks) {
    if (own.has(k))
      scales[k] = line.at(k * own.step).template load_weights<kScale>(layout.aligned_weights);
  }
  const auto edge_place = line.template at<1>(own.edge - own.first);
  if (own.edge >= 0) edge_scale = edge_place.template load_weights<kScale>(false);
  const auto stage_of = [&](int round) { return Stage<K, kPacks>(round & (schedule.stages - 1)); };
  const auto fetch = [&](int round) {
    stage_of(round).fetch(p, ahead, own, round < own_rounds);
    ahead.advance(schedule.step_bytes);
  };
  fetch(0);
  if (schedule.stages == 2) fetch(1);
  WeightSums<K::kVector> weight_sums[kPacks] = {};
  WeightSums<1> edge_sums{};

#pragma unroll 1
  for (int round = 0; round < schedule.rounds; ++round) {
    const bool exists = round < own_rounds, has_edge = exists && own.edge >= 0;
    const auto place = [&](int pack) { return line.at(pack * own.step, exists && own.has(pack)); };
    const Statistics statistics = statistics_ahead.take(p, schedule, round + 1 < own_rounds);
    Inputs<K> inputs[kPacks];
    Inputs<K, 1> edge_inputs;
    if (has_edge)
      edge_inputs.for_each(
          p, [&](auto id, auto& values, int) { values = edge_place.template load<id()>(); });
    const auto stage = stage_of(round);
    schedule.stages == 2 ? wait_for_batches<1>() : wait_for_batches<0>();
    if (kHolds) {
      FOR_EACH(k, kPacks) inputs[k] = stage.read(p, k);
      fetch(round + schedule.stages);
    }

    BackwardPack<K> packs[kPacks];
    BackwardPack<K, 1> edge;
    float sums[2] = {};
    const auto load = [&](int k) {
      if (!kHolds) inputs[k] = stage.read(p, k);
      scales[k].keep_packed();
      packs[k].load(p, inputs[k], scales[k], statistics);
    };
    FOR_EACH(k, kPacks) {
      load(k);
      packs[k].add_to_line(sums);
      packs[k].start_gradients(p, place(k), layout.aligned_weights, weight_sums[k]);
    }
    if (has_edge) {
      edge.load(p, edge_inputs, edge_scale, statistics);
      edge.add_to_line(sums);
      edge.start_gradients(p, edge_place, false, edge_sums);
    }
    line_sum(sums);
    FOR_EACH(k, kPacks) {
      if (!kHolds) load(k);
      packs[k].finish_gradients(p, place(k), inputs[k], statistics, sums);
    }
    if (!kHolds) fetch(round + schedule.stages);
    if (has_edge) edge.finish_gradients(p, edge_place, edge_inputs, statistics, sums);
    line.advance(schedule.step_bytes);
  }

  if (!p.has_weight_gradients()) return;
  wait_for_batches<0>();
  float* partial = schedule.partials +
                   (schedule.merges ? own.team(layout) : own.line(layout)) * p.partial_width();
  FOR_EACH(k, kPacks) {
    if (schedule.merges && k * own.step < p.width)
      write_merged(p, weight_sums[k], k * own.step, partial);
    if (!schedule.merges && own.has(k))
      weight_sums[k].store(p, partial + own.column(k), !layout.ragged);
  }
  if (own.edge >= 0) edge_sums.store(p, partial + own.edge, false);
}

// Sets the steps and rounds, and returns how many blocks or clusters to run.
template <typename K>
int64_t share_rows(const Problem& p, int team_lines, int resident_teams, Schedule& schedule) {
  // A step must keep each thread in its group, and at its alignment.
  const int64_t period = p.groups * (K::kVector / std::gcd<int64_t>(p.x.stride[0], K::kVector));
  const int64_t unit = period / std::gcd<int64_t>(period, team_lines);
  const int64_t teams =
      lesser(std::max<int64_t>(resident_teams / unit, 1) * unit, ceil_div(p.lines, team_lines));
  schedule.row_step = teams * team_lines / p.groups;
  schedule.rounds = ceil_div(p.rows, schedule.row_step);
  for (int id = 0; id < kMatrices; ++id) {
    schedule.step_bytes[id] =
        schedule.row_step * tensor_of(p, id).stride[0] * dtype_bytes(K::dtype(id));
  }
  schedule.mean_step = schedule.row_step * p.mean.stride[0];
  schedule.invvar_step = schedule.row_step * p.invvar.stride[0];
  return teams;
}

// Nothing if the GPU cannot run it.
template <typename K, int kPacks>
std::optional<int> backward(const Problem& p, Layout layout, pk_launch* context) {
  constexpr int kStaticBytes = 1024, kStageBytes = Stage<K, kPacks>::kBytes;
  const auto kernel = norm_backward<K, kPacks>;
  Schedule schedule{};
  const int room = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - kStaticBytes;
  const int threads = share_line<K>(p, kPacks, kMostThreads, layout);
  if (threads == 0 || room < kStageBytes) return {};
  const int warp_lines = ceil_div(kWarp, threads), multiprocessors = multiprocessor_count();
  const int64_t spread = ceil_div(p.lines, multiprocessors * warp_lines) * warp_lines;
  const dim3 block(threads, layout.cluster > 1 ? 1 : lesser(spread, kMostThreads / threads));
  // One round in flight is enough if it is large, and more would only slow the memory.
  const int64_t round_bytes = block.y * (p.width / K::kVector / layout.cluster) * Inputs<K>::kBytes;
  schedule.stages = round_bytes < kEnoughInFlight && room >= 2 * kStageBytes ? 2 : 1;
  const size_t merged_bytes = block.x * block.y * sizeof(WeightSums<K::kVector>);
  Grid grid{layout.cluster, block, std::max<size_t>(schedule.stages * kStageBytes, merged_bytes),
            layout.cluster};
  const int resident = layout.cluster == 1 ? multiprocessors : resident_clusters(kernel, grid);
  if (resident == 0) return {};

  const int64_t teams = share_rows<K>(p, block.y, resident, schedule);
  grid.blocks = teams * layout.cluster;
  schedule.merges = block.y > 1 && !layout.ragged && p.weight_groups == 1;
  const int64_t partial_lines = schedule.merges ? teams : teams * block.y;
  Workspace workspace(context);
  schedule.partials = workspace.take(p.has_weight_gradients() * partial_lines * p.partial_width());
  if (!workspace.fits()) return PK_NEEDS_WORKSPACE;
  PK_RETURN_IF_FAILED(launch(kernel, grid, context, p, layout, schedule));
  return sum_weight_gradients(p, schedule.partials, partial_lines, context);
}

}  // namespace

PK_EXPORT int pk_norm_backward_cuda(const pk_norm_params* params, pk_launch* launch) {
  if (!has_valid_dtypes(*params)) return PK_UNSUPPORTED_DTYPE;
  const Problem p(*params, kBackward);
  if (p.width == 0) return PK_OK;
  if (p.lines == 0) return sum_weight_gradients(p, nullptr, 0, launch);
  const auto status = with_resident_kind(p, [&](auto kind, Layout layout) {
    using K = decltype(kind);
    constexpr int kPacks = kHeldColumns / K::kVector;
    std::optional<int> status = backward<K, kPacks>(p, layout, launch);
    // Without clusters, a thread takes twice the columns, and reads them twice from shared memory.
    if constexpr (K::kPlain && kPacks == 2) {
      if (!status) status = backward<K, 2 * kPacks>(p, layout, launch);
    }
    return status;
  });
  return status ? *status : backward_streaming(p, launch);
}

}  // namespace pk::norm
