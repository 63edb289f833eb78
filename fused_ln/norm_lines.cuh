// Which kind of kernel serves a norm, and how it shares lines among threads: threadIdx.x runs along
// a line, and threadIdx.y across the lines of a block. A line too wide for a block gets a cluster.
//
// Packs are cut where addresses are aligned, so any width gets vector accesses. What is left at a
// line's two ends, its edge, goes to the line's first threads, one element each.
#pragma once

#include <optional>

#include "fused_ln/norm_packs.cuh"
#include "fused_ln/norm_sums.cuh"

namespace pk::norm {

struct Layout {
  bool ragged;  // Whether some line has an edge.
  bool aligned_weights;
  int first_phase;  // How many elements past alignment the first line starts.
  int cluster;
};

// Nothing unless all tensors have K's dtypes, adjacent columns and, line by line, one alignment.
template <typename K>
std::optional<Layout> layout_for(const Problem& p) {
  const auto phase = [](const pk_tensor& tensor) -> int {
    return reinterpret_cast<uintptr_t>(tensor.data) / dtype_bytes(tensor.dtype) % K::kVector;
  };
  const auto is_aligned = [](int64_t elements) { return elements % K::kVector == 0; };
  const bool adds = p.residual.data || p.dsum.data || p.dresidual.data;
  if ((adds && !K::kMayAdd) || K::gates_before(p) != p.gates_before ||
      K::gates_after(p) != p.gates_after)
    return {};
  for (int id = 0; id < kTensors; ++id) {
    const pk_tensor& tensor = tensor_of(p, id);
    if (!tensor.data || id == (p.is_backward ? kX : kSaved)) continue;
    if (tensor.dtype != K::dtype(id) || tensor.stride[id < kMatrices] != 1) return {};
    if (id < kMatrices &&
        !(phase(tensor) == phase(p.x) && is_aligned(tensor.stride[0] - p.x.stride[0]) &&
          is_aligned(tensor.stride[2] - p.x.stride[2])))
      return {};
  }
  const bool ragged = !is_aligned(phase(p.x) | p.x.stride[0] | p.x.stride[2] | p.width);
  if (ragged && !K::kEdges) return {};
  const bool aligned_weights =
      !ragged && can_pack(p.scale, 0, K::kVector) && can_pack(p.bias, 0, K::kVector);
  if (K::kAlignedWeights && !aligned_weights) return {};
  if (K::kPlain && (p.groups > 1 || p.added_to_scale != 0)) return {};
  return Layout{ragged, aligned_weights, phase(p.x), 1};
}

template <typename... K>
struct Kinds {};

template <typename T>
using AlikeKinds = Kinds<Kind<Form::kPlain, T>, Kind<Form::kIrregular, T>, Kind<Form::kResidual, T>,
                         Kind<Form::kGatedBefore, T>, Kind<Form::kGatedAfter, T>>;

// The mixes that models use: an fp32 residual stream, and AMP.
template <typename T>
using MixedKinds = Kinds<Kind<Form::kResidual, T, T, float>, Kind<Form::kResidual, T, T, float, T>,
                         Kind<Form::kResidual, float, T>, Kind<Form::kResidual, T, float>,
                         Kind<Form::kResidual, T, float, float>, Kind<Form::kGatedBefore, T, float>,
                         Kind<Form::kGatedAfter, T, float>>;

// Calls body(kind, layout) with the kinds that fit, until it gives a status.
template <typename Body, typename... K>
std::optional<int> with_first_kind(Kinds<K...>, const Problem& p, const Body& body) {
  std::optional<int> status;
  const auto fits = [&](auto kind) {
    const std::optional<Layout> layout = layout_for<decltype(kind)>(p);
    if (layout) status = body(kind, *layout);
    return status.has_value();
  };
  (fits(K{}) || ...);
  return status;
}

// The same, among all kinds that keep a line on the chip.
template <typename Body>
std::optional<int> with_resident_kind(const Problem& p, const Body& body) {
  std::optional<int> status;
  dispatch(p.x.dtype, [&](auto type) {
    return status = with_first_kind(AlikeKinds<decltype(type)>{}, p, body), PK_OK;
  });
  for (const int64_t half : {PK_BFLOAT16, PK_FLOAT16}) {
    dispatch(half, [&](auto type) {
      if constexpr (sizeof(type) == 2) {
        if (!status) status = with_first_kind(MixedKinds<decltype(type)>{}, p, body);
      }
      return PK_OK;
    });
  }
  return status;
}

// `wanted`, rounded up to a power of two or to whole warps.
inline int line_threads(int64_t wanted) {
  int threads = 1;
  while (threads < wanted && threads < kWarp) threads *= 2;
  return wanted > kWarp ? ceil_div(wanted, kWarp) * kWarp : threads;
}

// A block's threads along a line, given the most packs for a thread and threads for a block. Sets
// the cluster; 0 if that would be too large.
template <typename K>
int share_line(const Problem& p, int most_packs, int most_threads, Layout& layout) {
  const int64_t packs = p.width / K::kVector;
  for (layout.cluster = 1; packs > most_packs * most_threads * layout.cluster;
       layout.cluster *= 2) {
    if (layout.cluster == kLargestCluster) return 0;
  }
  // Fewer than four threads would use under half a cache line at once.
  const int64_t least = layout.ragged ? 2 * K::kVector : lesser(ceil_div(packs, 2), 4);
  return line_threads(std::max(least, ceil_div(packs, most_packs * layout.cluster)));
}

struct RowAndGroup {
  __device__ RowAndGroup(const Problem& p, int64_t line, bool may_have_groups = true)
      : row(line), group(0) {
    if (may_have_groups && p.groups > 1) row = line / p.groups, group = line - row * p.groups;
  }

  int64_t row, group;
};

// One thread's columns: evenly spaced packs, and perhaps an element of the edge.
template <typename K>
struct OwnColumns : RowAndGroup {
  __device__ OwnColumns(const Problem& p, const Layout& layout)
      : RowAndGroup(p, line(layout), !K::kPlain),
        lane((blockIdx.x & (layout.cluster - 1)) * blockDim.x + threadIdx.x),
        first(lane * K::kVector),
        step(layout.cluster * blockDim.x * K::kVector),
        end(p.width) {
    if (!K::kEdges || !layout.ragged) return;
    const int start = layout.first_phase + row * p.x.stride[0] + group * p.x.stride[2];
    const int head = min(-start & (K::kVector - 1), end), tail = (end - head) % K::kVector;
    first += head;
    end -= tail;
    if (lane < head + tail) edge = lane < head ? lane : end + lane - head;
  }

  // Of the block, or cluster, among all.
  __device__ static int64_t team(const Layout& layout) {
    return blockIdx.x >> (__ffs(layout.cluster) - 1);
  }
  __device__ static int64_t line(const Layout& layout) {
    return team(layout) * blockDim.y + threadIdx.y;
  }

  __device__ int column(int pack) const { return first + pack * step; }
  __device__ bool has(int pack) const { return column(pack) < end; }
  __device__ void own_nothing() { end = 0, edge = -1; }

  int lane, first, step, end, edge = -1;
};

__device__ inline void save_statistics(const Problem& p, const RowAndGroup& at, Statistics line) {
  if (p.mean.data) *address<float>(p.mean, at.row, at.group) = line.mean;
  if (p.invvar.data) *address<float>(p.invvar, at.row, at.group) = line.invvar;
}

inline int sum_weight_gradients(const Problem& p, const float* partials, int64_t lines,
                                const pk_launch* context) {
  if (!p.has_weight_gradients()) return PK_OK;
  return sum_columns(partials, lines / p.weight_groups, p.weight_groups * p.partial_width(),
                     context, StoreWeightGradient(p));
}

// Nothing unless norm_plain.cu serves the call.
std::optional<int> forward_plain(const Problem& p, const pk_launch* context);

// For any width, strides and dtypes; they read their inputs more than once.
int forward_streaming(const Problem& p, const pk_launch* context);
int backward_streaming(const Problem& p, pk_launch* context);

}  // namespace pk::norm
