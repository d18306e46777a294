// Streams and events. The work is already done, so waiting only moves clocks.
#include "machine.h"

using namespace fakecuda;

namespace {
constexpr double kStreamQuerySeconds = 1e-5;
constexpr double kEventQuerySeconds = 1e-6;

// A query takes a little time, or a loop that polls would never end.
cudaError_t poll(double done_at, double query_seconds) {
  host_time() += query_seconds;
  return done_at <= host_time() ? cudaSuccess : report(cudaErrorNotReady);
}
}  // namespace

extern "C" {

// ---- Streams ----

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  Lock lock;
  *stream = new CUstream_st{current_card};
  open_card(current_card).streams.push_back(*stream);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return cudaStreamCreate(stream);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return cudaStreamCreate(stream);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Lock lock;
  machine().counters["stream_syncs"]++;
  wait_until(stream_of(stream).time);
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  Lock lock;
  return poll(stream_of(stream).time, kStreamQuerySeconds);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  Lock lock;
  CUstream_st& stream = stream_of(handle);
  stream.time = std::max(stream.time, event->time);
  return cudaSuccess;
}

// ---- Graphs, which are never being captured ----

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long*,
                                     cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) {
  return cudaSuccess;
}

// ---- Events, each of which belongs to one card ----

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  Lock lock;
  open_card(current_card);
  *event = new CUevent_st{current_card};
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return cudaEventCreate(event);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  Lock lock;
  const CUstream_st& stream = stream_of(handle);
  if (event->card != stream.card) {
    return report(cudaErrorInvalidResourceHandle);
  }
  event->time = std::max(stream.time, host_time());
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  Lock lock;
  return poll(event->time, kEventQuerySeconds);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Lock lock;
  wait_until(event->time);
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (start->card != end->card) {
    return report(cudaErrorInvalidResourceHandle);
  }
  *milliseconds = (end->time - start->time) * 1e3;
  return cudaSuccess;
}

}  // extern "C"
