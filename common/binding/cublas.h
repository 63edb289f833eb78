// sums += a^T b, or a b^T with `transpose_y`, on the GPU. Paddle's matmul cannot add to its result,
// nor follow a change of stream, so this calls the cuBLAS that Paddle has loaded. Its headers may
// be absent, and the few declarations are the same from 11 on.
#pragma once

#include <dlfcn.h>

#include <climits>
#include <map>

#include "common/binding/call.h"

namespace pk::binding {

#ifdef PADDLE_WITH_CUDA

struct Product {
  int inner, rows, columns;
  bool transpose_y, overwrites;
  pk_tensor sums, a, b;  // Dense.
};

inline void* loaded_cublas() {
  for (const char* name : {"libcublas.so.13", "libcublas.so.12", "libcublas.so.11"}) {
    if (void* library = dlopen(name, RTLD_LAZY | RTLD_NOLOAD)) return library;
  }
  return nullptr;
}

template <typename... Arguments>
int call_cublas(const char* name, Arguments... arguments) {
  const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(loaded_cublas(), name));
  if (const int status = function(arguments...))
    fail(kRuntimeError, "add_product", name, " failed with status ", status);
  return PK_OK;
}

inline int add_product_cuda(const Product* p, pk_launch* launch) {
  constexpr int kPlain = 0, kTransposed = 1, kComputeInFp32 = 68, kAnyAlgorithm = -1;
  constexpr int kReduceInFp32 = 16;
  const auto type = [](const pk_tensor& t) -> int {
    return t.dtype == PK_FLOAT32 ? CUDA_R_32F : t.dtype == PK_FLOAT16 ? CUDA_R_16F : CUDA_R_16BF;
  };
  // With room of its own, cuBLAS allocates nothing while a CUDA graph is captured.
  const size_t room_bytes = p->overwrites ? 4 << 20 : 0;
  Workspace workspace(launch);
  void* room = workspace.take<char>(room_bytes);
  if (!workspace.fits()) return PK_NEEDS_WORKSPACE;
  int device = 0;
  PK_RETURN_IF_FAILED(cudaGetDevice(&device));
  static std::map<int, void*> handles;  // Under Python's lock.
  void*& handle = handles[device];
  if (!handle) call_cublas("cublasCreate_v2", &handle);
  call_cublas("cublasSetMathMode", handle, kReduceInFp32);
  call_cublas("cublasSetStream_v2", handle, launch->stream);
  if (room_bytes) call_cublas("cublasSetWorkspace_v2", handle, room, room_bytes);
  const float one = 1, kept = !p->overwrites;
  // cuBLAS sees each matrix transposed.
  const bool flips = p->transpose_y;
  return call_cublas("cublasGemmEx", handle, flips ? kTransposed : kPlain,
                     flips ? kPlain : kTransposed, p->columns, p->rows, p->inner, &one, p->b.data,
                     type(p->b), flips ? p->inner : p->columns, p->a.data, type(p->a),
                     flips ? p->inner : p->rows, &kept, p->sums.data, type(p->sums), p->columns,
                     kComputeInFp32, kAnyAlgorithm);
}

// Returns false, and does nothing, unless the factors are dense halves on the GPU.
inline bool try_product(const Tensor& sums, const Tensor& a, const Tensor& b, bool transpose_y,
                        bool overwrites) {
  Call call("add_product", "sums", sums);
  const auto is_dense = [](const Tensor& t) { return contiguous(t).impl() == t.impl(); };
  if (!call.on_gpu() || a.dtype() == DataType::FLOAT32 || !loaded_cublas()) return false;
  if (!is_dense(sums) || !is_dense(a) || !is_dense(b) || !a.numel() || !b.numel()) return false;
  call.overwrites("sums", sums);
  const Shape shape = call.shape("sums", sums, 2);
  if (greater(shape[0], shape[1]) > INT_MAX) return false;
  const int inner = call.shape("a", a, 2)[transpose_y], rows = shape[0], columns = shape[1];
  const auto factor = [&](int outer) {
    return transpose_y ? Shape{outer, inner} : Shape{inner, outer};
  };
  const Product product{inner,
                        rows,
                        columns,
                        transpose_y,
                        overwrites,
                        call.floats("sums", sums, {rows, columns}),
                        call.floats("a", a, factor(rows)),
                        call.typed("b", b, factor(columns), a.dtype())};
  call.run<Product>(nullptr, add_product_cuda, product);
  return true;
}

#else

inline bool try_product(const Tensor&, const Tensor&, const Tensor&, bool, bool) { return false; }

#endif

inline bool try_add_product(const Tensor& sums, const Tensor& a, const Tensor& b,
                            bool transpose_y) {
  return try_product(sums, a, b, transpose_y, false);
}

}  // namespace pk::binding
