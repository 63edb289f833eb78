// cross_entropy, and the parts from which paddle_kernels/loss/ builds its other forms.
#include "common/binding/cublas.h"
#include "common/binding/operator.h"
#include "common/binding/rows.h"
#include "ops/loss/loss.h"

namespace pk::binding {
namespace {

struct Criterion {
  int ignore_index;
  float label_smoothing, softcap, z_loss;
  int64_t first_label = 0, vocabulary = 0;
};

class CrossEntropy {
 public:
  CrossEntropy(In logits, In bias, In labels, const Criterion& c)
      : call_("cross_entropy", "logits", logits),
        logits_(logits),
        labels_(labels),
        tokens_(logits.shape()) {
    call_.require(!tokens_.empty(), "logits must have at least 1 axis, got shape ", tokens_);
    call_.require_floats("logits", logits, tokens_);
    p_.width = tokens_.back();
    tokens_.pop_back();
    call_.require(is_index(dtype_code(labels.dtype())), "labels must be int32 or int64, got ",
                  labels.dtype());
    Shape expected = tokens_;  // Or as Paddle's own loss has them, with a last axis of 1.
    if (labels.shape().size() > expected.size()) expected.push_back(1);
    call_.require_shape("labels", labels, expected);
    p_.bias = call_.floats("bias", bias, {p_.width});
    p_.ignore_index = c.ignore_index;
    p_.label_smoothing = c.label_smoothing, p_.softcap = c.softcap, p_.z_loss = c.z_loss;
    p_.first_label = c.first_label, p_.vocabulary = c.vocabulary;
  }

  Tensors forward(bool reduces, bool averages) {
    const Tensor losses = floats(tokens_), lse = floats(tokens_), divisor = floats({1});
    const Tensor loss = reduces ? floats({}) : Tensor();
    const Rows<2> rows(tokens_, {logits_, labels_, lse, losses});
    set_shared(rows);
    p_.losses = rows[3], p_.loss = origin_of(loss), p_.divisor = origin_of(divisor);
    p_.averages = averages;
    call_.run(PK_KERNEL(pk_cross_entropy_forward), p_);
    return {reduces ? loss : losses, lse, divisor};
  }

  // `dlosses` may be one number for all tokens.
  Tensor backward(In lse, In divisor, In dlosses, bool in_place) {
    call_.require_floats("lse", lse, tokens_);
    const Tensor dlogits = in_place ? logits_ : call_.empty_like(logits_);
    const auto rows = set_backward(lse, dlosses, dlogits, Tensor());
    p_.divisor = call_.floats("divisor", divisor, {1});
    call_.run(PK_KERNEL(pk_cross_entropy_backward), p_);
    return dlogits;
  }

  // Returns the tokens' losses, and leaves the gradient in the logits' place.
  Tensor forward_backward(In dlosses) {
    const Tensor losses = floats(tokens_), lse = floats(tokens_);
    const auto rows = set_backward(lse, dlosses, logits_, losses);
    call_.run(PK_KERNEL(pk_cross_entropy_forward_backward), p_);
    return losses;
  }

 private:
  Tensor floats(const Shape& shape) const { return call_.empty(shape, DataType::FLOAT32); }

  // The result holds any copies.
  Rows<2> set_backward(In lse, In dlosses, In dlogits, In losses) {
    const bool is_shared = dlosses.numel() == 1;
    call_.require_floats("dlosses", dlosses, is_shared ? dlosses.shape() : tokens_);
    call_.require(contiguous(dlogits).impl() == dlogits.impl(), "logits must be contiguous");
    const Rows<2> rows(tokens_,
                       {logits_, labels_, lse, dlogits, is_shared ? Tensor() : dlosses, losses});
    set_shared(rows);
    p_.dlogits = rows[3], p_.dlosses = is_shared ? origin_of(dlosses) : rows[4],
    p_.losses = rows[5];
    return rows;
  }

  void set_shared(const Rows<2>& rows) {
    p_.batch = rows.size(0), p_.tokens = rows.size(1);
    p_.logits = rows[0], p_.labels = rows[1], p_.lse = rows[2];
  }

  const Call call_;
  const Tensor logits_, labels_;
  Shape tokens_;
  pk_cross_entropy_params p_{};
};

Tensors forward(In logits, In labels, int ignore_index, float label_smoothing, float softcap,
                float z_loss, bool reduces, bool averages) {
  return CrossEntropy(logits, Tensor(), labels, {ignore_index, label_smoothing, softcap, z_loss})
      .forward(reduces, averages);
}

Tensors backward(In logits, In labels, In lse, In divisor, In dloss, int ignore_index,
                 float label_smoothing, float softcap, float z_loss) {
  return {CrossEntropy(logits, Tensor(), labels, {ignore_index, label_smoothing, softcap, z_loss})
              .backward(lse, divisor, dloss, false)};
}

Specs infer(const Specs& inputs, const AttributeOf& attribute_of) {
  TensorSpec tokens{inputs[0].shape, DataType::FLOAT32};
  if (!tokens.shape.empty()) tokens.shape.pop_back();
  return {
      attribute_of("reduces") ? TensorSpec{{}, tokens.dtype} : tokens, tokens, {{1}, tokens.dtype}};
}

Tensors token_losses(In logits, Optional bias, In labels, int ignore_index, float label_smoothing,
                     float softcap, float z_loss, int64_t first_label, int64_t vocabulary) {
  const Criterion criterion{ignore_index, label_smoothing, softcap,
                            z_loss,       first_label,     vocabulary};
  return CrossEntropy(logits, bias, labels, criterion).forward(false, false);
}

Tensor logits_gradient(In logits, Optional bias, In labels, int ignore_index, float label_smoothing,
                       float softcap, float z_loss, int64_t first_label, int64_t vocabulary, In lse,
                       In dlosses, bool in_place) {
  const Criterion criterion{ignore_index, label_smoothing, softcap,
                            z_loss,       first_label,     vocabulary};
  return CrossEntropy(logits, bias, labels, criterion).backward(lse, Tensor(), dlosses, in_place);
}

Tensor losses_and_gradient(In logits, Optional bias, In labels, int ignore_index,
                           float label_smoothing, float softcap, float z_loss, In dlosses) {
  const Criterion criterion{ignore_index, label_smoothing, softcap, z_loss};
  return CrossEntropy(logits, bias, labels, criterion).forward_backward(dlosses);
}

bool add_product(In sums, In a, In b) { return try_add_product(sums, a, b, false); }

void accumulate(In sums, In terms) {
  Call call("accumulate", "sums", sums);
  call.overwrites("sums", sums);
  const Shape shape = call.shape("sums", sums, 2);
  call.run(PK_KERNEL(pk_accumulate), {shape[0], shape[1], call.floats("sums", sums, shape),
                                      call.floats("terms", terms, shape)});
}

}  // namespace

PK_EXTENSION(module) {
  const Names criterion{"ignore_index", "label_smoothing", "softcap", "z_loss"};
  declare<forward, backward>(
      module, "cross_entropy",
      {
          .name = "paddle_kernels_cross_entropy",
          .inputs = {"logits", "labels"},
          .attributes = joined(criterion, {"reduces", "averages"}),
          .outputs = {"loss", "lse", "divisor"},
          .backward_inputs = {"logits", "labels", "lse", "divisor", Grad("loss")},
          .constants = {"labels", "lse", "divisor"},
          .infer = infer,
      });
  const Names whole = joined({"logits", "bias", "labels"}, criterion);
  const Names part = joined(whole, {"first_label", "vocabulary"});
  define(module, "losses_and_gradient", losses_and_gradient, joined(whole, {"dlosses"}));
  define(module, "try_add_product", add_product, {"sums", "a", "b"});
  define(module, "token_losses", token_losses, part);
  define(module, "logits_gradient", logits_gradient, joined(part, {"lse", "dlosses", "in_place"}));
  define(module, "accumulate", accumulate, {"sums", "terms"});
}

}  // namespace pk::binding
