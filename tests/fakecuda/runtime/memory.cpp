// Allocation on a card, in its pool, and in pinned RAM.
//
// The runtime's allocators (cuda*) go through the driver's (cu*), since comfy-aimdo hooks those.
#include "machine.h"

using namespace fakecuda;

namespace {
// Each card has one pool, so a pool's handle is its card's address.
Card& card_of(cudaMemPool_t pool) {
  return *reinterpret_cast<Card*>(pool);
}

double attribute_of(const Pool& pool, cudaMemPoolAttr which) {
  switch (which) {
    case cudaMemPoolAttrUsedMemCurrent:
      return pool.used;
    case cudaMemPoolAttrUsedMemHigh:
      return pool.peak;
    case cudaMemPoolAttrReservedMemHigh:
      return std::max(pool.held, pool.peak);
    default:
      return pool.held;
  }
}
}  // namespace

extern "C" {

// ---- A card's memory ----

cudaError_t cuMemAlloc(void** address, size_t bytes) {
  Lock lock;
  machine().counters["mallocs"]++;
  bytes = round_up(bytes, kPage);
  if (cudaError_t error = charge(open_card(current_card), bytes)) {
    return error;
  }
  *address = add_range(bytes, current_card);
  return cudaSuccess;
}

cudaError_t cuMemFree(void* address) {
  Lock lock;
  Range range = remove_range(address);
  machine().counters["frees"]++;
  machine().cards[range.card].used -= range.bytes;
  wait_for_card(range.card);  // as on a real card, which is why emptying torch's cache costs time
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  return report(cuMemAlloc(address, bytes));
}

cudaError_t cudaFree(void* address) {
  if (!address) {
    return cudaSetDevice(current_card);  // freeing null is the usual way to create a context
  }
  return cuMemFree(address);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  Lock lock;
  const Card& card = open_card(current_card);
  machine().counters["memory_queries"]++;
  *free = card.memory - card.used;
  *total = card.memory;
  return cudaSuccess;
}

// ---- The stream-ordered pool, which ComfyUI selects ----

cudaError_t cuMemAllocAsync(void** address, size_t bytes, cudaStream_t stream) {
  Lock lock;
  int index = stream_of(stream).card;
  Card& card = open_card(index);
  Pool& pool = card.pool;
  if (pool.used + bytes > pool.held) {
    trim_pool(card);  // first, or a trim inside charge() would make `more` too little
    double more = round_up(pool.used + bytes, kPage) - pool.held;
    if (cudaError_t error = charge(card, more)) {
      return error;
    }
    pool.held += more;
  }
  *address = add_range(bytes, index);
  pool.used += bytes;
  pool.peak = std::max(pool.peak, pool.used);
  return cudaSuccess;
}

cudaError_t cuMemFreeAsync(void* address, cudaStream_t) {
  Lock lock;
  Range range = remove_range(address);
  machine().cards[range.card].pool.used -= range.bytes;
  return cudaSuccess;
}

cudaError_t cudaMallocAsync(void** address, size_t bytes, cudaStream_t stream) {
  return report(cuMemAllocAsync(address, bytes, stream));
}

cudaError_t cudaFreeAsync(void* address, cudaStream_t stream) {
  return cuMemFreeAsync(address, stream);
}

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int index) {
  *pool = reinterpret_cast<cudaMemPool_t>(&machine().cards[index]);
  return cudaSuccess;
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, cudaMemPoolAttr which, void* value) {
  *static_cast<uint64_t*>(value) = attribute_of(card_of(pool).pool, which);
  return cudaSuccess;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t handle, cudaMemPoolAttr which, void*) {
  Pool& pool = card_of(handle).pool;
  if (which == cudaMemPoolAttrUsedMemHigh) {  // setting a peak resets it
    pool.peak = pool.used;
  }
  return cudaSuccess;
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, size_t) {
  Lock lock;
  trim_pool(card_of(pool));
  return cudaSuccess;
}

cudaError_t cudaMemPoolSetAccess(cudaMemPool_t, const cudaMemAccessDesc*, size_t) {
  return cudaSuccess;
}

// torch's statistics of the pool ask about graphs too, and there are none.
cudaError_t cudaDeviceGetGraphMemAttribute(int, cudaGraphMemAttributeType, void* value) {
  *static_cast<uint64_t*>(value) = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceSetGraphMemAttribute(int, cudaGraphMemAttributeType, void*) {
  return cudaSuccess;
}

// ---- Pinned RAM ----

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  Lock lock;
  open_card(current_card);
  *address = add_range(bytes, kHost);
  machine().counters["pinned"] += bytes;
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* address) {
  Lock lock;
  machine().counters["pinned"] -= remove_range(address).bytes;
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* address, size_t bytes, unsigned) {
  Lock lock;
  const char* start = static_cast<char*>(address);
  if (range_of(start) || range_of(start + bytes - 1)) {
    return report(cudaErrorHostMemoryAlreadyRegistered);
  }
  open_card(current_card);
  machine().ranges[start] = {bytes, kHost};
  machine().counters["pinned"] += bytes;
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* address) {
  Lock lock;
  auto entry = machine().ranges.extract(static_cast<char*>(address));
  if (!entry) {
    return report(cudaErrorHostMemoryNotRegistered);
  }
  machine().counters["pinned"] -= entry.mapped().bytes;
  return cudaSuccess;
}

// Tensor.is_pinned() asks this.
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  Lock lock;
  const Range* range = range_of(address);
  *attributes = {};
  if (!range) {
    attributes->type = cudaMemoryTypeUnregistered;
    attributes->device = cudaInvalidDeviceId;
  } else if (range->card == kHost) {
    attributes->type = cudaMemoryTypeHost;
    attributes->device = 0;
  } else {
    attributes->type = cudaMemoryTypeDevice;
    attributes->device = range->card;
  }
  return cudaSuccess;
}

}  // extern "C"
