// The simulated machine behind a stand-in for the CUDA runtime and driver, which is loaded with LD_PRELOAD under
// torch's own CUDA build. A card's memory is host memory. Work is done when it is issued, and is then booked on a
// simulated timeline, on which every time is in seconds. The arithmetic is in ../kernels.
#pragma once

#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

// CUDA leaves these two opaque: cudaStream_t and cudaEvent_t point to them.
struct CUstream_st {
  int card;
  double time = 0;  // when the work issued so far ends
};
struct CUevent_st {
  int card;
  double time = 0;  // when the work before its last recording ends
};

// A preloaded library's names override everyone else's, so its helpers are not exported.
#pragma GCC visibility push(hidden)
namespace fakecuda {

constexpr size_t kPage = 2 << 20;           // the driver hands out memory in these
constexpr double kMemoryBandwidth = 936e9;  // bytes a second within a card
constexpr int kHost = -1;                   // stands for RAM where a card's index is expected
constexpr char kCardName[] = "NVIDIA GeForce (simulated)";

// What cudaMallocAsync draws on. It keeps what is freed until it is trimmed, and never fragments.
struct Pool {
  double held = 0;  // taken from the card
  double used = 0;  // handed out
  double peak = 0;  // of `used`
};

// An engine does one thing at a time, whichever stream asks.
struct Engine {
  double free_at = 0;
};

struct Card {
  double memory = 24e9;
  double flops = 7e13;
  double link = 1e10;  // bytes a second each way, with pinned memory
  double used = 0;     // by everything, including the context and what the pool holds
  bool has_context = false;
  Pool pool;
  Engine compute;
  Engine copy_in;
  Engine copy_out;
  std::vector<CUstream_st*> streams;  // the first is the default stream
};

// Memory that CUDA knows of: a card's, or pinned RAM.
struct Range {
  size_t bytes;
  int card;
};

struct Machine {
  Machine();  // from the FAKECUDA_* variables

  std::recursive_mutex mutex;
  std::vector<Card> cards;
  std::map<const char*, Range> ranges;  // by first address
  std::map<std::string, double> counters;
  double context_bytes;
  double dry_above;
  bool has_p2p;
  double epoch = 0;  // when the counters were last read; no thread's clock is behind it
};

Machine& machine();
double setting(const char* name, double otherwise);

// Holds the machine until the end of the scope.
struct Lock {
  std::lock_guard<std::recursive_mutex> guard{machine().mutex};
};

// ---- What CUDA keeps for each thread ----

inline thread_local int current_card = 0;
inline thread_local cudaError_t last_error = cudaSuccess;

// Keeps an error for cudaGetLastError, and passes it on.
cudaError_t report(cudaError_t error);

// ---- Cards and streams ----

// A card gets its context, and pays for it, at its first use.
Card& open_card(int index);
bool is_default_stream(cudaStream_t stream);
CUstream_st& stream_of(cudaStream_t stream);

// ---- Time ----

// This thread's clock. Only waiting moves it.
double& host_time();
void wait_until(double time);
void wait_for_card(int index);
// Queues work that starts once the host has issued it, and the stream and all these engines are free.
void book(CUstream_st& stream, double seconds, const std::vector<Engine*>& engines);

// ---- Memory ----

size_t round_up(size_t bytes, size_t unit);
// Counts bytes against a card, or counts a refusal.
cudaError_t charge(Card& card, double bytes);
// Gives the pool's unused pages back to the card.
void trim_pool(Card& card);
// Pages that take no RAM until they are written.
char* map_pages(size_t bytes, int access = PROT_READ | PROT_WRITE, void* at = nullptr);
void zero_pages(void* address, size_t bytes);
void* add_range(size_t bytes, int card);
Range remove_range(void* address);
// Null for pageable RAM.
const Range* range_of(const void* address);

// Defined in copies.cpp.
cudaError_t copy(void* to, const void* from, size_t bytes, cudaStream_t stream, bool blocking);

}  // namespace fakecuda
#pragma GCC visibility pop

// The driver's allocators, in memory.cpp. cuda.h is not included, so that a function can leave out the trailing
// arguments that it ignores, and use the runtime's types. Both have the same error codes.
extern "C" {
cudaError_t cuMemAllocAsync(void** address, size_t bytes, cudaStream_t stream);
cudaError_t cuMemFreeAsync(void* address, cudaStream_t stream);
}
