// The attention backward on Hopper, for head sizes up to 128.
//
// One thread block stays on each multiprocessor and runs jobs of 128 keys (attention_problem.cuh).
// Each of its two warpgroups owns 64 of them, and for each tile of queries computes
//   1. s^T = k q^T and dp^T = v dout^T, and from them p^T and ds^T in registers;
//   2. dv += p^T dout and dk += ds^T q, and half of the previous tile's dq = ds k.
// dq needs both warpgroups' ds; being a tile late, it lets them run half a tile apart. They take
// turns at step 2, so that one's products hide the other's exponentials.
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/copy_sm90.hpp>

#include "paddle_bwd_ops/attention_pipeline.cuh"
#include "paddle_bwd_ops/attention_wgmma.cuh"

namespace pk::attention {
namespace {

template <typename T, int kSlabs>
class Warpgroup {
  using S = Shared<kSlabs>;
  static constexpr int kScores = S::kQueries / 2, kSums = S::kFeatures / 2;  // For each thread.
  // dq is stored while the products after it run. With 128 queries, registers leave room for one.
  static constexpr bool kDvAfterDq = kSlabs == 2;

 public:
  __device__ Warpgroup(const Problem& p, S& s, int group) : p(p), s(s), group(group) {}

  __device__ void run() {
    if (group == 1) give_baton();
    for (unsigned jobs_done = 0;; ++jobs_done) {
      int flags = flags_of(step);
      if (flags & kNoMoreJobs) break;
      float dk[kSums] = {}, dv[kSums] = {};
      s.keys.wait_until_full(jobs_done);
      bool more = visit<false>(dk, dv, flags);
      while (more) more = visit<true>(dk, dv, flags);

      float dq[kSlab / 2];
      take_baton();
      start_previous_dq(dq);
      give_baton();
      finish_product<0>(dq);
      s.keys.emptied(jobs_done);
      hand_over_previous_dq(dq);
      const Job job = s.visits[(step - 1) % kVisitRing].job;
      const int key = job.block * kKeys + first_row();
      store_band<T, true>(dv, 1, p, p.dv, p.dv_sums, job, key, 0);
      store_band<T, true>(dk, p.scale, p, p.dk, p.dk_sums, job, key, 0);
    }
    if (group == 0) take_baton();
    s.dq_parts[group].wait_until_empty(step);
    s.dq_parts[group].filled(step);  // The adder finds kNoMoreJobs.
  }

 private:
  __device__ int first_row() const { return (threadIdx.x - kGroupThreads) / kWarp * kBand; }

  __device__ int flags_of(unsigned of_step) {
    s.queries.wait_until_full(of_step);
    return uniform(s.visits[of_step % kVisitRing].flags);
  }

  // Says whether the job has another visit, and if so replaces `flags` with that one's.
  template <bool kAfterAnother>
  __device__ bool visit(float (&dk)[kSums], float (&dv)[kSums], int& flags) {
    auto &q = s.q[step % kStages], &dout = s.dout[step % kStages];
    float weights[kScores] = {}, ds[kScores];
    if (flags & kMasked) {
      const Visit& visit = s.visits[step % kVisitRing];
      start_from_mask(weights, p, visit.batch, visit.head, visit.plan,
                      visit.job.block * kKeys + first_row(), visit.tile * S::kQueries);
    }
    start_offsets(weights, s.offsets[step % kStages], kScoreOffset, true);
    start_product<T, S::kFeatures>(weights, along_rows(s.k, group * kGroupKeys), along_rows(q),
                                   true);
    start_offsets(ds, s.offsets[step % kStages], kProductOffset, false);
    start_product<T, S::kFeatures>(ds, along_rows(s.v, group * kGroupKeys), along_rows(dout), true);
    finish_product<1>(weights);
    to_weights(weights, p);
    finish_product<0>(ds);
    to_score_gradients(ds, weights);
    auto rounded_ds = Pack<T, kScores>::rounded(ds);
    auto rounded_weights = Pack<T, kScores>::rounded(weights);
    rounded_weights.keep_packed();  // Rounds now, not while holding the baton.
    rounded_ds.keep_packed();

    if constexpr (!kDvAfterDq) start_product(dv, rounded_weights, down_columns(dout));
    take_baton();
    share_ds(rounded_ds);
    float dq[kSlab / 2];
    if constexpr (kAfterAnother) start_previous_dq(dq);
    if constexpr (kDvAfterDq) start_product(dv, rounded_weights, down_columns(dout));
    start_product(dk, rounded_ds, down_columns(q));
    if constexpr (kAfterAnother) finish_product<1 + kDvAfterDq>(dq);
    give_baton();
    if constexpr (kAfterAnother) hand_over_previous_dq(dq);
    const bool more = !(flags & kLastOfJob);
    if (more) flags = flags_of(step + 1);
    finish_product<0>(dk);
    pin(dv);
    s.queries.emptied(step++);
    return more;
  }

  // The baton also guards ds: its giver has written its latest rows and read the tile before.
  __device__ void take_baton() {
    cutlass::arch::NamedBarrier::sync(kGroups * kGroupThreads, group);
  }
  __device__ void give_baton() {
    cutlass::arch::fence_view_async_shared();
    cutlass::arch::NamedBarrier::arrive(kGroups * kGroupThreads, 1 - group);
  }

  __device__ void share_ds(const Pack<T, kScores>& ds) {
    auto& tile = s.ds[step % 2];
    const unsigned own = tile.offset(first_row() + lane() % 16, lane() / 16 * 8);
#pragma unroll
    for (int i = 0; i < kScores / 2; i += 4) {
      cute::SM90_U32x4_STSM_N::copy(
          ds.words[i], ds.words[i + 1], ds.words[i + 2], ds.words[i + 3],
          *reinterpret_cast<cute::uint128_t*>(tile.at(tile.moved(own, 0, 4 * i))));
    }
  }

  __device__ void start_previous_dq(float (&dq)[kSlab / 2]) {
    start_product<T, kKeys>(dq, down_columns(s.ds[(step - 1) % 2], S::dq_query_slab(group)),
                            down_columns(s.k, S::dq_feature_slab(group)), false);
  }

  __device__ void hand_over_previous_dq(const float (&dq)[kSlab / 2]) {
    const int own = threadIdx.x % kGroupThreads / kWarp * (kBand * kSlab / 4) + lane();
    s.dq_parts[group].wait_until_empty(step - 1);
#pragma unroll
    for (int i = 0; i < kSlab / 2; i += 4)
      s.dq[group][own + i / 4 * kWarp] = {dq[i], dq[i + 1], dq[i + 2], dq[i + 3]};
    s.dq_parts[group].filled(step - 1);
  }

  const Problem& p;
  S& s;
  const int group;
  unsigned step = 0;
};

template <typename T, int kSlabs>
__global__ __launch_bounds__(kThreads, 1) void wgmma_backward_kernel(
    const __grid_constant__ Problem p, const __grid_constant__ TensorMaps maps) {
  extern __shared__ __align__(1024) char memory[];
  auto& s = *reinterpret_cast<Shared<kSlabs>*>(memory);
  const int warp = uniform(threadIdx.x / kWarp);
  if (threadIdx.x == 0) {
    s.keys.init(1, kGroups * kGroupWarps);
    s.queries.init(1, kGroups * kGroupWarps);
    for (auto& part : s.dq_parts) part.init(kGroupWarps, 1);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  if (warp < kGroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<24>();
    if (warp == 0) run_loader(p, maps, s);
    if (warp > 0 && warp <= kGroups && lane() == 0) run_adder(p, s, warp - 1);
  } else {
    cutlass::arch::warpgroup_reg_alloc<240>();
    Warpgroup<T, kSlabs>(p, s, warp / kGroupWarps - 1).run();
  }
}

// Through the runtime, so that the library also loads where there is no driver.
auto* find_encoder() {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault);
#endif
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

// Rows and features beyond the tensor's are read as zeros.
int describe(CUtensorMap& map, const Problem& p, const pk_tensor& tensor, cuuint64_t rows,
             cuuint64_t heads, cuuint32_t tile_rows) {
  static const auto encode = find_encoder();
  if (!encode) return cudaErrorSymbolNotFound;
  const auto bytes = [&](int axis) { return static_cast<cuuint64_t>(2 * tensor.stride[axis]); };
  const cuuint64_t sizes[] = {cuuint64_t(p.head_size), rows, heads, cuuint64_t(p.batch)};
  const cuuint64_t strides[] = {bytes(1), bytes(2), bytes(0)};
  const cuuint32_t box[] = {kSlab, tile_rows, 1, 1}, steps[] = {1, 1, 1, 1};
  // The driver's error codes are the runtime's too.
  return encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, tensor.data, sizes, strides, box, steps,
                CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

template <typename T, int kSlabs>
int launch_wgmma(const Problem& p, const pk_launch* context) {
  static_assert(sizeof(Shared<kSlabs>) <= 227 << 10);
  TensorMaps maps;
  PK_RETURN_IF_FAILED(describe(maps.q, p, p.q, p.queries, p.heads, p.tile_queries));
  PK_RETURN_IF_FAILED(describe(maps.dout, p, p.dout, p.queries, p.heads, p.tile_queries));
  PK_RETURN_IF_FAILED(describe(maps.k, p, p.k, p.keys, p.key_heads, kKeys));
  PK_RETURN_IF_FAILED(describe(maps.v, p, p.v, p.keys, p.key_heads, kKeys));
  const Grid grid{lesser(p.jobs(), multiprocessor_count()), kThreads, sizeof(Shared<kSlabs>)};
  return launch(wgmma_backward_kernel<T, kSlabs>, grid, context, p, maps);
}

template <int kSlabs>
Kernel with_slabs(int64_t dtype) {
  return {kKeys, Shared<kSlabs>::kQueries, kSlabs, true,
          dtype == PK_FLOAT16 ? launch_wgmma<Half, kSlabs> : launch_wgmma<BFloat16, kSlabs>};
}

}  // namespace

Kernel wgmma_kernel(const pk_attention_params& p) {
  return p.head_size <= kSlab ? with_slabs<1>(p.q.dtype) : with_slabs<2>(p.q.dtype);
}

}  // namespace pk::attention
