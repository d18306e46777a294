// Between a card's tensors and the ones that CPU and meta kernels take.
#pragma once

#include <ATen/ATen.h>

#include "../control.h"

namespace {
using at::Tensor;

// A card's memory is RAM, so a CPU tensor can share it.
Tensor cpu_alias(const Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cuda()) {
    return tensor;
  }
  if (tensor.numel() == 0) {
    return at::empty(tensor.sizes(), tensor.options().device(at::kCPU));
  }
  void* data = const_cast<void*>(tensor.const_data_ptr());
  Tensor alias = at::from_blob(data, tensor.sizes(), tensor.strides(), at::dtype(tensor.dtype()));
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

// The shape alone. A scalar on the CPU stays, since it promotes types in its own way.
Tensor meta_like(const Tensor& tensor) {
  if (!tensor.defined() || (!tensor.is_cuda() && tensor.dim() == 0)) {
    return tensor;
  }
  return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(at::kMeta));
}

// What a kernel reads or writes. An expanded tensor has more elements than memory.
double bytes_of(const Tensor& tensor) {
  return tensor.defined() ? std::min<double>(tensor.nbytes(), tensor.storage().nbytes()) : 0;
}

// Zeroes the result of skipped work. A tensor with gaps is left alone, since the gaps are someone else's.
void blank(const Tensor& tensor) {
  if (tensor.numel() != 0 && tensor.is_non_overlapping_and_dense()) {
    fakecuda_zero(const_cast<void*>(tensor.const_data_ptr()), tensor.nbytes());
  }
}

// Puts a CPU or meta kernel's result where a CUDA kernel's would be: in memory from torch's CUDA allocator.
Tensor upload(const Tensor& tensor, c10::Device card) {
  if (!tensor.defined()) {
    return tensor;
  }
  auto options = tensor.options().device(card);
  Tensor result = tensor.is_non_overlapping_and_dense() ? at::empty_strided(tensor.sizes(), tensor.strides(), options)
                                                        : at::empty(tensor.sizes(), options);
  if (tensor.is_meta()) {
    blank(result);
  } else {
    cpu_alias(result).copy_(tensor);
  }
  return result;
}

// The value, with `change` applied to it if it is a tensor, or to each tensor in it if it is a list.
template <class Change>
c10::IValue map_tensors(const c10::IValue& value, Change change) {
  if (value.isTensor()) {
    return change(value.toTensor());
  }
  if (!value.isTensorList() && !value.isOptionalTensorList()) {
    return value;
  }
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) {
    list.set(i, map_tensors(list.get(i), change));
  }
  return list;
}
}  // namespace
