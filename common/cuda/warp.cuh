// A thread's place in its warp, and exchanges between lanes. The whole warp must call each.
#pragma once

#include <cstdint>
#include <initializer_list>

namespace pk::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffff;

__device__ inline int lane() { return threadIdx.x % kWarp; }

// Tells the compiler that all lanes agree.
__device__ inline int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// The compiler would derive an offset from threadIdx again at every use. It cannot see through a
// shuffle, and so keeps the result in a register.
__device__ inline unsigned keep_in_register(unsigned value) {
  return __shfl_sync(kAllLanes, value, threadIdx.x % kWarp);
}

// Combines the values of each aligned group of `lanes` lanes, a power of two, for all of them.
template <typename T, typename Combine>
__device__ T warp_reduce(T value, Combine combine, int lanes = kWarp) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    if (distance < lanes) value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

__device__ inline float sum_lanes(float value, int lanes = kWarp) {
  return warp_reduce(value, [](float a, float b) { return a + b; }, lanes);
}

// Afterwards lane c of each four has word c of all of them.
__device__ inline void transpose_in_fours(uint32_t (&words)[4]) {
#pragma unroll
  for (int distance : {1, 2}) {
    const bool upper = lane() & distance;
#pragma unroll
    for (int low : {0, 3 - distance}) {
      uint32_t &first = words[low], &second = words[low + distance];
      const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? first : second, distance);
      first = upper ? received : first;
      second = upper ? second : received;
    }
  }
}

}  // namespace pk::cuda
