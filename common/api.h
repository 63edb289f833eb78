// The C types that every kernel entry point shares.
//
// An entry point is `int pk_NAME_cpu(const params*, pk_launch*)` or `pk_NAME_cuda(...)`. It never
// allocates or synchronises. Zero-initialise the parameters: a zero field means "off" or "absent".
#pragma once

#include <stdint.h>

#ifdef __cplusplus
#define PK_EXPORT extern "C" __attribute__((visibility("default")))
#else
#define PK_EXPORT
#endif

enum pk_dtype { PK_FLOAT32, PK_FLOAT16, PK_BFLOAT16, PK_COMPLEX64, PK_INT32, PK_INT64, PK_UINT8 };

// A positive status is a cudaError_t.
enum pk_status {
  PK_OK = 0,
  PK_NEEDS_WORKSPACE = -1,  // Nothing ran; pk_launch.workspace_bytes now holds the size needed.
  PK_UNSUPPORTED_DTYPE = -2,
  PK_UNSUPPORTED_LAYOUT =
      -3,  // A size, stride or alignment that the entry point's header excludes.
};

typedef struct pk_tensor {
  void* data;  // NULL for an absent optional tensor.
  int64_t dtype;
  int64_t stride[4];  // In elements.
} pk_tensor;

typedef struct pk_launch {
  void* stream;     // A cudaStream_t of the current device; unused on the CPU.
  void* workspace;  // Uninitialised scratch memory, aligned to 16 bytes.
  int64_t workspace_bytes;
} pk_launch;
