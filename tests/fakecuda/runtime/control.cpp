// The functions of control.h, apart from the two in launches.cpp.
#include "../control.h"

#include "machine.h"

using namespace fakecuda;

bool fakecuda_take(int index, double bytes) {
  Lock lock;
  return charge(open_card(index), bytes) == cudaSuccess;
}

double fakecuda_dry_above() {
  return machine().dry_above;
}

void fakecuda_kernel(void* handle, int index, double flops, double bytes) {
  Lock lock;
  Card& card = open_card(index);
  machine().counters["flops cuda:" + std::to_string(index)] += flops;
  machine().counters["kernels"]++;
  auto given = static_cast<cudaStream_t>(handle);
  CUstream_st& stream = is_default_stream(given) ? *card.streams[0] : *given;
  double seconds = std::max(flops / card.flops, bytes / kMemoryBandwidth);  // bound by arithmetic or by memory
  book(stream, seconds, {&card.compute});
}

void fakecuda_zero(void* address, size_t bytes) {
  zero_pages(address, bytes);
}

void fakecuda_set_memory(int index, double bytes) {
  machine().cards[index].memory = bytes;
}

const char* fakecuda_counters() {
  Lock lock;
  for (size_t index = 0; index < machine().cards.size(); ++index) {
    wait_for_card(index);
    machine().counters["context cuda:" + std::to_string(index)] = machine().cards[index].has_context;
  }
  machine().epoch = host_time();

  static std::string json;
  json = "{\"seconds\": " + std::to_string(machine().epoch);
  for (const auto& [name, value] : machine().counters) {
    json += ", \"" + name + "\": " + std::to_string(value);
  }
  json += "}";
  return json.c_str();
}
