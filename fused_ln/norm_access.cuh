// The kinds of norm that kernels are compiled for, and access to one line of their tensors.
// Loading is kept apart from converting, so that many loads can be in flight.
#pragma once

#include "common/cuda/pack.cuh"
#include "fused_ln/norm_problem.h"

#define FOR_EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

namespace pk::norm {

using namespace cuda;

// kSaved is x as the backward gets it. The weights come last.
enum TensorId {
  kX,
  kGate,
  kDx,
  kDgate,
  kResidual,
  kDresidual,
  kSaved,
  kSum,
  kDsum,
  kY,
  kDy,
  kScale,
  kBias
};
constexpr int kMatrices = kScale, kTensors = kBias + 1;

PK_INLINE const pk_tensor& tensor_of(const Problem& p, int id) {
  const pk_tensor* all[] = {&p.x,   &p.gate, &p.dx, &p.dgate, &p.residual, &p.dresidual, &p.x,
                            &p.sum, &p.dsum, &p.y,  &p.dy,    &p.scale,    &p.bias};
  return *all[id];
}

enum class Form {
  kPlain,
  kIrregular,    // Adds groups, edges, and a scale that is unaligned, offset or absent.
  kResidual,     // Irregular but for edges, with an optional residual.
  kGatedBefore,  // The same with a gate instead.
  kGatedAfter,
  kAny,  // Everything, with dtypes and strides read at run time, one element at a time.
};

template <Form kItsForm, typename X, typename Y = X, typename Sum = X, typename Residual = Sum>
struct Kind {
  static constexpr Form kForm = kItsForm;
  static constexpr bool kPlain = kForm == Form::kPlain, kFused = kForm > Form::kIrregular;
  static constexpr bool kEdges = kForm == Form::kIrregular;
  // With a gate after it, the backward loads the bias for each row, and has no registers to gather
  // it.
  static constexpr bool kAlignedWeights = kPlain || kForm == Form::kGatedAfter;
  static constexpr bool kMayAdd = kForm == Form::kResidual || kForm == Form::kAny;
  static constexpr int kVector =
      kForm == Form::kAny ? 1 : 16 / std::max({sizeof(X), sizeof(Y), sizeof(Sum)});

  template <TensorId kId>
  using Type = std::conditional_t<
      (kId < kResidual), X,
      std::conditional_t<(kId < kSaved), Residual, std::conditional_t<(kId < kY), Sum, Y>>>;

  PK_INLINE static constexpr int64_t dtype(int id) {
    return id < kResidual ? kDtype<X>
           : id < kSaved  ? kDtype<Residual>
           : id < kY      ? kDtype<Sum>
                          : kDtype<Y>;
  }

  PK_INLINE static bool gates_before(const Problem& p) {
    return kForm == Form::kAny ? p.gates_before : kForm == Form::kGatedBefore;
  }
  PK_INLINE static bool gates_after(const Problem& p) {
    return kForm == Form::kAny ? p.gates_after : kForm == Form::kGatedAfter;
  }
  PK_INLINE static bool is_gated(const Problem& p) { return gates_before(p) || gates_after(p); }
};

template <int kCount>
struct Floats {
  float values[kCount];
  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};

template <typename T, int kCount>
__device__ Floats<kCount> floats(const Pack<T, kCount>& pack) {
  Floats<kCount> result;
  pack.unpack(result.values);
  return result;
}

// Where one line starts in each tensor. But for Form::kAny, columns are adjacent.
template <typename K>
class Line {
  static constexpr bool kAny = K::kForm == Form::kAny;
  template <TensorId kId>
  using Stored = typename K::template Type<kId>;

 public:
  template <TensorId kId, int kCount>
  using Values = Pack<Stored<kId>, kCount>;

  // kCount neighbouring columns.
  template <int kCount>
  struct Place {
    template <TensorId kId>
    __device__ Stored<kId>* in() const {
      auto* address = static_cast<Stored<kId>*>(line.starts_[kId]) + column;
      __builtin_assume(__isGlobal(address));
      return address;
    }

    template <TensorId kId>
    __device__ Values<kId, kCount> load() const {
      if constexpr (kAny) {
        const pk_tensor& tensor = tensor_of(line.p_, kId);
        return {kId < kMatrices ? read(tensor, line.row_, column, line.group_)
                                : read(tensor, column, line.group_)};
      } else {
        return Values<kId, kCount>::load(in<kId>());
      }
    }

    // Zeros for an absent tensor.
    template <TensorId kId>
    __device__ Values<kId, kCount> load_weights(bool aligned) const {
      if (!(K::kPlain && kId == kScale) && !tensor_of(line.p_, kId).data) return {};
      if (!exists) return {};
      if (K::kAlignedWeights || kCount == 1 || aligned) return load<kId>();
      return Values<kId, kCount>::gather(in<kId>(), [](int) { return true; });
    }

    template <TensorId kId>
    __device__ Values<kId, kCount> rounded(const Floats<kCount>& values) const {
      if constexpr (kAny) {
        const int64_t dtype = tensor_of(line.p_, kId).dtype;
        return {dtype == PK_FLOAT32   ? values[0]
                : dtype == PK_FLOAT16 ? round_to<Half>(values[0])
                                      : round_to<BFloat16>(values[0])};
      } else {
        return Values<kId, kCount>::rounded(values.values);
      }
    }

    template <TensorId kId>
    __device__ void store(const Values<kId, kCount>& pack) const {
      if constexpr (kAny) {
        write(pack[0], tensor_of(line.p_, kId), line.row_, column, line.group_);
      } else if (exists) {
        pack.store(in<kId>());
      }
    }

    template <TensorId kId>
    __device__ void store(const Floats<kCount>& values) const {
      store<kId>(rounded<kId>(values));
    }

    const Line& line;
    std::conditional_t<kAny, int64_t, int> column;
    bool exists;  // If not, nothing is stored and weights are zero.
  };

  __device__ Line(const Problem& p, int64_t row, int64_t group, int first_column = 0)
      : p_(p), row_(row), group_(group) {
    FOR_EACH(id, kTensors) {
      const pk_tensor& tensor = tensor_of(p, id);
      const int64_t first =
          id < kMatrices ? offset(tensor, row, 0, group) : offset(tensor, 0, group);
      starts_[id] =
          static_cast<char*>(tensor.data) + (first + first_column) * dtype_bytes(K::dtype(id));
      asm("" : "+l"(starts_[id]));  // Or the compiler works it out again for each pack.
    }
  }

  template <int kCount = K::kVector, typename Column>
  __device__ Place<kCount> at(Column column, bool exists = true) const {
    return {*this, static_cast<decltype(Place<kCount>::column)>(column), exists};
  }

  // Moves each matrix on by its number of bytes.
  __device__ void advance(const int64_t (&bytes)[kMatrices]) {
    FOR_EACH(id, kMatrices) starts_[id] = static_cast<char*>(starts_[id]) + bytes[id];
  }

 private:
  const Problem& p_;
  int64_t row_, group_;
  void* starts_[kTensors];
};

template <typename K, int kCount>
using Place = typename Line<K>::template Place<kCount>;

template <typename K, TensorId kId, int kCount = K::kVector>
using Values = typename Line<K>::template Values<kId, kCount>;

}  // namespace pk::norm
