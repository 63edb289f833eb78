// Into how many segments (scan_pass.cuh) a scan is cut.
#pragma once

#include "selective_scan/scan_pass.cuh"

namespace pk::scan {

constexpr int kForwardResident = 4, kBackwardResident = 3;  // Blocks on a multiprocessor.

struct Segments {
  int count, tiles;
  float time;  // Estimated, in tiles of one block.
};

// Picks the split with the least estimated time. split_time(time, count) gives that of `count`
// segments, from the time(n) of a launch that scans n of them.
template <typename SplitTime>
Segments choose_segments(int64_t strips, int tiles, int resident, const SplitTime& split_time) {
  // A block alone takes 1.75 times as long as each of four.
  constexpr float kStallsPerWave = 1.1f, kStartup = 1.5f, kExtraLaunch = 4.f;
  constexpr int kMostSegments = 128;
  const int multiprocessors = cuda::multiprocessor_count();
  Segments tried{1, tiles}, best = tried;
  const auto time = [&](int segments) {
    const int64_t busiest = ceil_div(strips * segments, multiprocessors);
    return (tried.tiles + kStartup) * (busiest + kStallsPerWave * ceil_div(busiest, resident));
  };
  best.time = time(1);
  const int64_t most = lesser(lesser(kMostSegments, tiles), 16 * multiprocessors / (strips + 1));
  for (int wanted = 2; wanted <= most; ++wanted) {
    tried.tiles = ceil_div(tiles, wanted);
    tried.count = ceil_div(tiles, tried.tiles);
    tried.time = split_time(time, tried.count) + kExtraLaunch;
    if (tried.time < best.time) best = tried;
  }
  return best;
}

// A summary needs every exponential, so it costs 0.85 of a forward's time and 0.3 of a backward's.
inline Segments forward_segments(int64_t strips, int tiles) {
  return choose_segments(strips, tiles, kForwardResident, [](auto time, int count) {
    return (1 + (1 + 0.85f * (count - 2)) / (count - 1)) * time(count - 1);
  });
}

inline Segments backward_segments(int64_t strips, int tiles) {
  return choose_segments(strips, tiles, kBackwardResident,
                         [](auto time, int count) { return 0.3f * time(count - 1) + time(count); });
}

}  // namespace pk::scan
