// Several neighbouring elements, moved by one instruction and kept packed in registers.
#pragma once

#include <type_traits>

#include "common/tensor.h"

namespace pk::cuda {

template <typename T, int kCount>
struct alignas(lesser(sizeof(T) * kCount, 16)) Pack {
  static constexpr int kPerWord = kCount > 1 ? 4 / sizeof(T) : 1;
  static constexpr bool kPaired = kPerWord == 2;
  using Word = std::conditional_t<kPerWord == 1, T, uint32_t>;
  Word words[kCount / kPerWord];

  __device__ static Pack load(const T* from) { return *reinterpret_cast<const Pack*>(from); }

  // Loads element i from from[i * step] where wanted(i), and zero elsewhere.
  template <typename Wanted>
  __device__ static Pack gather(const T* from, Wanted wanted, int64_t step = 1) {
    Pack pack{};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if constexpr (kPaired) {
        const uint32_t bits = wanted(i) ? from[i * step].bits : 0;
        pack.words[i / 2] |= bits << (i % 2 * 16);
      } else if constexpr (kPerWord == 4) {
        pack.words[i / 4] |= uint32_t{wanted(i) ? from[i * step] : T{}} << (i % 4 * 8);
      } else {
        if (wanted(i)) pack.words[i] = from[i * step];
      }
    }
    return pack;
  }

  __device__ static Pack rounded(const float* values) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < kCount; i += kPaired ? 2 : 1) {
      if constexpr (kPaired) {
        pack.words[i / 2] = round_pair(values[i], values[i + 1]);
      } else {
        pack.words[i] = from_float<T>(values[i]);
      }
    }
    return pack;
  }

  // To global memory. An assignment may be split into one store for each word.
  __device__ void store(T* to) const {
    if constexpr (sizeof(Pack) % 16 == 0) {
#pragma unroll
      for (int i = 0; i < sizeof(Pack) / 16; ++i) {
        asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to + i * 16 / sizeof(T)),
                     "r"(bits(4 * i)), "r"(bits(4 * i + 1)), "r"(bits(4 * i + 2)),
                     "r"(bits(4 * i + 3)));
      }
    } else if constexpr (sizeof(Pack) == 8) {
      *reinterpret_cast<uint2*>(to) = {bits(0), bits(1)};
    } else {
      *reinterpret_cast<Pack*>(to) = *this;
    }
  }

  __device__ T element(int i) const {
    if constexpr (kPaired) {
      return {static_cast<uint16_t>(words[i / 2] >> (i % 2 * 16))};
    } else if constexpr (kPerWord == 4) {
      return words[i / 4] >> (i % 4 * 8);
    } else {
      return words[i];
    }
  }

  __device__ float operator[](int i) const {
    if constexpr (kPaired && std::is_same_v<T, BFloat16>) {
      return bit_cast<float>(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
    } else {
      return to_float(element(i));
    }
  }

  __device__ void unpack(float* values) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = (*this)[i];
  }

  // Inside a loop, keeps the compiler from holding the pack unpacked, in twice the registers.
  __device__ void keep_packed() {
    if constexpr (kPaired) {
      for (Word& word : words) asm volatile("" : "+r"(word));
    }
  }

  // This pack's bits where the mask has ones, and the other's elsewhere.
  __device__ Pack blend(const Pack& mask, const Pack& other) const {
    Pack result;
#pragma unroll
    for (int i = 0; i < sizeof(words) / 4; ++i) {
      result.words[i] = bit_cast<Word>((bits(i) & mask.bits(i)) | (other.bits(i) & ~mask.bits(i)));
    }
    return result;
  }

  // this * factor + term, with one rounding.
  __device__ Pack multiply_add(const Pack& factor, const Pack& term) const {
    Pack result;
#pragma unroll
    for (int i = 0; i < sizeof(words) / sizeof(Word); ++i) {
      if constexpr (!kPaired) {
        result.words[i] = from_float<T>((*this)[i] * factor[i] + term[i]);
      } else if constexpr (std::is_same_v<T, Half>) {
        asm("fma.rn.f16x2 %0, %1, %2, %3;"
            : "=r"(result.words[i])
            : "r"(words[i]), "r"(factor.words[i]), "r"(term.words[i]));
      } else {
#if __CUDA_ARCH__ >= 800
        asm("fma.rn.bf16x2 %0, %1, %2, %3;"
            : "=r"(result.words[i])
            : "r"(words[i]), "r"(factor.words[i]), "r"(term.words[i]));
#else
        result.words[i] = 0;
        __trap();  // No bf16 call is accepted here.
#endif
      }
    }
    return result;
  }

 private:
  __device__ uint32_t bits(int word) const { return bit_cast<uint32_t>(words[word]); }

  __device__ static uint32_t round_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
    uint32_t pair;
    if constexpr (std::is_same_v<T, Half>) {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    }
    return pair;
#else
    return from_float<T>(low).bits | uint32_t{from_float<T>(high).bits} << 16;
#endif
  }
};

__device__ inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace pk::cuda
