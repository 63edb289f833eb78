// Parts of the tables of experts, on their way to the GPU. They travel as a kernel's argument,
// which a CUDA graph records, and which must fit in 4 KB.
#pragma once

#include "ops/moe/moe.h"

namespace pk::moe {

struct TableParts {
  static constexpr int kWords = 464, kParts = 6, kFields = sizeof(pk_expert) / sizeof(void*);

  // It holds only each expert's leading fields, as far as any expert has them.
  struct Part {
    pk_expert* to;
    int16_t count, fields, first_word;
  };

  int count;
  Part parts[kParts];
  void* words[kWords];

  // By a whole thread block.
  __device__ void store(int index) const {
    const Part& part = parts[index];
    for (int i = threadIdx.x; i < part.count * kFields; i += blockDim.x) {
      const int word = part.first_word + i / kFields * part.fields + i % kFields;
      reinterpret_cast<void**>(part.to)[i] = i % kFields < part.fields ? words[word] : nullptr;
    }
  }
};

}  // namespace pk::moe
