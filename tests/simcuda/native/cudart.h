// What the driver and the libraries share with the runtime.
#pragma once

#include <driver_types.h>

namespace sim {

// Whether this process has a context on a device, numbered as CUDA numbers them.
bool has_context(int device);

// Launches a kernel, which takes time and computes nothing. Outside a rehearsal that is an error.
cudaError_t launch_kernel(const char* name, void* stream);

}  // namespace sim
