// The part of CUDA's runtime API that torch uses. Any other call reaches the real libcudart,
// which finds no driver and fails.
#include "cudart.h"

#include <cuda_runtime_api.h>
#include <cxxabi.h>
#include <pthread.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <unordered_map>
#include <utility>

#include "machine.h"

using namespace sim;

namespace {

struct Event {
  Seconds time = 0;
};

struct LaunchConfiguration {
  dim3 grid, block;
  size_t shared_memory;
  cudaStream_t stream;
};

bool is_forked = false;
// The capture that is under way, of which torch allows one.
std::atomic<Stream*> capturing = nullptr;
std::atomic<bool> binds_all_threads = false;
thread_local bool began_capture = false;
thread_local int current_device = 0;
thread_local cudaError_t last_error = cudaSuccess;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
thread_local std::vector<LaunchConfiguration> configurations;

Machine& machine() { return Machine::get(); }

cudaError_t fail(cudaError_t error) { return last_error = error; }

// The first call starts CUDA, and a child that is forked after that cannot use it.
bool is_usable() {
  [[maybe_unused]] static int once = pthread_atfork(nullptr, nullptr, [] { is_forked = true; });
  return !is_forked;
}

#define REQUIRE_CUDA() \
  if (!is_usable()) return fail(cudaErrorInitializationError)

// Whether a capture forbids this thread to wait for the card, or with `stream` for that stream.
// Trying it all the same ruins the capture.
bool ruins_capture(const Stream* stream = nullptr) {
  Stream* captured = capturing;
  bool is_bound =
      capture_mode != cudaStreamCaptureModeRelaxed && (began_capture || binds_all_threads);
  if (!captured || !(is_bound || stream == captured)) return false;
  return captured->capture->is_invalid = true;
}

#define REQUIRE_NO_CAPTURE(...) \
  if (ruins_capture(__VA_ARGS__)) return fail(cudaErrorStreamCaptureUnsupported)

// The card behind each device number. Like CUDA, this reads the variable only once.
const std::vector<int>& visible_cards() {
  static const std::vector<int> cards = [] {
    std::vector<int> found;
    const char* setting = std::getenv("CUDA_VISIBLE_DEVICES");
    for (int card = 0; !setting && card < machine().card_count(); ++card) found.push_back(card);
    std::istringstream list(setting ? setting : "");
    for (int card; list >> card && card >= 0 && card < machine().card_count(); list.ignore()) {
      found.push_back(card);
    }
    return found;
  }();
  return cards;
}

bool is_device(int device) { return device >= 0 && device < std::ssize(visible_cards()); }

// Using a card creates its context, which takes memory.
int current_card() {
  int card = visible_cards().at(current_device);
  machine().create_context(card);
  return card;
}

Event& event_of(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }

Graph& graph_of(void* handle) { return *static_cast<Graph*>(handle); }

std::unordered_map<const void*, const char*>& kernel_names() {
  static auto* names = new std::unordered_map<const void*, const char*>;
  return *names;
}

cudaError_t wait_until(Seconds time) {
  return machine().wait_until(time) ? cudaSuccess : fail(cudaErrorAssert);
}

cudaError_t synchronize(Seconds time, const Stream* stream = nullptr) {
  REQUIRE_NO_CAPTURE(stream);
  ++sim_counts.syncs;
  return wait_until(time);
}

cudaError_t query(Seconds time) {
  Seconds asked = now();
  machine().catch_up(asked);
  return time <= asked ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t allocate(void** address, size_t bytes, int place) {
  *address = bytes ? machine().allocate(bytes, place) : nullptr;
  return *address || !bytes ? cudaSuccess : fail(cudaErrorMemoryAllocation);
}

cudaError_t launch_function(const void* function, dim3 grid, void** arguments, void* stream) {
  REQUIRE_CUDA();
  if (!grid.x || !grid.y || !grid.z || std::max(grid.y, grid.z) > 65535) {
    return fail(cudaErrorInvalidConfiguration);
  }
  auto known = kernel_names().find(function);
  const char* name = known == kernel_names().end() ? "an unknown kernel" : known->second;
  if (std::strstr(name, "spin_kernel")) {  // torch.cuda._sleep
    machine().launch(stream_of(stream), 1, *static_cast<long*>(arguments[0]) / t4::kClockRate);
    return cudaSuccess;
  }
  return launch_kernel(name, stream);
}

cudaError_t copy(void* to, const void* from, size_t bytes, Stream& stream) {
  int source = machine().place_of(from), target = machine().place_of(to);
  bool is_upload = source < 0, is_download = target < 0;
  sim_counts.uploads += is_upload;
  sim_counts.upload_bytes += is_upload ? bytes : 0;
  sim_counts.downloads += is_download;

  if (source == target && !is_upload) {
    machine().launch(stream, 1, 2 * bytes / t4::kMemoryRate);
  } else {
    bool is_pageable = source == kPageable || target == kPageable;
    double rate = is_pageable ? t4::kPageableRate : t4::kPinnedRate;
    machine().occupy(stream, Engine::kCopy, t4::kShortestKernel + bytes / rate, 1);
  }

  bool is_small = bytes <= t4::kStagedUpload;
  if (rehearsal()) {
    rehearsal()->read_results |= is_download;
    if (is_download) std::memset(to, 0, bytes);
  } else if (source == kPageable && is_small) {
    std::string staged(static_cast<const char*>(from), bytes);
    machine().enqueue(stream, [to, staged] { staged.copy(static_cast<char*>(to), staged.size()); });
  } else if (sim_settings.compute_values || is_small) {
    machine().enqueue(stream, [=] { std::memmove(to, from, bytes); });
  }
  bool blocks = target == kPageable || (source == kPageable && !is_small);
  return blocks ? wait_until(machine().free_at(stream)) : cudaSuccess;
}

}  // namespace

Stream& sim::stream_of(void* handle) {
  bool is_default = !handle || handle == cudaStreamLegacy || handle == cudaStreamPerThread;
  return is_default ? machine().default_stream(current_card()) : *static_cast<Stream*>(handle);
}

bool sim::has_context(int device) {
  return !is_forked && is_device(device) && machine().has_context(visible_cards()[device]);
}

cudaError_t sim::launch_kernel(const char* name, void* handle) {
  REQUIRE_CUDA();
  static const bool blocks = [] {
    const char* setting = std::getenv("CUDA_LAUNCH_BLOCKING");
    return setting && !std::strcmp(setting, "1");
  }();
  Stream& stream = stream_of(handle);
  machine().launch(stream, 1);
  if (!rehearsal() && sim_settings.compute_values) {  // or garbage would pass for a result
    char* readable = abi::__cxa_demangle(name, nullptr, nullptr, nullptr);
    std::fprintf(stderr, "simcuda: nothing computes %.300s\n", readable ? readable : name);
    std::free(readable);
    return fail(cudaErrorNotSupported);
  }
  return blocks ? wait_until(machine().free_at(stream)) : cudaSuccess;
}

extern "C" {

// Errors and versions.

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

// Devices.

cudaError_t cudaGetDeviceCount(int* count) {
  REQUIRE_CUDA();
  *count = visible_cards().size();
  return *count ? cudaSuccess : fail(cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int* device) {
  REQUIRE_CUDA();
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  REQUIRE_CUDA();
  if (!is_device(device)) return fail(cudaErrorInvalidDevice);
  current_device = device;
  current_card();
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  REQUIRE_CUDA();
  if (!is_device(device)) return fail(cudaErrorInvalidDevice);
  auto& p = *properties = {};
  std::strcpy(p.name, t4::kName);
  std::ranges::copy(Machine::uuid(visible_cards()[device]), p.uuid.bytes);
  p.major = t4::kMajor;
  p.minor = t4::kMinor;
  p.totalGlobalMem = t4::kMemory;
  p.l2CacheSize = 4 << 20;
  p.multiProcessorCount = 40;
  p.warpSize = 32;
  p.unifiedAddressing = 1;
  p.maxBlocksPerMultiProcessor = 16;
  p.maxThreadsPerBlock = p.maxThreadsPerMultiProcessor = 1024;
  p.maxThreadsDim[0] = p.maxThreadsDim[1] = 1024;
  p.maxThreadsDim[2] = 64;
  p.maxGridSize[0] = INT_MAX;
  p.maxGridSize[1] = p.maxGridSize[2] = 65535;
  p.regsPerBlock = p.regsPerMultiprocessor = 64 << 10;
  p.sharedMemPerBlock = 48 << 10;
  p.sharedMemPerBlockOptin = p.sharedMemPerMultiprocessor = 64 << 10;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  cudaDeviceProp p;
  if (cudaError_t error = cudaGetDeviceProperties(&p, device)) return error;
  std::map<cudaDeviceAttr, int> known{
      {cudaDevAttrComputeCapabilityMajor, p.major},
      {cudaDevAttrComputeCapabilityMinor, p.minor},
      {cudaDevAttrMaxBlocksPerMultiprocessor, p.maxBlocksPerMultiProcessor},
      {cudaDevAttrMaxGridDimX, p.maxGridSize[0]},
      {cudaDevAttrMaxGridDimY, p.maxGridSize[1]},
      {cudaDevAttrMaxGridDimZ, p.maxGridSize[2]},
      {cudaDevAttrMaxRegistersPerBlock, p.regsPerBlock},
      {cudaDevAttrMaxRegistersPerMultiprocessor, p.regsPerMultiprocessor},
      {cudaDevAttrMaxSharedMemoryPerBlock, p.sharedMemPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, p.sharedMemPerBlockOptin},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, p.sharedMemPerMultiprocessor},
      {cudaDevAttrMaxThreadsPerBlock, p.maxThreadsPerBlock},
      {cudaDevAttrMaxThreadsPerMultiProcessor, p.maxThreadsPerMultiProcessor},
      {cudaDevAttrMultiProcessorCount, p.multiProcessorCount},
      {cudaDevAttrWarpSize, p.warpSize},
  };
  *value = known[attribute];
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can_access, int, int) {
  *can_access = false;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  REQUIRE_CUDA();
  return synchronize(machine().free_at(current_card()));
}

// Memory.

cudaError_t cudaMalloc(void** address, size_t bytes) {
  REQUIRE_CUDA();
  return allocate(address, bytes, current_card());
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  REQUIRE_CUDA();
  current_card();
  return allocate(address, bytes, kPinned);
}

cudaError_t cudaFree(void* address) {
  REQUIRE_CUDA();
  int place = machine().place_of(address);
  cudaError_t result = wait_until(machine().free_at(place < 0 ? current_card() : place));
  if (address) machine().release(address);
  return result;
}

cudaError_t cudaFreeHost(void* address) { return cudaFree(address); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  REQUIRE_CUDA();
  *total = t4::kMemory;
  *free = t4::kMemory - machine().memory_used(current_card());
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  REQUIRE_CUDA();
  int place = machine().place_of(address);
  *attributes = {};
  if (place == kPinned) attributes->type = cudaMemoryTypeHost;
  if (place >= 0) {
    attributes->type = cudaMemoryTypeDevice;
    attributes->device = std::ranges::find(visible_cards(), place) - visible_cards().begin();
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  REQUIRE_CUDA();
  return copy(to, from, bytes, stream_of(stream));
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpyToSymbol(const void*, const void*, size_t, size_t, cudaMemcpyKind) {
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t bytes, cudaStream_t handle) {
  REQUIRE_CUDA();
  Stream& stream = stream_of(handle);
  machine().launch(stream, 1, bytes / t4::kMemoryRate);
  if (!rehearsal() && sim_settings.compute_values) {
    machine().enqueue(stream, [=] { std::memset(address, value, bytes); });
  }
  return cudaSuccess;
}

// Streams.

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -3;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  REQUIRE_CUDA();
  *stream = reinterpret_cast<cudaStream_t>(&machine().create_stream(current_card()));
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  REQUIRE_CUDA();
  return query(machine().free_at(stream_of(stream)));
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  REQUIRE_CUDA();
  return synchronize(machine().free_at(stream_of(stream)), &stream_of(stream));
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  REQUIRE_CUDA();
  machine().hold_until(stream_of(stream), event_of(event).time);
  return cudaSuccess;
}

// Events.

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  REQUIRE_CUDA();
  *event = reinterpret_cast<cudaEvent_t>(new Event);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return cudaEventCreate(event);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  REQUIRE_CUDA();
  delete &event_of(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  REQUIRE_CUDA();
  event_of(event).time = std::max(now(), machine().free_at(stream_of(stream)));
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  REQUIRE_CUDA();
  REQUIRE_NO_CAPTURE();
  return query(event_of(event).time);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  REQUIRE_CUDA();
  return synchronize(event_of(event).time);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t first, cudaEvent_t second) {
  REQUIRE_CUDA();
  Seconds begin = event_of(first).time, end = event_of(second).time;
  if (std::max(begin, end) > now()) return fail(cudaErrorNotReady);
  *milliseconds = (end - begin) * 1e3;
  return cudaSuccess;
}

// Graphs. A graph is its own executable, and lives as long as the process.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  REQUIRE_CUDA();
  stream_of(stream).capture = new Graph;
  began_capture = mode != cudaStreamCaptureModeRelaxed;
  binds_all_threads = mode == cudaStreamCaptureModeGlobal;
  capturing = &stream_of(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  REQUIRE_CUDA();
  capturing = nullptr;
  began_capture = false;
  Graph* captured = std::exchange(stream_of(stream).capture, nullptr);
  if (!captured) return fail(cudaErrorIllegalState);
  *graph = reinterpret_cast<cudaGraph_t>(captured->is_invalid ? nullptr : captured);
  return *graph ? cudaSuccess : fail(cudaErrorStreamCaptureInvalidated);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  REQUIRE_CUDA();
  *status = stream_of(stream).capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  REQUIRE_CUDA();
  Graph* capture = stream_of(stream).capture;
  if (id) *id = reinterpret_cast<uintptr_t>(capture);
  if (graph) *graph = reinterpret_cast<cudaGraph_t>(capture);
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = graph_of(graph).nodes;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  *executable = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle) {
  REQUIRE_CUDA();
  Stream& stream = stream_of(handle);
  machine().launch(stream, 1, graph_of(executable).duration);
  for (const Work& work : graph_of(executable).work) machine().enqueue(stream, work);
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }

// Kernels. nvcc compiles `kernel<<<...>>>()` to the calls that begin with two underscores.

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFatBinaryEnd() {}

void __cudaUnregisterFatBinary() {}

void __cudaRegisterVar() {}

void __cudaRegisterFunction(void**, const char* function, char*, const char* name) {
  kernel_names()[function] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  configurations.push_back({grid, block, shared, stream});
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared,
                                       cudaStream_t* stream) {
  const LaunchConfiguration& latest = configurations.back();
  *grid = latest.grid;
  *block = latest.block;
  *shared = latest.shared_memory;
  *stream = latest.stream;
  configurations.pop_back();
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* function, dim3 grid, dim3, void** arguments, size_t,
                               cudaStream_t stream) {
  return launch_function(function, grid, arguments, stream);
}

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3, void** arguments, size_t,
                             cudaStream_t stream) {
  return launch_function(function, grid, arguments, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* configuration, const void* function,
                                void** arguments) {
  return launch_function(function, configuration->gridDim, arguments, configuration->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = 10 * t4::kMajor + t4::kMinor;
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  *blocks = 4;
  return cudaSuccess;
}

}  // extern "C"
