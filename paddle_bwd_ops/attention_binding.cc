// The three attention backward operators.
#include "common/binding/operator.h"
#include "ops/attention/layout.h"
#include "ops/attention/settings_binding.h"

// Paddle exports these but ships no header for them. Paddle 2.6 lacks the second.
namespace paddle::experimental {
void flash_attn_grad(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
                     const Tensor& lse, const Tensor& seed_offset, const optional<Tensor>& mask,
                     const Tensor& dout, float dropout, bool causal, Tensor* dq, Tensor* dk,
                     Tensor* dv) __attribute__((weak));
void flashmask_attention_grad(const Tensor& q, const Tensor& k, const Tensor& v,
                              const Tensor& row_bounds, const Tensor& out, const Tensor& lse,
                              const Tensor& seed_offset, const Tensor& dout, float dropout,
                              bool causal, Tensor* dq, Tensor* dk, Tensor* dv)
    __attribute__((weak));
}  // namespace paddle::experimental

namespace pk::binding {
namespace {

class Attention {
 public:
  Attention(const char* op, In q, In k, In v, In out, In lse, In seed_offset, In dout,
            float dropout, bool causal)
      : call_(op, "q", q),
        q_(q),
        k_(k),
        v_(v),
        out_(out),
        lse_(lse),
        seed_offset_(seed_offset),
        dout_(dout),
        dropout_(dropout) {
    const Shape queries = call_.shape("q", q, 4), keys = call_.shape("k", k, 4);
    p_.batch = queries[0];
    p_.queries = queries[1];
    p_.heads = queries[2];
    p_.head_size = queries[3];
    p_.keys = keys[1];
    p_.key_heads = keys[2];
    p_.causal = causal;
    require_divides_heads("k", p_.key_heads);
    call_.require(dropout >= 0 && dropout < 1, "dropout must be in [0, 1), got ", dropout);
    p_.q = call_.floats("q", q, queries);
    p_.k = call_.typed("k", k, {p_.batch, p_.keys, p_.key_heads, p_.head_size}, q.dtype());
    p_.v = call_.typed("v", v, keys, q.dtype());
    p_.out = call_.floats("out", out, queries);
    p_.dout = call_.floats("out_grad", dout, queries);
    p_.lse = log_sum_exp(lse);
    // Only some calls under the flag use that version, so the alignment cannot be known.
    call_.require(
        !causal || p_.queries == p_.keys || paddle_flag<int32_t>("flash_attn_version", 2) != 3,
        "with FLAGS_flash_attn_version=3, causal needs as many queries as keys, got ", p_.queries,
        " and ", p_.keys,
        ": that forward aligns its mask to the last key, and this backward to the first");
  }

  Tensors with_additive_mask(In mask) {
    paddle::optional<Tensor> given;
    if (mask.defined()) given = mask, p_.mask = broadcast_mask(mask);
    if (!needs_paddle()) return with_our_kernel();
    require_from_paddle(paddle::experimental::flash_attn_grad, "flash_attn_grad");
    Tensors d(3);
    paddle::experimental::flash_attn_grad(q_, k_, v_, out_, lse_, seed_offset_, given, dout_,
                                          dropout_, p_.causal, &d[0], &d[1], &d[2]);
    return d;
  }

  Tensors with_flashmask(In bounds) {
    const Shape shape = call_.shape("startend_row_indices", bounds, 4);
    const int64_t count = shape[3];
    call_.require(count == 2 || count == (p_.causal ? 1 : 4), "startend_row_indices must have ",
                  p_.causal ? "1 or 2 columns when causal" : "2 or 4 columns when not causal",
                  ", got ", count);
    set_bounds("startend_row_indices", bounds, {p_.batch, shape[1], p_.keys, count});
    return needs_paddle() ? paddles_flashmask(bounds) : with_our_kernel();
  }

  Tensors with_start_rows(In starts) {
    const char* name = "attn_mask_start_row_indices";
    set_bounds(name, starts, {p_.batch, call_.shape(name, starts, 3)[1], p_.keys});
    if (!needs_paddle()) return with_our_kernel();
    namespace api = paddle::experimental;
    const Tensor column = api::reshape(starts, {p_.batch, p_.bound_heads, p_.keys, 1});
    // FlashMask has no one-column form without causal; a second bound of 0 masks nothing more.
    return paddles_flashmask(p_.causal ? column
                                       : api::concat({column, api::full_like(column, 0)}, 3));
  }

 private:
  void require_divides_heads(const char* name, int64_t heads) const {
    call_.require(heads > 0 && p_.heads % heads == 0, "the heads of ", name, " must divide q's ",
                  p_.heads, ", got ", heads);
  }

  void require_from_paddle(bool present, const char* function) const {
    call_.require(present, "dropout needs Paddle's ", function,
                  ", which the installed Paddle lacks; use Paddle 3, or a dropout of 0");
    call_.require(seed_offset_.defined(), "seed_offset must be a tensor, got None");
  }

  // Paddle 2.6 to 3.2 round the last axis up to a multiple of 128, but fill the buffer as if they
  // had not: the rows lie end to end, and all the slack is after the last.
  pk_tensor log_sum_exp(In lse) {
    const char* name = "softmax_lse";
    const int64_t padded = ceil_div(p_.queries, 128) * 128;
    const int64_t rows = call_.shape(name, lse, 3)[2] == padded ? padded : p_.queries;
    const pk_tensor given = call_.typed(name, lse, {p_.batch, p_.heads, rows}, DataType::FLOAT32);
    if (rows == p_.queries) return given;
    return {
        origin_of(keep(contiguous(lse))).data, PK_FLOAT32, {p_.heads * p_.queries, p_.queries, 1}};
  }

  // Leading axes beyond the last three together make up the batch.
  pk_tensor broadcast_mask(In mask) {
    const Shape shape = mask.shape();
    call_.require(shape.size() >= 4, "attn_mask must have at least 4 axes, got shape ", shape);
    const bool merges = shape.size() > 4;
    call_.require_floats("attn_mask", mask, shape);
    pk_tensor result = merges ? origin_of(keep(contiguous(mask))) : view(mask);
    Shape merged(shape.end() - 4, shape.end());
    for (size_t axis = 0; axis + 4 < shape.size(); ++axis) merged[0] *= shape[axis];
    const Shape full{p_.batch, p_.heads, p_.queries, p_.keys};
    for (int64_t axis = 3, stride = 1; axis >= 0; stride *= merged[axis--]) {
      call_.require(merged[axis] == 1 || merged[axis] == full[axis], "attn_mask must broadcast to ",
                    full, ", got ", shape);
      if (merges) result.stride[axis] = merged[axis] == 1 ? 0 : stride;
    }
    return result;
  }

  void set_bounds(const char* name, In bounds, const Shape& shape) {
    p_.bound_heads = shape[1];
    p_.bound_count = shape.size() == 4 ? shape[3] : 1;
    require_divides_heads(name, p_.bound_heads);
    p_.row_bounds = call_.integers(name, bounds, shape);
  }

  Tensors paddles_flashmask(In bounds) const {
    require_from_paddle(paddle::experimental::flashmask_attention_grad, "flashmask_attention_grad");
    const Tensor narrow = bounds.dtype() == DataType::INT32 ? bounds : bounds.cast(DataType::INT32);
    Tensors d(3);
    paddle::experimental::flashmask_attention_grad(q_, k_, v_, narrow, out_, lse_, seed_offset_,
                                                   dout_, dropout_, p_.causal, &d[0], &d[1], &d[2]);
    return d;
  }

  // Only Paddle can replay the random stream of its forward.
  bool needs_paddle() const {
    call_.require(dropout_ == 0 || call_.on_gpu(), "dropout must be 0 on the CPU, which cannot ",
                  "replay the GPU's random stream, got ", dropout_);
    return dropout_ > 0;
  }

  Tensor keep(const Tensor& copy) { return copies_.emplace_back(copy); }

  // The tensor itself, unless it has another dtype than q or a layout that the kernels refuse.
  pk_tensor readable_on_gpu(In tensor) {
    if (tensor.dtype() != q_.dtype()) return view(keep(dense_copy(tensor).cast(q_.dtype())));
    return view(attention::has_gpu_layout(view(tensor)) ? tensor : keep(dense_copy(tensor)));
  }

  void prepare_for_gpu() {
    call_.require(q_.dtype() != DataType::FLOAT32,
                  "q must be float16 or bfloat16 on the GPU, got float32");
    call_.require(p_.head_size % 8 == 0 && p_.head_size <= 256,
                  "the head size must be a multiple of 8 up to 256 on the GPU, got ", p_.head_size);
    read_gpu_settings(call_, p_);
    p_.q = readable_on_gpu(q_);
    p_.k = readable_on_gpu(k_);
    p_.v = readable_on_gpu(v_);
    p_.out = readable_on_gpu(out_);
    p_.dout = readable_on_gpu(dout_);
  }

  Tensors with_our_kernel() {
    if (call_.on_gpu()) prepare_for_gpu();
    const Tensors d{call_.empty_like(q_), call_.empty_like(k_), call_.empty_like(v_)};
    p_.dq = view(d[0]);
    p_.dk = view(d[1]);
    p_.dv = view(d[2]);
    call_.run(PK_KERNEL(pk_attention_backward), p_);
    return d;
  }

  const Call call_;
  const Tensor q_, k_, v_, out_, lse_, seed_offset_, dout_;
  const float dropout_;
  Tensors copies_;
  pk_attention_params p_{};
};

Tensors dense(In q, In k, In v, In out, In lse, Optional seed_offset, Optional mask, In dout,
              float dropout, bool causal) {
  return Attention("flash_attn_bwd", q, k, v, out, lse, seed_offset, dout, dropout, causal)
      .with_additive_mask(mask);
}

Tensors flashmask(In q, In k, In v, In bounds, In out, In lse, Optional seed_offset, In dout,
                  float dropout, bool causal) {
  return Attention("flashmask_attn_bwd", q, k, v, out, lse, seed_offset, dout, dropout, causal)
      .with_flashmask(bounds);
}

// attn_mask_start_row is only a hint for speed.
Tensors start_rows(In q, In k, In v, In starts, In out, In lse, Optional seed_offset, In dout,
                   float dropout, bool causal, int /*attn_mask_start_row*/) {
  return Attention("flash_attn_with_sparse_mask_bwd", q, k, v, out, lse, seed_offset, dout, dropout,
                   causal)
      .with_start_rows(starts);
}

Schema schema(const char* name, const Names& inputs, const Names& more_attributes = {}) {
  return {
      .name = name,
      .inputs = joined({"q", "k", "v"}, inputs),
      .attributes = joined({"dropout", "causal"}, more_attributes),
      .outputs = {"q_grad", "k_grad", "v_grad"},
      .infer = like<0, 1, 2>,
      .required_in_graphs = {"seed_offset"},
  };
}

}  // namespace

void declare_linear(pybind11::module_& module);

PK_EXTENSION(module) {
  declare_linear(module);
  const Names rest{"out", "softmax_lse", "seed_offset", "out_grad"};
  // PaddleNLP's paddlenlp_ops registers a flash_attn_bwd too, and Paddle aborts at a second one.
  declare<dense>(module, "flash_attn_bwd",
                 schema("paddle_kernels_flash_attn_bwd",
                        {"out", "softmax_lse", "seed_offset", "attn_mask", "out_grad"}));
  declare<flashmask>(module, "flashmask_attn_bwd",
                     schema("flashmask_attn_bwd", joined({"startend_row_indices"}, rest)));
  declare<start_rows>(
      module, "flash_attn_with_sparse_mask_bwd",
      schema("flash_attn_with_sparse_mask_bwd", joined({"attn_mask_start_row_indices"}, rest),
             {"attn_mask_start_row"}));
}

}  // namespace pk::binding
