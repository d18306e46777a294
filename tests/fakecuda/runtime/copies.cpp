// Copies, and the time that they take. The addresses tell the direction, so the caller's word for it is ignored.
#include "machine.h"

using namespace fakecuda;

namespace {
std::string device_name(int card) {
  return card == kHost ? "cpu" : "cuda:" + std::to_string(card);
}

// A copy between two devices occupies a copy engine of each card in it, and goes at the pace of the slower link.
void book_transfer(CUstream_st& stream, int from, int to, size_t bytes, bool pageable) {
  std::vector<Engine*> engines;
  double link = 1e30;
  if (from != kHost) {
    Card& card = machine().cards[from];
    engines.push_back(&card.copy_out);
    link = card.link;
  }
  if (to != kHost) {
    Card& card = machine().cards[to];
    engines.push_back(&card.copy_in);
    link = std::min(link, card.link);
  }
  // The driver sends these through a buffer of its own in RAM, which halves the speed.
  bool staged = pageable || (from != kHost && to != kHost && !machine().has_p2p);
  book(stream, bytes / link * (staged ? 2 : 1), engines);
}
}  // namespace

cudaError_t fakecuda::copy(void* to, const void* from, size_t bytes, cudaStream_t handle, bool blocking) {
  Lock lock;
  if (bytes <= machine().dry_above) {
    memmove(to, from, bytes);
  } else {
    zero_pages(to, bytes);
  }

  const Range* source = range_of(from);
  const Range* target = range_of(to);
  int from_card = source ? source->card : kHost;
  int to_card = target ? target->card : kHost;
  CUstream_st& stream = stream_of(handle);
  if (from_card == to_card) {
    book(stream, 2 * bytes / kMemoryBandwidth, {});  // each byte is read and written
    return cudaSuccess;
  }

  machine().counters["bytes " + device_name(from_card) + ">" + device_name(to_card)] += bytes;
  bool pageable = !source || !target;
  book_transfer(stream, from_card, to_card, bytes, pageable);
  if (blocking || pageable) {  // only pinned RAM can be copied while the host goes on
    wait_until(stream.time);
  }
  return cudaSuccess;
}

extern "C" {

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  return copy(to, from, bytes, nullptr, /*blocking=*/true);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  return copy(to, from, bytes, stream, /*blocking=*/false);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, cudaStream_t stream) {
  return copy(to, from, bytes, stream, /*blocking=*/false);
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t bytes, cudaStream_t) {
  if (bytes <= machine().dry_above) {
    memset(address, value, bytes);
  }
  return cudaSuccess;
}

}  // extern "C"
