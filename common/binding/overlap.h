// Whether strided tensors share memory. Interleaved views, such as the halves of one tensor, do
// not.
#pragma once

#include <map>

#include "common/binding/tensors.h"

namespace pk::binding {

// The bytes at lowest + the sum of index * stride, over the axes.
struct Footprint {
  explicit Footprint(In tensor) : lowest(reinterpret_cast<intptr_t>(tensor.data())) {
    const int64_t bytes = phi::SizeOf(tensor.dtype());
    const auto &sizes = tensor.dims(), &strides = tensor.strides();
    add_axis(1, bytes - 1);
    for (int axis = 0; axis < sizes.size(); ++axis)
      add_axis(bytes * strides[axis], sizes[axis] - 1);
  }

  struct Axis {
    int64_t stride, last_index;
  };
  Axis axes[1 + common::DDim::kMaxRank];
  int count = 0;
  int64_t lowest, span = 0;

 private:
  void add_axis(int64_t stride, int64_t last_index) {
    if (last_index == 0) return;
    lowest += std::min<int64_t>(stride, 0) * last_index;
    span += std::abs(stride) * last_index;
    axes[count++] = {std::abs(stride), last_index};
  }
};

// Whether indices on the axes from `axis` on, which descend by stride and together reach `span`,
// can add up to `target`.
template <typename Iterator>
bool can_reach(Iterator axis, int64_t span, int64_t target) {
  if (target < 0 || target > span) return false;
  if (target == 0) return true;
  const auto [stride, last_index] = *axis;
  const int64_t rest = span - stride * last_index;
  for (int64_t i = lesser(target / stride, last_index); i >= 0 && target - i * stride <= rest;
       --i) {
    if (can_reach(std::next(axis), rest, target - i * stride)) return true;
  }
  return false;
}

// Counting a's indices up from its lowest byte and b's down from its highest, they meet if all the
// steps add up to the distance between the two.
inline bool overlap(const Footprint& a, const Footprint& b) {
  const int64_t distance = b.lowest + b.span - a.lowest;
  if (distance < 0 || distance > a.span + b.span) return false;
  std::map<int64_t, int64_t, std::greater<>> axes;
  for (const Footprint* tensor : {&a, &b}) {
    for (int i = 0; i < tensor->count; ++i)
      axes[tensor->axes[i].stride] += tensor->axes[i].last_index;
  }
  return can_reach(axes.begin(), a.span + b.span, distance);
}

// True unless each axis steps over all those with smaller strides, as in any slice or
// transposition.
inline bool may_overlap_itself(Footprint tensor) {
  std::sort(tensor.axes, tensor.axes + tensor.count,
            [](auto a, auto b) { return a.stride < b.stride; });
  int64_t reach = 0;
  for (int i = 0; i < tensor.count; ++i) {
    if (tensor.axes[i].stride <= reach) return true;
    reach += tensor.axes[i].stride * tensor.axes[i].last_index;
  }
  return false;
}

}  // namespace pk::binding
