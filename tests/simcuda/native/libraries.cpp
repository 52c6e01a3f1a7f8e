// The driver, cuBLAS and cuFFT, as far as torch calls them. Each computation is one launch.
// A function here declares its parameters only up to the last one that it uses.
#include <dlfcn.h>

#include <cstddef>

#include "cudart.h"

namespace {

constexpr int kSuccess = 0, kFailure = 1, kDriverNotSupported = 801;

thread_local void* library_stream = nullptr;

int not_supported() { return kDriverNotSupported; }

int launch(const char* name, void* stream) {
  return sim::launch_kernel(name, stream) == cudaSuccess ? kSuccess : kFailure;
}

}  // namespace

#define DOES_NOTHING(function) \
  int function() { return kSuccess; }

#define GIVES_A_HANDLE(function) \
  int function(void** handle) {  \
    static char something;       \
    *handle = &something;        \
    return kSuccess;             \
  }

#define LAUNCHES(function) \
  int function() { return launch(#function, library_stream); }

extern "C" {

// The driver. torch opens it as libcuda.so.1, which is this library's name, or asks the runtime.

int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                     unsigned long long, cudaDriverEntryPointQueryResult* result) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  void* found = dlsym(self, name);
  *function = found ? found : reinterpret_cast<void*>(not_supported);
  if (result) *result = cudaDriverEntryPointSuccess;
  return kSuccess;
}

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = sim::has_context(device);
  return kSuccess;
}

int cuLaunchKernel(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                   void* stream) {
  return launch("a kernel that was compiled at run time", stream);
}

GIVES_A_HANDLE(cuCtxGetCurrent)
GIVES_A_HANDLE(cuDevicePrimaryCtxRetain)
GIVES_A_HANDLE(cuModuleGetFunction)
GIVES_A_HANDLE(cuModuleLoadData)
DOES_NOTHING(cuCtxSetCurrent)

// cuBLAS.

int cublasSetStream_v2(void*, void* stream) {
  library_stream = stream;
  return kSuccess;
}

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*,
                                   int* algorithms_found) {
  *algorithms_found = 1;
  return kSuccess;
}

int cublasLtMatmul(void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*,
                   void*, void*, void*, size_t, void* stream) {
  return launch("cublasLtMatmul", stream);
}

GIVES_A_HANDLE(cublasCreate_v2)
DOES_NOTHING(cublasDestroy_v2)
DOES_NOTHING(cublasGetMathMode)
DOES_NOTHING(cublasGetPointerMode_v2)
DOES_NOTHING(cublasSetMathMode)
DOES_NOTHING(cublasSetPointerMode_v2)
DOES_NOTHING(cublasSetSmCountTarget)
DOES_NOTHING(cublasSetWorkspace_v2)
LAUNCHES(cublasDdot_v2)
LAUNCHES(cublasDgemmStridedBatched)
LAUNCHES(cublasDgemm_v2)
LAUNCHES(cublasDgemv_v2)
LAUNCHES(cublasDotEx)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasSdot_v2)
LAUNCHES(cublasSgemmEx)
LAUNCHES(cublasSgemmStridedBatched)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasSgemv_v2)

// cuFFT.

int cufftSetStream(int, void* stream) {
  library_stream = stream;
  return kSuccess;
}

int cufftXtMakePlanMany(int, int, void*, void*, long, long, int, void*, long, long, int, long,
                        size_t* work_bytes) {
  *work_bytes = 0;
  return kSuccess;
}

DOES_NOTHING(cufftCreate)
DOES_NOTHING(cufftDestroy)
DOES_NOTHING(cufftSetAutoAllocation)
DOES_NOTHING(cufftSetWorkArea)
LAUNCHES(cufftXtExec)

}  // extern "C"
