// Division by a number that the host knows, as a multiplication and a shift.
#pragma once

#include <cstdint>

namespace pk::cuda {

class Divisor {
 public:
  // Dividing by 0 is not defined, but preparing to is.
  Divisor(uint64_t value = 1) : value_(value) {
    while (uint64_t{1} << shift_ < value) ++shift_;
    const unsigned __int128 excess = (uint64_t{1} << shift_) - value;
    if (value) multiplier_ = (excess << 64) / value + 1;
  }

  // Leaves the quotient in `index`, which is below 2^63, and returns the remainder.
  __device__ uint64_t split(uint64_t& index) const {
    const uint64_t whole = index;
    index = (__umul64hi(whole, multiplier_) + whole) >> shift_;
    return whole - index * value_;
  }

 private:
  uint64_t value_, multiplier_ = 0;
  int shift_ = 0;
};

}  // namespace pk::cuda
