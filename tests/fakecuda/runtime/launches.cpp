// Launches of real kernels, none of which can run here.
//
// torch's own copy_ may launch one, to convert or gather. That is noted, and ../kernels/copies.h redoes it on the
// CPU. Any other launch is of a kernel that was not replaced, and fails rather than leave a wrong result.
#include "../control.h"
#include "machine.h"

using namespace fakecuda;

namespace {
thread_local int copy_depth = 0;  // copy_ calls itself through temporaries
thread_local int launches = 0;

cudaError_t launch() {
  if (copy_depth == 0) {
    return report(cudaErrorNoKernelImageForDevice);
  }
  ++launches;
  return cudaSuccess;
}
}  // namespace

extern "C" {

int fakecuda_enter_copy() {
  ++copy_depth;
  return launches;
}

bool fakecuda_leave_copy(int launches_before) {
  bool launched = launches != launches_before;
  --copy_depth;
  launches = launches_before;  // so that an enclosing copy does not take this one's launch for its own
  return launched;
}

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return launch();
}

// ---- What the code that nvcc generates calls, to register kernels and to launch them ----

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}

unsigned __cudaPushCallConfiguration() {
  return 0;
}

cudaError_t __cudaPopCallConfiguration() {
  return cudaSuccess;
}

cudaError_t __cudaGetKernel() {
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel() {
  return launch();
}

}  // extern "C"
