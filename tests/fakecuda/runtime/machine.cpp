// The machine's bookkeeping. machine.h says what each function is for.
#include "machine.h"

#include <cstdio>
#include <cstdlib>
#include <sstream>

namespace fakecuda {

double setting(const char* name, double otherwise) {
  const char* text = getenv(name);
  return text ? atof(text) : otherwise;
}

Machine::Machine()
    : context_bytes(setting("FAKECUDA_CONTEXT", 0)),
      dry_above(setting("FAKECUDA_DRY_ABOVE", 1e30)),
      has_p2p(setting("FAKECUDA_P2P", 0) != 0) {
  const char* given = getenv("FAKECUDA_CARDS");
  std::stringstream list(given ? given : "24e9,24e9");
  for (std::string text; getline(list, text, ',');) {
    Card card;
    sscanf(text.c_str(), "%lf:%lf:%lf", &card.memory, &card.flops, &card.link);  // what is left out keeps its default
    card.streams.push_back(new CUstream_st{int(cards.size())});
    cards.push_back(card);
  }
}

Machine& machine() {
  static Machine& instance = *new Machine;  // never destroyed, since torch still frees memory while the process exits
  return instance;
}

cudaError_t report(cudaError_t error) {
  if (error != cudaSuccess) {
    last_error = error;
  }
  return error;
}

// ---- Cards and streams ----

Card& open_card(int index) {
  Card& card = machine().cards[index];
  if (!card.has_context) {
    card.has_context = true;
    card.used += machine().context_bytes;
  }
  return card;
}

bool is_default_stream(cudaStream_t stream) {
  return stream == nullptr || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
}

CUstream_st& stream_of(cudaStream_t stream) {
  return is_default_stream(stream) ? *open_card(current_card).streams[0] : *stream;
}

// ---- Time ----

double& host_time() {
  thread_local double time = 0;
  time = std::max(time, machine().epoch);
  return time;
}

void wait_until(double time) {
  double& now = host_time();
  now = std::max(now, time);
}

void wait_for_card(int index) {
  for (const CUstream_st* stream : machine().cards[index].streams) {
    wait_until(stream->time);
  }
}

void book(CUstream_st& stream, double seconds, const std::vector<Engine*>& engines) {
  double start = std::max(stream.time, host_time());
  for (const Engine* engine : engines) {
    start = std::max(start, engine->free_at);
  }
  stream.time = start + seconds;
  for (Engine* engine : engines) {
    engine->free_at = stream.time;
  }
}

// ---- Memory ----

size_t round_up(size_t bytes, size_t unit) {
  return (bytes + unit - 1) / unit * unit;
}

cudaError_t charge(Card& card, double bytes) {
  if (card.used + bytes > card.memory) {
    trim_pool(card);
  }
  if (card.used + bytes > card.memory) {
    machine().counters["refused"]++;
    return cudaErrorMemoryAllocation;
  }
  card.used += bytes;
  return cudaSuccess;
}

void trim_pool(Card& card) {
  card.used -= card.pool.held;
  card.pool.held = round_up(card.pool.used, kPage);
  card.used += card.pool.held;
}

char* map_pages(size_t bytes, int access, void* at) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0);
  return static_cast<char*>(mmap(at, bytes, access, flags, -1, 0));
}

void zero_pages(void* address, size_t bytes) {
  constexpr size_t kHostPage = 4096;
  uintptr_t start = reinterpret_cast<uintptr_t>(address);
  uintptr_t end = start + bytes;
  uintptr_t whole_start = round_up(start, kHostPage);
  uintptr_t whole_end = end / kHostPage * kHostPage;
  if (whole_start >= whole_end) {
    memset(address, 0, bytes);
    return;
  }
  // A page that is given back to the system reads as zeros, so only the two ends are written.
  memset(address, 0, whole_start - start);
  madvise(reinterpret_cast<void*>(whole_start), whole_end - whole_start, MADV_DONTNEED);
  memset(reinterpret_cast<void*>(whole_end), 0, end - whole_end);
}

void* add_range(size_t bytes, int card) {
  char* address = map_pages(bytes);
  machine().ranges[address] = {bytes, card};
  return address;
}

Range remove_range(void* address) {
  Range range = machine().ranges.extract(static_cast<char*>(address)).mapped();
  munmap(address, range.bytes);
  return range;
}

const Range* range_of(const void* address) {
  const char* byte = static_cast<const char*>(address);
  auto next = machine().ranges.upper_bound(byte);
  if (next == machine().ranges.begin()) {
    return nullptr;
  }
  const auto& [start, range] = *std::prev(next);
  return byte < start + range.bytes ? &range : nullptr;
}

}  // namespace fakecuda
