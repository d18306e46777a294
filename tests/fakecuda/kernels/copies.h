// Tensor.copy_, which stays torch's own as far as it can, since its routing is part of what is tested.
#pragma once

#include <ATen/ops/copy_native.h>

#include "costs.h"
#include "tensors.h"

namespace {
// When it goes out of scope, also by an exception, it sets `launched` to whether a kernel was launched meanwhile.
struct LaunchWatch {
  explicit LaunchWatch(bool& launched) : launched(launched) {}
  ~LaunchWatch() {
    launched = fakecuda_leave_copy(launches_before);
  }

  bool& launched;
  int launches_before = fakecuda_enter_copy();
};

Tensor& copy_with_card(Tensor& to, const Tensor& from, bool non_blocking) {
  bool launched = false;
  {
    LaunchWatch watch(launched);
    at::native::copy_(to, from, non_blocking);
  }
  if (!launched) {
    return to;  // it came down to cudaMemcpy, which the runtime has done and booked
  }
  // The kernel that should have converted or gathered did nothing.
  c10::impl::ExcludeDispatchKeyGuard plain(c10::python_ks | c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  if (to.nbytes() <= fakecuda_dry_above()) {
    cpu_alias(to).copy_(cpu_alias(from));
  } else {
    blank(to);
  }
  book(to.device(), 0, bytes_of(to) + bytes_of(from));
  return to;
}

// So that weights of any size take no RAM in a dry run: pages that are never written are never committed.
Tensor& copy_in_ram(Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.nbytes() > fakecuda_dry_above()) {
    return to;
  }
  return at::native::copy_(to, from, non_blocking);
}
}  // namespace
