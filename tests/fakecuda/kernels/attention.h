// The fused attention kernels, which have no CPU kernel of the same name.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>

#include "tensors.h"

namespace {
bool is_fused_attention(const std::string& name) {
  return name.starts_with("aten::_scaled_dot_product_") &&
         (name.ends_with("_attention") || name.ends_with("_attention_backward"));
}

// Replaces the arguments in `call` by the results.
void attend(const c10::FunctionSchema& schema, torch::jit::Stack& call, bool dry) {
  // The kernels order their arguments differently, and not all have a mask.
  auto argument = [&](const char* name) {
    auto index = schema.argumentIndexWithName(name);
    return index ? call[*index] : c10::IValue();
  };
  Tensor query = argument("query").toTensor();
  Tensor key = argument("key").toTensor();
  Tensor value = argument("value").toTensor();
  bool causal = argument("is_causal").toBool();
  auto scale = argument("scale").toOptional<double>();
  auto mask = argument("attn_bias").toOptional<Tensor>();
  if (mask && !mask->defined()) {
    mask.reset();
  }
  constexpr double kDropout = 0;

  if (schema.name().ends_with("_backward")) {
    // The forward pass below saves nothing, so it is done again.
    auto [output, logsumexp] =
        at::_scaled_dot_product_flash_attention_for_cpu(query, key, value, kDropout, causal, mask, scale);
    auto [query_grad, key_grad, value_grad] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
        call[0].toTensor(), query, key, value, output, logsumexp, kDropout, causal, mask, scale);
    call = {query_grad, key_grad, value_grad};
    call.resize(schema.returns().size(), Tensor());
    return;
  }

  // As on a card, tokens come before heads in memory, so that merging the heads needs no copy.
  Tensor output = at::empty({query.size(0), query.size(2), query.size(1), value.size(3)}, query.options());
  output = output.transpose(1, 2);
  if (!dry) {
    bool grouped = query.size(1) != key.size(1);
    output.copy_(at::scaled_dot_product_attention(query, key, value, mask, kDropout, causal, scale, grouped));
  }
  call = {output};
  // The other results are what only a real backward pass needs.
  for (size_t i = 1; i < schema.returns().size(); ++i) {
    bool is_tensor = schema.returns()[i].type()->kind() == c10::TypeKind::TensorType;
    call.push_back(is_tensor ? c10::IValue(at::empty({0})) : c10::IValue(int64_t(0)));
  }
}
}  // namespace
