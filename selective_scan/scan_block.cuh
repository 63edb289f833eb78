// What the scan's kernels share: a thread's place, the tile pipeline, and sums over states.
//
// Four lanes share a channel. In the recurrence each owns four of the 16 states at every step; in
// the elementwise work around it each owns one step of every quad.
#pragma once

#include "selective_scan/scan_pass.cuh"

namespace pk::scan {

// Without asynchronous copies a second stage gains little, and sm_75 has no room for it.
constexpr int stage_count(int sm) { return sm >= 80 ? 2 : 1; }
#ifdef __CUDA_ARCH__
constexpr int kStages = stage_count(__CUDA_ARCH__ / 10);
#else
constexpr int kStages = 2;
#endif

__device__ inline void copy_16_bytes_async(void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
  // A tile's rows are shorter than a cache line; the rest of the line is the next tile's.
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(
                   static_cast<uint32_t>(__cvta_generic_to_shared(shared))),
               "l"(global)
               : "memory");
#else
  *static_cast<uint4*>(shared) = *static_cast<const uint4*>(global);
#endif
}

__device__ inline void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  __syncthreads();
}

// A tile of one tensor, oriented as in memory. Rows are padded against bank conflicts.
template <typename T>
struct alignas(16) TileBuffer {
  static_assert(kStripChannels == kTileSteps);
  static constexpr int kSide = kTileSteps, kVector = 16 / sizeof(T), kPitch = kSide + kVector;
  T elements[kSide * kPitch];
};

// One float for each channel and step of a tile, in scan order; written and read by one warp.
struct StepValues {
  Four<float> quads[kStripChannels][kTileQuads + 1];
};

// A thread's own step of each quad in a TileBuffer.
template <typename T>
struct OwnSteps {
  T* first;
  int stride;
  __device__ float operator[](int quad) const { return to_float(first[quad * stride]); }
  __device__ void set(int quad, float value) const { first[quad * stride] = from_float<T>(value); }
};

template <typename T, typename Number>
struct Block {
  // `segment_offset` is the segment that the first blocks of the grid work on.
  __device__ Block(const Pass<Number>& pass, int segment_offset = 0) : pass(pass), p(pass.p) {
    const unsigned strips = pass.strips, group_strips = pass.group_strips, groups = p.groups;
    strip = blockIdx.x % strips;
    segment = blockIdx.x / strips + segment_offset;
    batch_group = strip / group_strips;
    group_strip = strip % group_strips;
    batch = batch_group / groups;
    const int64_t per_group = p.channels / p.groups;
    first_channel = batch_group % groups * per_group + group_strip * kStripChannels;
    channels = lesser(kStripChannels, per_group - group_strip * kStripChannels);
    first_tile = segment * pass.segment_tiles;
    end_tile = min(pass.tiles, first_tile + pass.segment_tiles);

    // Shared memory serves a 16-byte read at double rate if lanes one or two apart read the same
    // address. So lane bit 0 picks a channel (same B and C), and bit 1 a part (same dt).
    const int lane = threadIdx.x % cuda::kWarp;
    part = (lane >> 1 & 1) | (lane >> 3 & 2);
    own_channel = threadIdx.x / cuda::kWarp * 8 + ((lane & 1) | (lane >> 1 & 6));
    active = own_channel < channels;
    bias = active ? read_or_zero(p.delta_bias, channel()) : 0.f;
  }

  __device__ int64_t channel() const { return first_channel + own_channel; }

  // Whether slice state n of this thread's channel exists. Those that do not stay zero.
  __device__ bool has(int n) const { return active && pass.first_state + n < p.states; }

  __device__ Number rate(int n) const {
    return has(n) ? read_number<Number>(p.A, channel(), pass.first_state + n) * kLog2E : Number{};
  }

  __device__ Number constant(const pk_tensor& tensor, bool is_constant, int n) const {
    return has(n) ? channel_factor<Number>(tensor, is_constant, channel(), pass.first_state + n)
                  : Number{};
  }

  __device__ Number read_state(const pk_tensor& tensor, int n) const {
    return has(n) ? read_number<Number>(tensor, batch, channel(), pass.first_state + n) : Number{};
  }

  __device__ void write_state(Number value, const pk_tensor& tensor, int n) const {
    if (has(n)) write_number(value, tensor, batch, channel(), pass.first_state + n);
  }

  __device__ Summary<Number>* summaries(int of_segment) const {
    return pass.summaries +
           ((of_segment * p.batch + batch) * p.channels + channel()) * kSliceStates;
  }

  // The state on entering a tile other than the first.
  __device__ Number* checkpoint(int tile) const {
    return pass.checkpoints +
           ((int64_t{batch} * (pass.tiles - 1) + tile - 1) * p.channels + channel()) * kSliceStates;
  }

  __device__ int64_t carried_index(int tile, int quad) const {
    return ((int64_t{strip} * pass.tiles + tile) * kTileQuads + quad) * kThreads + threadIdx.x;
  }

  __device__ int steps_in(int tile) const {
    return lesser(kTileSteps, p.length - tile_start(p, pass.tiles, tile));
  }

  __device__ bool is_padding(int steps, int quad) const {
    const int position = quad * kQuadSteps + part;
    return (p.reverse ? kTileSteps - 1 - position : position) >= steps;
  }

  __device__ OwnSteps<T> own(const Tiled& tensor, TileBuffer<T>& buffer) const {
    constexpr int kPitch = TileBuffer<T>::kPitch;
    const int per_step = tensor.channel_last ? kPitch : 1;
    const int per_channel = tensor.channel_last ? 1 : kPitch;
    const int step = p.reverse ? kTileSteps - 1 - part : part;
    return {buffer.elements + own_channel * per_channel + step * per_step,
            (p.reverse ? -kQuadSteps : kQuadSteps) * per_step};
  }

  // dt of this thread's own steps. Padding gets 0, which leaves the state as it is.
  __device__ void step_sizes(int tile, TileBuffer<T>& buffer, float (&dt)[kTileQuads]) const {
    const OwnSteps<T> delta = own(pass.delta, buffer);
#pragma unroll
    for (int quad = 0; quad < kTileQuads; ++quad) dt[quad] = delta[quad] + bias;
    if (p.delta_softplus) {
#pragma unroll
      for (int quad = 0; quad < kTileQuads; ++quad) dt[quad] = softplus(dt[quad]);
    }
    if (const int steps = steps_in(tile); steps < kTileSteps) {
#pragma unroll
      for (int quad = 0; quad < kTileQuads; ++quad)
        dt[quad] = is_padding(steps, quad) ? 0.f : dt[quad];
    }
  }

  __device__ void share(const float (&values)[kTileQuads], StepValues& with_lanes) const {
#pragma unroll
    for (int quad = 0; quad < kTileQuads; ++quad)
      with_lanes.quads[own_channel][quad][part] = values[quad];
  }

  // Shares dt and dt * u with the channel's other lanes.
  __device__ void share_inputs(int tile, TileBuffer<T>& u_tile, TileBuffer<T>& delta_tile,
                               StepValues& shared_dt, StepValues& shared_dtu) const {
    const OwnSteps<T> u = own(pass.u, u_tile);
    float dt[kTileQuads], dtu[kTileQuads];
    step_sizes(tile, delta_tile, dt);
#pragma unroll
    for (int quad = 0; quad < kTileQuads; ++quad) dtu[quad] = dt[quad] * u[quad];
    share(dt, shared_dt);
    share(dtu, shared_dtu);
  }

  __device__ float sum_over_parts(float value) const {
    value += __shfl_xor_sync(cuda::kAllLanes, value, 2);
    return value + __shfl_xor_sync(cuda::kAllLanes, value, 16);
  }

  // Sums a quad's four values over the channel's lanes; each lane gets the sum of its own step.
  __device__ float sum_own_step(const float* values) const {
    const auto trade = [](float low, float high, bool keeps_high, int distance) {
      return (keeps_high ? high : low) +
             __shfl_xor_sync(cuda::kAllLanes, keeps_high ? low : high, distance);
    };
    return trade(trade(values[0], values[2], part & 2, 16),
                 trade(values[1], values[3], part & 2, 16), part & 1, 2);
  }

  // Multiplies each state's `total` by the product of its decays over a tile.
  __device__ void accumulate_decay(const StepValues& dt, const Quad<Number>* quads,
                                   const Number* rates, Number* total) const {
    float elapsed = 0, reset = 0;
#pragma unroll
    for (int quad = 0; quad < kTileQuads; ++quad) {
      elapsed += dt.quads[own_channel][quad][part];
      reset += quads[quad].reset.values[part];
    }
    elapsed = sum_over_parts(elapsed);
    reset = sum_over_parts(reset);
#pragma unroll
    for (int i = 0; i < kLaneStates; ++i) total[i] = total[i] * decay(rates[i], elapsed, reset);
  }

  __device__ void load(int tile, Quad<Number> (&quads)[kTileQuads]) const {
    constexpr int kPieces = sizeof(quads) / 16;
    const auto* from = reinterpret_cast<const uint4*>(
        pass.quads + (int64_t{batch_group} * pass.tiles + tile) * kTileQuads);
#pragma unroll
    for (int first = 0; first < kPieces; first += kThreads) {
      const int piece = first + threadIdx.x;
      if (piece < kPieces)
        copy_16_bytes_async(reinterpret_cast<uint4*>(quads) + piece, from + piece);
    }
  }

  // What lies outside the tensor becomes zero.
  __device__ void load(int tile, const Tiled& tensor, TileBuffer<T>& buffer) const {
    if (!tensor.data) return;
    if (tensor.vectorized) {
      for_each_piece<TileBuffer<T>::kVector>(tile, tensor, buffer,
                                             [](int, T* shared, T* global, bool inside) {
                                               if (inside)
                                                 return copy_16_bytes_async(shared, global);
                                               *reinterpret_cast<uint4*>(shared) = {};
                                             });
      return;
    }
    T values[kTileQuads];
    for_each_piece<1>(tile, tensor, buffer, [&](int i, T*, T* global, bool inside) {
      values[i] = inside ? *global : T{};
    });
    for_each_piece<1>(tile, tensor, buffer,
                      [&](int i, T* shared, T*, bool) { *shared = values[i]; });
  }

  __device__ void store(int tile, const Tiled& tensor, TileBuffer<T>& buffer) const {
    if (!tensor.data) return;
    if (tensor.vectorized) {
      for_each_piece<TileBuffer<T>::kVector>(
          tile, tensor, buffer, [](int, T* shared, T* global, bool inside) {
            if (inside) *reinterpret_cast<uint4*>(global) = *reinterpret_cast<uint4*>(shared);
          });
      return;
    }
    for_each_piece<1>(tile, tensor, buffer, [](int, T* shared, T* global, bool inside) {
      if (inside) *global = *shared;
    });
  }

  // Calls work(tile, stage) for the segment's tiles, while load(tile, stage) fetches the next.
  template <int kDirection, typename Stage, typename Load, typename Work>
  __device__ void for_each_tile(Stage* stages, const Load& load, const Work& work) const {
    const int count = end_tile - first_tile, first = kDirection > 0 ? first_tile : end_tile - 1;
#pragma unroll 1
    for (int i = 1 - kStages; i < count; ++i) {
      const int ahead = i + kStages - 1;
      if (i >= 0) wait_for_copies();
      if (ahead < count) load(first + kDirection * ahead, stages[ahead & (kStages - 1)]);
      if (kStages == 1) wait_for_copies();
      if (i >= 0) work(first + kDirection * i, stages[i & (kStages - 1)]);
    }
  }

  const Pass<Number>& pass;
  const pk_scan_params& p;
  unsigned strip, batch_group, group_strip, batch;
  int64_t first_channel;
  int channels, segment, first_tile, end_tile;
  int part, own_channel;
  bool active;
  float bias;

 private:
  // Calls visit(index, shared, global, inside) for this thread's pieces of kWidth elements.
  template <int kWidth, typename Visit>
  __device__ void for_each_piece(int tile, const Tiled& tensor, TileBuffer<T>& buffer,
                                 const Visit& visit) const {
    constexpr int kPerRow = kTileSteps / kWidth, kRowsAtOnce = kThreads / kPerRow;
    const int row = threadIdx.x / kPerRow, column = threadIdx.x % kPerRow * kWidth;
    const int steps = steps_in(tile);
    const int rows = tensor.channel_last ? steps : channels;
    const int columns = tensor.channel_last ? channels : steps;
    T* global = static_cast<T*>(tensor.data) + batch * tensor.batch_stride +
                first_channel * tensor.channel_stride + row * tensor.row_stride +
                column * (kWidth > 1 ? 1 : tensor.column_stride);
    global += tile_start(p, pass.tiles, tile) * tensor.step_stride;
#pragma unroll
    for (int i = 0; i < kTileSteps / kRowsAtOnce; ++i, global += kRowsAtOnce * tensor.row_stride) {
      const int own_row = row + i * kRowsAtOnce;
      visit(i, buffer.elements + own_row * buffer.kPitch + column, global,
            own_row < rows && column < columns);
    }
  }
};

// A kernel's dynamic shared memory: Work, then kStages of Work::Stage.
template <typename Work>
struct SharedMemory {
  Work work;
  typename Work::Stage stages[2];

  static constexpr size_t bytes(int sm) {
    return sizeof(Work) + stage_count(sm) * sizeof(typename Work::Stage);
  }

  __device__ static SharedMemory& get() {
    extern __shared__ uint4 dynamic_shared[];
    return *reinterpret_cast<SharedMemory*>(dynamic_shared);
  }
};

}  // namespace pk::scan
