// A block's place in the scan, its pipeline of tiles, and the elementwise work that precedes the
// recurrence.
#pragma once

#include "selective_scan/scan_tiles.cuh"

namespace pk::scan {

// Without asynchronous copies a second stage gains little, and sm_75 has no room for it.
constexpr int stage_count(int sm) { return sm >= 80 ? 2 : 1; }
#ifdef __CUDA_ARCH__
constexpr int kStages = stage_count(__CUDA_ARCH__ / 10);
#else
constexpr int kStages = 2;
#endif

// A kernel's dynamic shared memory. Only the first kStages stages exist.
template <typename Work>
struct SharedMemory {
  Tiled strip_tensors[kTensorCount];  // Pass::tensors, starting at the strip.
  alignas(128) Work work;
  typename Work::Stage stages[2];

  static constexpr size_t bytes(int sm) {
    return sizeof(SharedMemory) - (2 - stage_count(sm)) * sizeof(typename Work::Stage);
  }

  __device__ static SharedMemory& get() {
    static_assert(bytes(75) <= 64 << 10 && bytes(86) <= 99 << 10);
    extern __shared__ __align__(128) uint4 dynamic_shared[];
    return *reinterpret_cast<SharedMemory*>(dynamic_shared);
  }
};

template <typename T, typename Number, Form kForm>
struct Block {
  static constexpr bool kPlain = kForm <= Form::kPlainPacked;

  __device__ Block(const Pass<Number>& pass, Tiled* strip_tensors)
      : pass(pass),
        p(pass.p),
        strip_tensors(strip_tensors),
        own_pairs(cuda::keep_in_register(StepValues::pair_offset(own_channel(), own_pair()))),
        own_vector(cuda::keep_in_register(16 * threadIdx.x)) {
    const unsigned strips = pass.strips, group_strips = pass.group_strips, groups = p.groups;
    strip = blockIdx.x % strips;
    segment = blockIdx.x / strips + pass.first_segment;
    batch_group = strip / group_strips;
    group_strip = strip % group_strips;
    batch = batch_group / groups;
    first_channel = batch_group % groups * pass.group_channels + group_strip * kStripChannels;
    channels = kPlain ? kStripChannels
                      : lesser(kStripChannels, pass.group_channels - group_strip * kStripChannels);
    first_tile = segment * pass.segment_tiles;
    end_tile = min(pass.tiles, first_tile + pass.segment_tiles);
    quads = pass.quads + int64_t{batch_group} * pass.tiles * kTileQuads;
    if (threadIdx.x < kTensorCount) {
      Tiled tensor = pass.tensors[threadIdx.x];
      tensor.data = static_cast<T*>(tensor.data) + batch * tensor.batch_stride +
                    first_channel * tensor.channel_stride;
      strip_tensors[threadIdx.x] = tensor;
    }
    __syncthreads();
    bias = own_parameter(p.delta_bias);
  }

  __device__ float own_parameter(const pk_tensor& tensor) const {
    return own_channel() < channels ? read_or_zero(tensor, first_channel + own_channel()) : 0.f;
  }

  __device__ bool has(TensorId id) const {
    return kPlain && id != kOut ? id != kUngated : pass.tensors[id].present;
  }

  __device__ bool uses_softplus() const { return kPlain || p.delta_softplus; }

  // Only the last slice of states writes the outputs.
  __device__ bool is_last_slice() const {
    return kPlain || pass.first_state + kSliceStates >= p.states;
  }

  __device__ bool is_short(int tile) const { return tile == pass.short_tile; }

  // Octets of nothing but padding would change nothing.
  __device__ int octets_in(int tile) const {
    return is_short(tile) ? ceil_div(pass.short_steps, kOctetSteps) : kTileOctets;
  }

  // At least kOctetSteps, unless the octet ends in padding.
  __device__ int steps_in(int tile, int octet) const {
    return is_short(tile) ? pass.short_steps - octet * kOctetSteps : kOctetSteps;
  }

  __device__ void read(TensorId id, TileBuffer<T>& buffer, OwnValues& values) const {
    access.read(buffer, pass.tensors[id], values);
  }

  __device__ void write(TensorId id, TileBuffer<T>& buffer, const OwnValues& values) const {
    access.write(buffer, pass.tensors[id], values);
  }

  // Copies the first `bytes` of `to`.
  template <typename Array>
  __device__ void load_dense(const void* from, Array& to, unsigned bytes = sizeof(Array)) const {
#pragma unroll
    for (unsigned first = 0; first < sizeof(Array); first += 16 * kThreads) {
      if (first + 16 * kThreads > bytes && first + own_vector >= bytes) break;
      cuda::copy_async<16>(&at_byte<char>(&to, own_vector) + first,
                           static_cast<const char*>(from) + own_vector + first);
    }
  }

  __device__ void load_quads(int tile, Quad<Number> (&to)[kTileQuads]) const {
    load_dense(quads + int64_t{tile} * kTileQuads, to);
  }

  // Copies a tile of each tensor in kIds, to or from consecutive buffers.
  template <bool kLoad, TensorId... kIds>
  __device__ void copy(int tile, TileBuffer<T>* buffers) const {
    if (pass.vectors && !is_short(tile) && channels == kStripChannels) {
      constexpr TensorId ids[] = {kIds...};
      void* const origins[] = {strip_tensors[kIds].data...};
#pragma unroll
      for (int i = 0; i < sizeof...(kIds); ++i) {
        if (has(ids[i]))
          access.template copy_vectors<kLoad>(buffers[i], pass.tensors[ids[i]], origins[i], tile);
      }
      return;
    }
    // Vectors and elements are shared out differently, and a load may follow a store at once.
    if (pass.vectors) __syncthreads();
    copy_elements<kLoad, T, kIds...>(strip_tensors, buffers, tile, channels,
                                     is_short(tile) ? pass.short_steps : kTileSteps);
    if (pass.vectors) __syncthreads();
  }

  // Takes the segment's tiles through load, work and store, each called with (tile, stage). The
  // next tile is fetched during the work. Outputs leave from the buffers that inputs came in; a
  // thread refills only what it has itself just stored.
  template <int kDirection, typename Stage, typename Load, typename Work, typename Store>
  __device__ void for_each_tile(Stage* stages, const Load& load, const Work& work,
                                const Store& store) const {
    const int count = end_tile - first_tile, first = kDirection > 0 ? first_tile : end_tile - 1;
    const auto call = [&](const auto& step, int i) {
      step(first + kDirection * i, stages[i & (kStages - 1)]);
    };
    if (kStages == 2 && count > 0) call(load, 0);
#pragma unroll 1
    for (int i = 0;; ++i) {
      wait_for_copies();
      if (i > 0 && is_last_slice()) call(store, i - 1);
      if (i == count) break;
      if (i + kStages - 1 < count) call(load, i + kStages - 1);
      if (kStages == 1) wait_for_copies();
      call(work, i);
    }
  }

  __device__ void zero_padding(int tile, OwnValues& values) const {
    if (is_short(tile))
      FOR_OWN_STEPS(i) values[i] = own_step(i) < pass.short_steps ? values[i] : 0.f;
  }

  // Padding gets dt = 0, which leaves the state as it is.
  __device__ void step_sizes(int tile, TileBuffer<T>& delta, OwnValues& dt) const {
    read(kDelta, delta, dt);
    FOR_OWN_STEPS(i) dt[i] += bias;
    if (uses_softplus()) FOR_OWN_STEPS(i) dt[i] = softplus(dt[i]);
    zero_padding(tile, dt);
  }

  // Hands dt and dt * u from the elementwise work to the recurrence.
  template <typename Stage, typename Shared>
  __device__ void share_inputs(int tile, Stage& stage, Shared& shared) const {
    OwnValues dt, dtu;
    read(kU, stage.u, dtu);
    step_sizes(tile, stage.delta, dt);
    FOR_OWN_STEPS(i) dtu[i] *= dt[i];
    shared.dt.write(own_pairs, dt);
    shared.dtu.write(own_pairs, dtu);
  }

  // Adds the earlier slices' sums over states; returns false if they only go on to a later slice.
  template <int kCount>
  __device__ bool carry(int tile, OwnValues (&sums)[kCount]) const {
    if (kPlain || !pass.carries) return true;
    float* own = pass.carried +
                 (int64_t{strip} * pass.tiles + tile) * kCount * kOwnSteps * kThreads + threadIdx.x;
    asm volatile("" : "+l"(own));  // Or each of the addresses below is kept for the whole scan.
    __builtin_assume(__isGlobal(own));
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      if (pass.first_state > 0) FOR_OWN_STEPS(i) sums[k][i] += own[(k * kOwnSteps + i) * kThreads];
    }
    if (is_last_slice()) return true;
#pragma unroll
    for (int k = 0; k < kCount; ++k)
      FOR_OWN_STEPS(i) own[(k * kOwnSteps + i) * kThreads] = sums[k][i];
    return false;
  }

  // The strip's states on entering a tile other than the first, 16 for each channel.
  __device__ Number* checkpoint(int tile) const {
    const int64_t row = (int64_t{batch} * (pass.tiles - 1) + tile - 1) * p.channels;
    return pass.checkpoints + (row + first_channel) * kSliceStates;
  }

  const Pass<Number>& pass;
  const pk_scan_params& p;
  Tiled* strip_tensors;
  const TileAccess<T> access;
  const unsigned own_pairs, own_vector;
  const Quad<Number>* quads;
  unsigned strip, batch_group, group_strip, batch;
  int64_t first_channel;
  int channels, segment, first_tile, end_tile;
  float bias;
};

}  // namespace pk::scan
