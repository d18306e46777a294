// What an operation costs a card besides its results: time, and memory that stays taken.
#pragma once

#include <c10/core/impl/VirtualGuardImpl.h>

#include <map>
#include <mutex>
#include <set>

#include "attention.h"
#include "tensors.h"

namespace {
// Each matrix product, with the position of its left factor. The right factor follows it.
const std::map<std::string, int> kMatrixProducts{
    {"aten::mm", 0},         {"aten::bmm", 0},   {"aten::_int_mm", 0},
    {"aten::_scaled_mm", 0}, {"aten::addmm", 1}, {"aten::baddbmm", 1},
};

double bytes_setting(const char* name) {
  const char* text = getenv(name);
  return text ? atof(text) : 0;
}

c10::Stream current_stream(c10::Device card) {
  return c10::impl::VirtualGuardImpl(at::kCUDA).getStream(card);
}

void book(c10::Device card, double flops, double bytes) {
  fakecuda_kernel(current_stream(card).native_handle(), card.index(), flops, bytes);
}

// Only products, attention and convolutions count. The rest is bound by memory.
double flops_of(const std::string& name, const torch::jit::Stack& arguments, const torch::jit::Stack& results) {
  if (auto product = kMatrixProducts.find(name); product != kMatrixProducts.end()) {
    const Tensor& left = arguments[product->second].toTensor();
    const Tensor& right = arguments[product->second + 1].toTensor();
    return 2.0 * left.numel() * right.size(-1);
  }
  if (is_fused_attention(name)) {
    const Tensor& query = arguments[0].toTensor();
    const Tensor& key = arguments[1].toTensor();
    return 4.0 * query.numel() * key.size(2);
  }
  if (name.ends_with("convolution")) {
    const Tensor& weight = arguments[1].toTensor();
    return 2.0 * results[0].toTensor().numel() * weight.numel() / weight.size(0);
  }
  return 0;
}

// CUDA loads a kernel onto a card at its first launch. That memory comes from the driver, and not from torch's cache.
void load_kernel(const std::string& name, c10::Device card) {
  static std::set<std::pair<std::string, int>> loaded;
  static std::mutex mutex;
  std::lock_guard lock(mutex);
  if (loaded.contains({name, card.index()})) {
    return;
  }
  double bytes = bytes_setting("FAKECUDA_KERNEL");  // read each time, so that a test can set it once a card is full
  if (bytes != 0 && !fakecuda_take(card.index(), bytes)) {
    constexpr int kErrorMemoryAllocation = 2;
    throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, kErrorMemoryAllocation, "CUDA error: out of memory");
  }
  loaded.insert({name, card.index()});
}

// cuBLAS keeps a workspace in torch's allocator for each thread and stream.
void keep_workspace(c10::Device card) {
  static const int64_t bytes = bytes_setting("FAKECUDA_WORKSPACE");
  thread_local std::map<std::pair<int, c10::StreamId>, Tensor> workspaces;
  Tensor& workspace = workspaces[{card.index(), current_stream(card).id()}];
  if (bytes != 0 && !workspace.defined()) {
    workspace = at::empty({bytes}, at::dtype(at::kByte).device(card));
  }
}
}  // namespace
