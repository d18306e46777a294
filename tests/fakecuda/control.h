// What the runtime offers beyond CUDA's own interface. The kernels and __init__.py call these.
#pragma once

#include <cstddef>

extern "C" {
// Takes memory from a card for good, outside torch's allocator. False if the card is full.
bool fakecuda_take(int index, double bytes);

// Between these two, this thread's kernel launches are counted instead of refused. Give the second what the first
// returned, and it tells whether there was a launch.
int fakecuda_enter_copy();
bool fakecuda_leave_copy(int launches_before);

// Work on more bytes than this is skipped.
double fakecuda_dry_above();

// Books the time of one kernel on a stream of a card.
void fakecuda_kernel(void* stream, int index, double flops, double bytes);

// Zeroes memory without making it take RAM.
void fakecuda_zero(void* address, size_t bytes);

void fakecuda_set_memory(int index, double bytes);

// The totals as JSON, once every card has finished. The text lasts until the next call.
const char* fakecuda_counters();
}
