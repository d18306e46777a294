// The runtime's devices, versions and errors.
#include <utility>

#include "machine.h"

using namespace fakecuda;

constexpr int kCudaVersion = 13000;

extern "C" {

cudaError_t cudaGetDeviceCount(int* count) {
  *count = machine().cards.size();
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* index) {
  *index = current_card;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int index) {
  Lock lock;
  if (index < 0 || index >= int(machine().cards.size())) {
    return report(cudaErrorInvalidDevice);
  }
  current_card = index;
  open_card(index);
  return cudaSuccess;
}

// Roughly an RTX 3090.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int index) {
  *properties = {};
  strcpy(properties->name, kCardName);
  properties->uuid.bytes[0] = index + 1;
  properties->pciBusID = index + 1;
  properties->totalGlobalMem = machine().cards[index].memory;
  properties->major = 8;
  properties->minor = setting("FAKECUDA_MINOR", 6);
  properties->multiProcessorCount = 82;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 1536;
  properties->sharedMemPerBlock = 48 << 10;
  properties->sharedMemPerBlockOptin = 99 << 10;
  for (int axis = 0; axis < 3; ++axis) {
    properties->maxThreadsDim[axis] = 1024;
    properties->maxGridSize[axis] = 1 << 30;
  }
  return cudaSuccess;
}

// Every attribute is 0, except the one that the cudaMallocAsync allocator needs.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  *value = which == cudaDevAttrMemoryPoolsSupported;
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int index, int peer) {
  *can = machine().has_p2p && index != peer;
  return cudaSuccess;
}

cudaError_t cudaDeviceEnablePeerAccess(int, unsigned) {
  return machine().has_p2p ? cudaSuccess : report(cudaErrorPeerAccessUnsupported);
}

cudaError_t cudaDeviceSynchronize() {
  Lock lock;
  open_card(current_card);
  machine().counters["device_syncs"]++;
  wait_for_card(current_card);
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = kCudaVersion;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = kCudaVersion;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() {
  return std::exchange(last_error, cudaSuccess);
}

cudaError_t cudaPeekAtLastError() {
  return last_error;
}

}  // extern "C"
