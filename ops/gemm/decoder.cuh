// Turns a column's codes into pairs of halves, as the left operand of a tensor core takes them.
#pragma once

#include "common/cuda/pack.cuh"

namespace pk::gemm {

template <typename T, int kBits>
class Decoder {
  using Pair = cuda::Pack<T, 2>;
  static constexpr bool kIsHalf = std::is_same_v<T, Half>;
  // The last place of kWhole is 1, so a code can be its low bits, if the mantissa has that many.
  static constexpr uint32_t kWhole = kIsHalf ? 0x64006400 : 0x43004300, kSigns = 0x80008000;
  static constexpr bool kFitsMantissa = kIsHalf || kBits == 4;

 public:
  Decoder() = default;

  __device__ explicit Decoder(int zero) {
    const float rest[] = {128.f - zero, 128.f - zero};
    offset_ = kFitsMantissa ? Pair{{0x10001u * zero + (kWhole | kSigns)}} : Pair::rounded(rest);
  }

  // One of a word's pairs of codes less their zero, which both half types hold exactly.
  __device__ Pair steps(uint32_t word, int pair) const {
    const uint32_t codes = word >> pair * kBits;
    if (kFitsMantissa) return sum(with_bits<0x10001u * ((1 << kBits) - 1)>(codes, kWhole), offset_);
    // 128 + the low 7 bits, less 128 with the top bit and 256 without.
    const Pair top = with_bits<0x00800080, true>(codes, kWhole | kSigns);
    return sum(sum(with_bits<0x007f007f>(codes, kWhole), top), offset_);
  }

 private:
  // The compiler would spend an instruction on each of the two constants.
  template <uint32_t kMask, bool kInverts = false>
  __device__ static Pair with_bits(uint32_t codes, uint32_t others) {
    Pair pair;
    asm("lop3.b32 %0, %1, %2, %3, %4;"
        : "=r"(pair.words[0])
        : "r"(codes), "n"(kMask), "r"(others), "n"(((kInverts ? 0x0f : 0xf0) & 0xcc) | 0xaa));
    return pair;
  }

  __device__ static Pair sum(Pair a, Pair b) {
    return a.multiply_add({{kIsHalf ? 0x3c003c00u : 0x3f803f80u}}, b);
  }

  Pair offset_;
};

}  // namespace pk::gemm
