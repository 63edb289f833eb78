// flash_attention and flash_attention_varlen. A mask that needs a gradient comes as `learned_mask`.
#include "common/binding/operator.h"
#include "ops/attention/sequences.h"
#include "ops/attention/settings_binding.h"

namespace pk::binding {
namespace {

namespace api = paddle::experimental;

struct Options {
  bool causal;
  float scale;      // 0 for the default.
  int left, right;  // -1 for no limit.
  float softcap, dropout;
};

// Packed tensors lack the batch axis.
class Attention {
 public:
  Attention(bool is_packed, In q, In k, In v, In learned_mask, In mask, In seed, const Options& o)
      : call_(is_packed ? "flash_attention_varlen" : "flash_attention", "q", q),
        rank_(is_packed ? 3 : 4),
        q_(q),
        k_(k),
        v_(v),
        learned_mask_(learned_mask) {
    set_tensors();
    set_options(o);
    set_mask(learned_mask.defined() ? learned_mask : mask);
    call_.require(!o.dropout || seed.defined(), "dropout needs a seed");
    p_.seed = call_.typed("seed", seed, {2}, DataType::INT64);
    if (!call_.on_gpu()) return;
    call_.require(q.dtype() != DataType::FLOAT32,
                  "q must be float16 or bfloat16 on the GPU, got float32; cast it, or use AMP");
    call_.require(p_.head_size <= 256 && p_.value_size <= 256,
                  "the head sizes must be at most 256 on the GPU, got ", p_.head_size, " and ",
                  p_.value_size);
    read_gpu_settings(call_, p_);
  }

  Attention& in_rows(In bounds, In key_lengths) {
    if (bounds.defined()) set_bounds(bounds);
    set_key_lengths(key_lengths, p_.batch);
    return *this;
  }

  Attention& packed(In query_starts, In key_starts, In key_lengths) {
    const Shape shape = call_.shape("cu_seqlens_q", query_starts, 1);
    call_.require(shape[0] > 0, "cu_seqlens_q must start with 0, got no elements");
    p_.sequences = shape[0] - 1;
    p_.query_starts = starts("cu_seqlens_q", query_starts, p_.queries);
    p_.key_starts = starts("cu_seqlens_k", key_starts, p_.keys);
    set_key_lengths(key_lengths, p_.sequences);
    return *this;
  }

  Tensors forward() {
    const Tensors results{call_.empty(out_shape(), q_.dtype()),
                          call_.empty(lse_shape(), DataType::FLOAT32)};
    p_.out = batched(view(results[0]));
    p_.lse = batched(view(results[1]));
    call_.run(PK_KERNEL(pk_attention_forward), p_);
    return results;
  }

  Tensors backward(In out, In lse, In dout, In dlse) {
    p_.out = batched(call_.floats("out", out, out_shape()));
    p_.dout = batched(call_.floats("the gradient of out", dout, out_shape()));
    p_.lse = batched(call_.typed("lse", lse, lse_shape(), DataType::FLOAT32));
    p_.dlse = batched(call_.floats("the gradient of lse", dlse, lse_shape()));
    Tensors d{call_.empty_like(q_), call_.empty_like(k_), call_.empty_like(v_), Tensor()};
    p_.dq = batched(view(d[0]));
    p_.dk = batched(view(d[1]));
    p_.dv = batched(view(d[2]));
    // Where there are no scores the mask's gradient stays absent, which stands for zeros.
    const bool learns = learned_mask_.defined() && q_.numel() && k_.numel();
    if (learns) d[3] = api::full(scores_shape(), 0, DataType::FLOAT32, q_.place());
    p_.dmask = batched(view(d[3]));
    call_.run(PK_KERNEL(pk_attention_backward), p_);
    if (learns) d[3] = summed_like_mask(d[3]);
    return d;
  }

 private:
  pk_tensor batched(pk_tensor tensor) const {
    return rank_ == 3 ? with_unit_axis(tensor, 0) : tensor;
  }
  Shape unbatched(const Shape& shape) const { return {shape.begin() + (rank_ == 3), shape.end()}; }
  Shape out_shape() const { return unbatched({p_.batch, p_.queries, p_.heads, p_.value_size}); }
  Shape lse_shape() const { return unbatched({p_.batch, p_.heads, p_.queries}); }
  Shape scores_shape() const { return unbatched({p_.batch, p_.heads, p_.queries, p_.keys}); }

  void set_tensors() {
    const Shape queries = call_.shape("q", q_, rank_), keys = call_.shape("k", k_, rank_);
    p_.batch = rank_ == 3 ? 1 : queries[0];
    p_.queries = queries[rank_ - 3], p_.heads = queries[rank_ - 2], p_.head_size = queries.back();
    p_.keys = keys[rank_ - 3], p_.key_heads = keys[rank_ - 2];
    p_.value_size = call_.shape("v", v_, rank_).back();
    require_divides_heads("k", p_.key_heads);
    call_.require(p_.heads > 0 && p_.head_size > 0 && p_.value_size > 0,
                  "q and v must have heads and features, got shapes ", queries, " and ",
                  v_.shape());
    const auto of_keys = [&](const char* name, In tensor, int64_t size) {
      const Shape shape = unbatched({p_.batch, p_.keys, p_.key_heads, size});
      return batched(call_.typed(name, tensor, shape, q_.dtype()));
    };
    p_.q = batched(call_.floats("q", q_, queries));
    p_.k = of_keys("k", k_, p_.head_size);
    p_.v = of_keys("v", v_, p_.value_size);
  }

  void set_options(const Options& o) {
    call_.require(o.scale >= 0 && o.scale < INFINITY, "scale must be positive and finite, got ",
                  o.scale);
    call_.require(o.softcap >= 0 && o.softcap < INFINITY,
                  "softcap must be positive and finite, got ", o.softcap);
    call_.require(o.dropout >= 0 && o.dropout < 1, "dropout must be in [0, 1), got ", o.dropout);
    call_.require(o.left >= -1 && o.right >= -1, "each side of window must be -1 or more, got (",
                  o.left, ", ", o.right, ")");
    p_.causal = o.causal, p_.aligns_ends = true;
    p_.softmax_scale = o.scale, p_.softcap = o.softcap, p_.dropout = o.dropout;
    p_.window[0] = int64_t{o.left} + 1, p_.window[1] = o.causal ? 0 : int64_t{o.right} + 1;
  }

  void set_mask(In mask) {
    if (!mask.defined()) return;
    const Shape own = mask.shape(), full = scores_shape();
    const auto fits = [](int64_t size, int64_t whole) { return size == 1 || size == whole; };
    call_.require(
        own.size() <= full.size() && std::equal(own.rbegin(), own.rend(), full.rbegin(), fits),
        "mask must broadcast to ", full, ", got ", own);
    p_.mask = call_.floats_or_bytes("mask", mask, own);
    for (size_t rank = own.size(); rank < 4; ++rank) p_.mask = with_unit_axis(p_.mask, 0);
  }

  void set_bounds(In bounds) {
    const char* name = "startend_row_indices";
    const Shape shape = call_.shape(name, bounds, 4);
    const int64_t count = p_.bound_count = shape[3];
    require_divides_heads(name, p_.bound_heads = shape[1]);
    call_.require(count == 2 || count == (p_.causal ? 1 : 4), name, " must have ",
                  p_.causal ? "1 or 2 columns when causal" : "2 or 4 columns when not causal",
                  ", got ", count);
    call_.require(count == (p_.causal ? 1 : 2) || !(p_.window[0] || p_.window[1]),
                  "with a window, ", name, " must have 1 column when causal and else 2, got ",
                  count);
    p_.row_bounds =
        call_.integers(name, bounds, {shape[0] == 1 ? 1 : p_.batch, shape[1], p_.keys, count});
  }

  // The GPU's values cannot be read here without waiting for it. Its kernels give NaN instead.
  pk_tensor starts(const char* name, In given, int64_t tokens) const {
    const pk_tensor values = call_.integers(name, given, {p_.sequences + 1});
    for (int64_t i = 0, before = 0; !call_.on_gpu() && i <= p_.sequences; ++i) {
      const int64_t start = read_integer(values, i);
      call_.require(start >= before && start <= (i ? tokens : 0), name,
                    " must ascend from 0 to at most ", tokens, ", got ", start, " at index ", i);
      before = start;
    }
    return values;
  }

  void set_key_lengths(In lengths, int64_t count) {
    p_.key_lengths = call_.integers("key_lengths", lengths, {count});
    for (int64_t i = 0; lengths.defined() && !call_.on_gpu() && i < count; ++i) {
      const auto sequence = attention::sequence_of<int64_t>(p_, i);
      call_.require(sequence.is_valid, "key_lengths must be from 0 to ",
                    sequence.end_of_cache - sequence.first_key, ", got ",
                    read_integer(p_.key_lengths, i), " at index ", i);
    }
  }

  void require_divides_heads(const char* name, int64_t heads) const {
    call_.require(heads > 0 && p_.heads % heads == 0, "the heads of ", name, " must divide q's ",
                  p_.heads, ", got ", heads);
  }

  Tensor summed_like_mask(Tensor gradient) const {
    Shape own = learned_mask_.shape(), axes;
    own.insert(own.begin(), rank_ - own.size(), 1);
    for (int axis = 0; axis < rank_; ++axis) {
      if (own[axis] != gradient.dims()[axis]) axes.push_back(axis);
    }
    if (!axes.empty()) gradient = api::sum(gradient, axes, DataType::FLOAT32, true);
    gradient = api::reshape(gradient, learned_mask_.shape());
    const DataType dtype = learned_mask_.dtype();
    return dtype == DataType::FLOAT32 ? gradient : gradient.cast(dtype);
  }

  const Call call_;
  const int rank_;
  const Tensor q_, k_, v_, learned_mask_;
  pk_attention_params p_{};
};

Tensors forward(In q, In k, In v, Optional learned_mask, Optional mask, Optional seed,
                Optional key_lengths, Optional bounds, bool causal, float scale, int left,
                int right, float softcap, float dropout) {
  const Options options{causal, scale, left, right, softcap, dropout};
  return Attention(false, q, k, v, learned_mask, mask, seed, options)
      .in_rows(bounds, key_lengths)
      .forward();
}

Tensors backward(In q, In k, In v, Optional learned_mask, Optional mask, Optional seed,
                 Optional key_lengths, Optional bounds, In out, In lse, In dout, Optional dlse,
                 bool causal, float scale, int left, int right, float softcap, float dropout) {
  const Options options{causal, scale, left, right, softcap, dropout};
  return Attention(false, q, k, v, learned_mask, mask, seed, options)
      .in_rows(bounds, key_lengths)
      .backward(out, lse, dout, dlse);
}

Tensors packed_forward(In q, In k, In v, Optional learned_mask, Optional mask, Optional seed,
                       Optional key_lengths, In query_starts, In key_starts, bool causal,
                       float scale, int left, int right, float softcap, float dropout) {
  const Options options{causal, scale, left, right, softcap, dropout};
  return Attention(true, q, k, v, learned_mask, mask, seed, options)
      .packed(query_starts, key_starts, key_lengths)
      .forward();
}

Tensors packed_backward(In q, In k, In v, Optional learned_mask, Optional mask, Optional seed,
                        Optional key_lengths, In query_starts, In key_starts, In out, In lse,
                        In dout, Optional dlse, bool causal, float scale, int left, int right,
                        float softcap, float dropout) {
  const Options options{causal, scale, left, right, softcap, dropout};
  return Attention(true, q, k, v, learned_mask, mask, seed, options)
      .packed(query_starts, key_starts, key_lengths)
      .backward(out, lse, dout, dlse);
}

Specs infer(const Specs& inputs, const AttributeOf&) {
  TensorSpec out = inputs[0], lse{inputs[0].shape, DataType::FLOAT32};
  if (const size_t rank = out.shape.size(); rank >= 3 && !inputs[2].shape.empty()) {
    out.shape.back() = inputs[2].shape.back();
    std::swap(lse.shape[rank - 3], lse.shape[rank - 2]);
    lse.shape.pop_back();
  }
  return {out, lse};
}

Schema schema(const char* name, const Names& own_inputs) {
  const Names constants = joined({"mask", "seed", "key_lengths"}, own_inputs);
  const Names inputs = joined({"q", "k", "v", "learned_mask"}, constants);
  return {
      .name = name,
      .inputs = inputs,
      .attributes = {"causal", "scale", "window_left", "window_right", "softcap", "dropout"},
      .outputs = {"out", "lse"},
      .backward_inputs = joined(inputs, {"out", "lse", Grad("out"), Grad("lse")}),
      .constants = constants,
      .infer = infer,
  };
}

}  // namespace

PK_EXTENSION(module) {
  declare<forward, backward>(module, "flash_attention",
                             schema("paddle_kernels_flash_attention", {"startend_row_indices"}));
  declare<packed_forward, packed_backward>(
      module, "flash_attention_varlen",
      schema("paddle_kernels_flash_attention_varlen", {"cu_seqlens_q", "cu_seqlens_k"}));
}

}  // namespace pk::binding
