// NVML, for the real pynvml and for torch. It reads the same cards that the runtime drives.
#include <cmath>
#include <cstdio>
#include <cstring>

#include "machine.h"

using namespace sim;

namespace {

enum Result { kSuccess = 0, kInvalidArgument = 2, kNotSupported = 3 };

struct Memory {
  unsigned long long total, free, used;
};

struct Utilization {
  unsigned gpu, memory;
};

// A card's index plus one, since a handle must not be null.
using Handle = long;

int card_of(Handle handle) { return handle - 1; }

}  // namespace

extern "C" {

Result nvmlInit() { return kSuccess; }

Result nvmlInit_v2() { return kSuccess; }

Result nvmlInitWithFlags(unsigned) { return kSuccess; }

Result nvmlShutdown() { return kSuccess; }

Result nvmlDeviceGetCount_v2(unsigned* count) {
  *count = Machine::get().card_count();
  return kSuccess;
}

Result nvmlDeviceGetHandleByIndex_v2(int index, Handle* handle) {
  *handle = index + 1;
  return index < Machine::get().card_count() ? kSuccess : kInvalidArgument;
}

Result nvmlDeviceGetName(Handle, char* name, unsigned) {
  std::strcpy(name, t4::kName);
  return kSuccess;
}

Result nvmlDeviceGetUUID(Handle handle, char* text, unsigned) {
  auto bytes = Machine::uuid(card_of(handle));
  text += std::sprintf(text, "GPU");
  for (size_t i = 0; i < bytes.size(); ++i) {
    bool starts_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
    text += std::sprintf(text, starts_group ? "-%02x" : "%02x", bytes[i]);
  }
  return kSuccess;
}

Result nvmlDeviceGetCudaComputeCapability(Handle, int* major, int* minor) {
  *major = t4::kMajor;
  *minor = t4::kMinor;
  return kSuccess;
}

Result nvmlDeviceGetMemoryInfo(Handle handle, Memory* memory) {
  size_t used = Machine::get().memory_used(card_of(handle));
  *memory = {t4::kMemory, t4::kMemory - used, used};
  return kSuccess;
}

Result nvmlDeviceGetUtilizationRates(Handle handle, Utilization* percent) {
  *percent = {.gpu = unsigned(std::lround(100 * Machine::get().utilization(card_of(handle))))};
  return kSuccess;
}

Result nvmlDeviceGetCurrentClocksEventReasons(Handle, unsigned long long* bits) {
  *bits = sim_settings.throttle_reasons;
  return kSuccess;
}

// torch looks all of these up to word its out-of-memory error, and insists on an answer.

Result nvmlDeviceGetHandleByPciBusId_v2() { return kSuccess; }

Result nvmlDeviceGetComputeRunningProcesses(Handle, unsigned* count) {
  *count = 0;
  return kSuccess;
}

Result nvmlDeviceGetNvLinkRemoteDeviceType() { return kNotSupported; }

Result nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNotSupported; }

Result nvmlSystemGetCudaDriverVersion_v2(int* version) {
  *version = 13000;
  return kSuccess;
}

}  // extern "C"
