// The shapes of a skipped operation's results. Meta kernels give them, but are mostly Python, at about 1 ms each, so
// their answers are remembered.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <mutex>
#include <unordered_map>

#include "tensors.h"

namespace {
template <class... Values>
void append_bytes(std::string& key, Values... values) {
  (key.append(reinterpret_cast<const char*>(&values), sizeof values), ...);
}

void describe_tensor(std::string& key, const Tensor& tensor) {
  if (!tensor.defined()) {
    key += 'u';
    return;
  }
  append_bytes(key, 't', tensor.scalar_type(), tensor.dim(), tensor.unsafeGetTensorImpl()->is_wrapped_number());
  for (int64_t size : tensor.sizes()) {
    append_bytes(key, size);
  }
  for (int64_t stride : tensor.strides()) {
    append_bytes(key, stride);
  }
}

// Appends whatever about an argument can change the results' shapes and types.
void describe(std::string& key, const c10::IValue& value) {
  if (value.isTensor()) {
    describe_tensor(key, value.toTensor());
  } else if (value.isList()) {
    key += '[';
    for (const auto& item : value.toListRef()) {
      describe(key, item);
    }
    key += ']';
  } else if (value.isInt()) {
    append_bytes(key, 'i', value.toInt());
  } else if (value.isDouble()) {
    append_bytes(key, 'd', value.toDouble());
  } else if (value.isBool()) {
    append_bytes(key, 'b', value.toBool());
  } else if (value.isString()) {
    key += value.toStringRef();
  } else {
    key += 'n';
  }
}

// Replaces the arguments in `call` by meta results.
void infer_shapes(const c10::OperatorHandle& op, torch::jit::Stack& call) {
  // Never destroyed, since its tensors may belong to Python, which has gone by then.
  static auto& known = *new std::unordered_map<std::string, torch::jit::Stack>;
  static std::mutex mutex;

  std::string key = op.schema().name() + op.schema().overload_name();
  bool has_out = false;  // the kernel may have to resize an out= argument, so it must really run
  for (size_t i = 0; i < call.size(); ++i) {
    describe(key, call[i]);
    has_out |= op.schema().arguments()[i].is_out();
  }
  if (!has_out) {
    std::lock_guard lock(mutex);
    if (auto found = known.find(key); found != known.end()) {
      call = found->second;
      return;
    }
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &call);
  if (!has_out) {
    std::lock_guard lock(mutex);
    known.emplace(key, call);
  }
}
}  // namespace
