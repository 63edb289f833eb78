// The GPU's entry points: they lay out the workspace, copy what the kernels cannot read in place,
// and launch the kernels in order.
#include "common/cuda/architecture.cuh"
#include "common/cuda/loops.cuh"
#include "ops/mamba2/stepwise.cuh"
#include "ops/mamba2/sweep.cuh"

namespace pk::ssd {
namespace {

constexpr int kPack = 8, kSharedBytesOfSm86 = 99 << 10;

// (batch, length, count, width), as it is given and as the kernels take it.
struct Staged {
  pk_tensor given, aligned;
  int64_t count, width;

  bool is_copy() const { return aligned.data != given.data; }
  int64_t pitch() const { return ceil_div(width, kPack) * kPack; }
};

struct Pass : Loops {
  Pass(const pk_ssd_params& p, pk_launch* launch, bool is_backward)
      : Loops(launch), p(p), chunks{p.batch, p.length, p.heads, p.head_size, p.groups, p.states} {
    const int shared_bytes = p.as_sm == 86
                                 ? kSharedBytesOfSm86
                                 : device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
    const bool is_short = is_backward && shared_bytes < sizeof(GradientsShared<Half, 128, 2>);
    chunks.slice_states = p.states <= 64 || is_short ? 64 : 128;
    chunks.count = ceil_div(p.length, kSteps), chunks.slabs = ceil_div(p.head_size, kSlab);
    chunks.slices = greater(1, ceil_div(p.states, chunks.slice_states));
    chunks.decays = workspace.take<Decays>(chunks.of_all_heads());
    chunks.met_non_finite = workspace.take<bool>(p.batch * p.heads);
    states = workspace.take(p.batch * p.heads * p.head_size * p.states);
    if (chunks.slices > 1)
      partial = workspace.take(chunks.of_all_heads() * chunks.slabs * kSteps * kSlab);
    x = of_heads(p.x), B = staged(p.B, p.groups, p.states), C = staged(p.C, p.groups, p.states);
  }

  bool is_aligned(const pk_tensor& tensor, int64_t width) const {
    return tensor.data && tensor.dtype == p.x.dtype && width % kPack == 0 &&
           can_pack(tensor, 3, kPack);
  }

  Staged staged(const pk_tensor& given, int64_t count, int64_t width, bool needs_room = false) {
    Staged s{given, given, count, width};
    if (!needs_room && is_aligned(given, width)) return s;
    const int64_t step = count * s.pitch();
    s.aligned = {workspace.take<uint16_t>(p.batch * p.length * step),
                 p.x.dtype,
                 {p.length * step, step, s.pitch(), 1}};
    return s;
  }
  Staged of_heads(const pk_tensor& given, bool needs_room = false) {
    return staged(given, p.heads, p.head_size, needs_room);
  }

  void* checkpoints() {
    return workspace.take<uint16_t>(chunks.pieces() * kSlab * chunks.slice_states);
  }

  // Calls body(row, step, third, column).
  template <typename Body>
  void for_elements(int64_t count, int64_t width, const Body& body) {
    const int64_t length = p.length;
    const unsigned columns = width;
    for_rows(p.batch * length, count * width, [=] __device__(int64_t token, int64_t index) {
      body(token / length, token % length, index / columns, index % columns);
    });
  }

  void copy_in(Staged s) {
    if (!s.is_copy()) return;
    for_elements(s.count, s.pitch(), [=] __device__(int64_t i, int64_t j, int64_t k, int64_t l) {
      write(l < s.width ? read_or_zero(s.given, i, j, k, l) : 0, s.aligned, i, j, k, l);
    });
  }

  void copy_out(Staged s) {
    if (!s.is_copy()) return;
    for_elements(s.count, s.width, [=] __device__(int64_t i, int64_t j, int64_t k, int64_t l) {
      write(read(s.aligned, i, j, k, l), s.given, i, j, k, l);
    });
  }

  // Calls body(HeadsChunk) on a warp.
  template <typename Body>
  void for_chunks(const Body& body) {
    const Chunks c = chunks;
    for_each(c.of_all_heads() * kWarp, 0,
             [=] __device__(int64_t thread) { body(HeadsChunk(c, thread / kWarp)); });
  }

  void start() {
    copy_in(x), copy_in(B), copy_in(C);
    const pk_ssd_params params = p;
    const Chunks c = chunks;
    for_chunks([=] __device__(HeadsChunk at) { make_decays(params, c, at); });
  }

  Sweep forward() const {
    return {x.aligned, C.aligned, B.aligned, p.initial, {}, nullptr, {}, p.D, {}, partial};
  }

  void run(const Sweeps& sweeps) {
#if PK_WGMMA
    if (uses_hopper(p.as_sm)) return run(sweep_sm90, sweeps);
#endif
    run(sweep_sm80, sweeps);
  }

  void differentiate(const ChunkGradients& gradients) {
#if PK_WGMMA
    if (uses_hopper(p.as_sm)) return run(gradients_sm90, gradients);
#endif
    run(gradients_sm80, gradients);
  }

  template <typename Work>
  void run(int (*kernel)(const Work&, const pk_launch*), const Work& work) {
    if (status == PK_OK) status = kernel(work, context);
  }

  const pk_ssd_params& p;
  Chunks chunks;
  float *states, *partial = nullptr;
  Staged x, B, C;
};

int status_on_gpu(const pk_ssd_params& p) {
  PK_RETURN_IF_FAILED(status_of(p));
  if (p.x.dtype != PK_FLOAT16 && p.x.dtype != PK_BFLOAT16) return PK_UNSUPPORTED_DTYPE;
  const bool is_countable = p.batch * ceil_div(p.length, kSteps) * p.heads <= INT_MAX;
  return is_countable ? PK_OK : PK_UNSUPPORTED_LAYOUT;
}

// Goes on from the checkpoint before each sequence's last chunk. Bounds out of order give NaN.
void write_last_of_sequences(Pass& pass, const Stepwise s) {
  const pk_ssd_params& p = pass.p;
  const Chunks c = pass.chunks;
  const auto value = [s] __device__(int64_t sequence, int64_t head, int64_t channel, int64_t n) {
    const pk_ssd_params& p = s.p;
    const int64_t begin = read_integer(p.cu_seqlens, sequence);
    const int64_t end = read_integer(p.cu_seqlens, sequence + 1);
    if (begin < 0 || end < begin || end > p.length) return NAN;
    if (begin == end) return 0.f;
    const int64_t chunk = (end - 1) / kSteps, group = head / s.chunks.members();
    float state = read(s.checkpoint(0, s.chunks.index(0, chunk, head), channel, n), 0);
    for (int64_t t = chunk * kSteps; t < end; ++t) {
      const Step step = Step::at(s, 0, t, head);
      state = step.kept(state) +
              step.delta * read(p.x, 0, t, head, channel) * read(p.B, 0, t, group, n);
    }
    return state;
  };
  const pk_tensor to = p.last_of_sequences;
  pass.for_rows(p.sequences * p.heads, p.head_size * p.states,
                [=] __device__(int64_t row, int64_t column) {
                  const int64_t sequence = row / c.heads, head = row % c.heads;
                  const int64_t channel = column / c.states, n = column % c.states;
                  write(value(sequence, head, channel, n), to, sequence, head, channel, n);
                });
}

// `g` holds y before its gate, and gets that y's gradient.
void differentiate_gate(Pass& pass, Staged g) {
  const pk_tensor dy = pass.p.dy, z = pass.p.z, dz = pass.p.dz;
  pass.for_elements(g.count, g.pitch(), [=] __device__(int64_t i, int64_t j, int64_t k, int64_t l) {
    if (l >= g.width) return write(0, g.aligned, i, j, k, l);
    const float gate = read(z, i, j, k, l), gradient = read_or_zero(dy, i, j, k, l);
    write(gradient * read(g.aligned, i, j, k, l) * silu_slope(gate), dz, i, j, k, l);
    write(gradient * silu(gate), g.aligned, i, j, k, l);
  });
}

// With few chunks, a group's heads are shared out until every multiprocessor has a block.
int64_t parts_of_groups(const Chunks& c) {
  const int64_t blocks = greater(1, c.batch * c.count * c.groups * c.slices);
  return greater(1, lesser(c.members(), multiprocessor_count() / blocks));
}

Side side_of(Pass& pass, int64_t parts, const Sweep& sweep, const Sweep& other,
             const pk_tensor& gradient) {
  const pk_ssd_params& p = pass.p;
  Side side{sweep.in, sweep.keys, other.checkpoints, gradient, pass.is_aligned(gradient, p.states)};
  if (parts == 1) return side;
  const int64_t step = p.groups * p.states;
  float* room = pass.workspace.take(p.batch * parts * p.length * step);
  side.gradient = {room, PK_FLOAT32, {p.length * step, step, p.states, 1}}, side.is_aligned = false;
  return side;
}

void add_up_parts(Pass& pass, const ChunkGradients& g) {
  if (g.parts == 1) return;
  const pk_tensor dB = pass.p.dB, dC = pass.p.dC;
  pass.for_elements(pass.p.groups, pass.p.states,
                    [=] __device__(int64_t row, int64_t j, int64_t k, int64_t l) {
                      float sums[2] = {};
                      for (int64_t i = row * g.parts; i < (row + 1) * g.parts; ++i) {
#pragma unroll
                        for (int side = 0; side < 2; ++side)
                          sums[side] += *address<float>(g.sides[side].gradient, i, j, k, l);
                      }
                      write(sums[0], dC, row, j, k, l), write(sums[1], dB, row, j, k, l);
                    });
}

void differentiate_chunks(Pass& pass, const ChunkGradients& g, HeadTerms* terms) {
  const pk_ssd_params p = pass.p;
  pass.for_chunks([=] __device__(HeadsChunk at) {
    const HeadTerms own = differentiate_decays(p, g, at);
    if (lane() == 0) terms[at.index] = own;
  });
}

void add_up_chunks(Pass& pass, const ChunkGradients& g, HeadTerms* terms) {
  const pk_ssd_params& p = pass.p;
  const int64_t rows = p.batch * g.chunks.count, size = p.head_size;
  const pk_tensor dA = p.dA, dbias = p.ddt_bias, dD = p.dD;
  pass.sum_columns(&terms->dA, rows, 3 * p.heads, [=] __device__(int64_t column, float sum) {
    if (column % 3 == 0) write(sum, dA, column / 3);
    if (column % 3 == 1) write(sum, dbias, column / 3);
    if (column % 3 == 2 && !dD.stride[1]) write(sum, dD, column / 3);
  });
  if (!dD.data || !dD.stride[1]) return;
  pass.sum_columns(g.dskip, rows, p.heads * size, [=] __device__(int64_t column, float sum) {
    write(sum, dD, column / size, column % size);
  });
}

}  // namespace

PK_EXPORT int pk_ssd_forward_cuda(const pk_ssd_params* params, pk_launch* launch) {
  const pk_ssd_params& p = *params;
  PK_RETURN_IF_FAILED(status_on_gpu(p));
  Pass pass(p, launch, false);
  const Staged y = pass.of_heads(p.y), z = p.z.data ? pass.of_heads(p.z) : Staged{};
  Sweep sweep = pass.forward();
  sweep.out = y.aligned, sweep.gate = z.aligned, sweep.last_state = p.last;
  if (p.sequences) sweep.checkpoints = pass.checkpoints();
  if (!pass.workspace.fits()) return PK_NEEDS_WORKSPACE;

  pass.start(), pass.copy_in(z);
  pass.run({pass.chunks, sweep, {}, true, false});
  pass.copy_out(y);
  const Stepwise stepwise{p, pass.chunks, pass.states, {sweep.checkpoints}};
  pass.run(redo_stepwise, stepwise);
  write_last_of_sequences(pass, stepwise);
  return pass.status;
}

PK_EXPORT int pk_ssd_backward_cuda(const pk_ssd_params* params, pk_launch* launch) {
  const pk_ssd_params& p = *params;
  PK_RETURN_IF_FAILED(status_on_gpu(p));
  Pass pass(p, launch, true);
  const Chunks& c = pass.chunks;
  const bool is_gated = p.z.data;
  const Staged g = pass.of_heads(p.dy, is_gated), dx = pass.of_heads(p.dx);
  Sweep forward = pass.forward();
  forward.checkpoints = pass.checkpoints(), forward.out = g.aligned;
  const Sweep reverse{g.aligned,  pass.B.aligned,     pass.C.aligned, p.dlast,
                      p.dinitial, pass.checkpoints(), dx.aligned,     p.D,
                      {},         pass.partial};
  const int64_t parts = parts_of_groups(c);
  const ChunkGradients gradients{
      c,
      {side_of(pass, parts, reverse, forward, p.dC), side_of(pass, parts, forward, reverse, p.dB)},
      parts,
      pass.workspace.take<StepTerms>(c.pieces()),
      p.dD.data ? pass.workspace.take(c.of_all_heads() * p.head_size) : nullptr};
  HeadTerms* head_terms = pass.workspace.take<HeadTerms>(c.of_all_heads());
  if (!pass.workspace.fits()) return PK_NEEDS_WORKSPACE;

  pass.start();
  if (is_gated) {
    pass.run({c, forward, {}, true, false});
    differentiate_gate(pass, g);
  } else {
    pass.copy_in(g);
  }
  pass.run({c, forward, reverse, !is_gated, true});
  pass.copy_out(dx);
  pass.differentiate(gradients);
  add_up_parts(pass, gradients);
  differentiate_chunks(pass, gradients, head_terms);
  pass.run(redo_stepwise,
           {p, c, pass.states, {forward.checkpoints, reverse.checkpoints}, g.aligned, head_terms});
  add_up_chunks(pass, gradients, head_terms);
  return pass.status;
}

}  // namespace pk::ssd
