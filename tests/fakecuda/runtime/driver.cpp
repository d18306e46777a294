// The driver's interface: for torch's expandable segments, and for comfy-aimdo, which is ComfyUI's dynamic VRAM.
// Its plain allocators are in memory.cpp.
#include <dlfcn.h>

#include "machine.h"

using namespace fakecuda;

// The start of cuda.h's CUmemAllocationProp.
struct AllocationProperties {
  int type;
  int handle_types;
  cudaMemLocation location;
};

// What cuMemCreate's handle points to. Not a Range, since a function that takes a hidden type is not exported.
struct Allocation {
  size_t bytes;
  int card;
};

namespace {
constexpr int kSuccess = 0;
constexpr uint64_t kPerThreadDefaultStream = 2;  // a flag of cuGetProcAddress

int unsupported() {
  return cudaErrorNotSupported;
}
}  // namespace

extern "C" {

// ---- Finding functions ----

// Callers look up many more than they use, so a missing function fails only when it is called.
int cuGetProcAddress(const char* name, void** function, int, uint64_t flags) {
  std::string symbol = name;
  if (flags & kPerThreadDefaultStream) {
    symbol += "_ptsz";
  }
  void* found = dlsym(RTLD_DEFAULT, symbol.c_str());
  *function = found ? found : reinterpret_cast<void*>(unsupported);
  return kSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  if (result) {
    *result = cudaDriverEntryPointSuccess;
  }
  cuGetProcAddress(name, function, 0, 0);
  return cudaSuccess;
}

// ---- Virtual memory: addresses are reserved, a card's memory is taken, and one is mapped to the other ----

int cuMemGetAllocationGranularity(size_t* bytes) {
  *bytes = kPage;
  return kSuccess;
}

int cuMemAddressReserve(uintptr_t* address, size_t bytes) {
  char* unaligned = map_pages(bytes + kPage, PROT_NONE);
  *address = round_up(reinterpret_cast<uintptr_t>(unaligned), kPage);
  return kSuccess;
}

int cuMemAddressFree(void* address, size_t bytes) {
  return munmap(address, bytes);
}

int cuMemCreate(Allocation** handle, size_t bytes, const AllocationProperties* properties) {
  Lock lock;
  int index = properties->location.id;
  if (cudaError_t error = charge(open_card(index), bytes)) {
    return error;
  }
  *handle = new Allocation{bytes, index};
  return kSuccess;
}

int cuMemRelease(Allocation* handle) {
  Lock lock;
  machine().cards[handle->card].used -= handle->bytes;
  delete handle;
  return kSuccess;
}

int cuMemMap(char* address, size_t bytes, size_t, Allocation* handle) {
  Lock lock;
  char* mapped = map_pages(bytes, PROT_READ | PROT_WRITE, address);
  machine().ranges[mapped] = {handle->bytes, handle->card};
  return kSuccess;
}

int cuMemUnmap(char* address, size_t bytes) {
  Lock lock;
  map_pages(bytes, PROT_NONE, address);  // drops the contents, and keeps the addresses reserved
  auto& ranges = machine().ranges;
  ranges.erase(ranges.lower_bound(address), ranges.lower_bound(address + bytes));
  return kSuccess;
}

int cuMemSetAccess() {
  return kSuccess;
}

// ---- Devices and contexts ----

int cuInit() {
  return kSuccess;
}

int cuGetErrorString(int error, const char** text) {
  *text = error == cudaErrorMemoryAllocation ? "out of memory" : "not simulated";
  return kSuccess;
}

int cuDevicePrimaryCtxGetState(int index, unsigned* flags, int* active) {
  *flags = 0;
  *active = machine().cards[index].has_context;
  return kSuccess;
}

int cuCtxGetCurrent(void** context) {
  Card& card = machine().cards[current_card];
  *context = card.has_context ? &card : nullptr;
  return kSuccess;
}

int cuDeviceGet(int* device, int index) {
  *device = index;
  return kSuccess;
}

int cuDeviceGetAttribute(int* value) {
  *value = 0;
  return kSuccess;
}

int cuDeviceGetName(char* name, int size) {
  strncpy(name, kCardName, size);
  return kSuccess;
}

int cuDeviceTotalMem(size_t* total, int index) {
  *total = machine().cards[index].memory;
  return kSuccess;
}

// ---- Other names for what is defined elsewhere ----

int cuCtxGetDevice(int* index) {
  return cudaGetDevice(index);
}

int cuCtxSynchronize() {
  return cudaDeviceSynchronize();
}

int cuMemGetInfo(size_t* free, size_t* total) {
  return cudaMemGetInfo(free, total);
}

int cuMemAllocAsync_ptsz(void** address, size_t bytes, cudaStream_t stream) {
  return cuMemAllocAsync(address, bytes, stream);
}

int cuMemFreeAsync_ptsz(void* address, cudaStream_t stream) {
  return cuMemFreeAsync(address, stream);
}

int cuMemAllocHost(void** address, size_t bytes) {
  return cudaHostAlloc(address, bytes, 0);
}

int cuMemFreeHost(void* address) {
  return cudaFreeHost(address);
}

int cuMemHostRegister(void* address, size_t bytes) {
  return cudaHostRegister(address, bytes, 0);
}

int cuMemHostUnregister(void* address) {
  return cudaHostUnregister(address);
}

int cuMemcpyHtoDAsync(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  return copy(to, from, bytes, stream, /*blocking=*/false);
}

int cuEventCreate(cudaEvent_t* event) {
  return cudaEventCreate(event);
}

int cuEventDestroy(cudaEvent_t event) {
  return cudaEventDestroy(event);
}

int cuEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return cudaEventRecord(event, stream);
}

int cuEventSynchronize(cudaEvent_t event) {
  return cudaEventSynchronize(event);
}

}  // extern "C"
