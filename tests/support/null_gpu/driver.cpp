// A CUDA driver and runtime that run nothing, so that PyTorch's and Triton's own GPU code can run without a GPU.
// It counts what it is asked to do, and reports what a real driver would refuse. `__init__.py` builds it, and gives
// every function that is not defined here a body that only reports success.
#include <cuda.h>
#include <dlfcn.h>
#include <driver_types.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#define RUNTIME extern "C" int
#define DRIVER extern "C" CUresult

namespace {

// ---- The card: an H100 ----

constexpr int MAJOR = 9, MINOR = 0, PROCESSORS = 132, SHARED_BYTES = 227 << 10, VERSION = 13000;
constexpr size_t MEMORY_BYTES = size_t(80) << 30;

int card_count() {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");  // Ray sets it for each worker
  if (!visible) return 2;
  return *visible ? 1 + (strchr(visible, ',') != nullptr) : 0;
}

int attribute(int which) {  // the runtime numbers its attributes as the driver does
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return MAJOR;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return MINOR;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return PROCESSORS;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 2048;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return INT32_MAX;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return UINT16_MAX;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return 1 << 16;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 48 << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return SHARED_BYTES;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return SHARED_BYTES + 1024;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: return 1755000;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 2619000;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 5120;
    default: return 0;
  }
}

// ---- What happens ----

// `__init__.py` has these names in the same order.
enum Event { LAUNCH, TRITON_LAUNCH, REPLAY, WAIT, PAGEABLE_COPY, PINNED_COPY, FAULT, EVENT_KINDS };
std::atomic<long> counts[EVENT_KINDS];
std::atomic<unsigned> used_cards;
std::atomic<void*> recording_stream;
std::atomic<unsigned long long> recordings;
std::atomic<bool> copies_are_real;
thread_local int current_card;
thread_local int recording_mode;  // with `relaxed`, a thread says that what it does is no part of the recording

bool is_recording() { return recording_stream && recording_mode != cudaStreamCaptureModeRelaxed; }

// Faults also go to a file, where a test finds those of a cluster's workers.
void fault(const char* what) {
  ++counts[FAULT];
  fprintf(stderr, "null GPU: %s\n", what);
  const char* path = getenv("NULL_GPU_FAULTS");
  if (FILE* file = path ? fopen(path, "a") : nullptr) {
    fprintf(file, "%s\n", what);
    fclose(file);
  }
}

// Streams, events, modules and so on are numbers. Each remembers, in its lowest bits, the card that it was made on.
void* new_handle() {
  static std::atomic<uintptr_t> last{0x1000};
  return reinterpret_cast<void*>((last += 0x100) + current_card);
}

int card_of(const void* handle) { return reinterpret_cast<uintptr_t>(handle) & 0xFF; }

int enqueue(Event kind, void* stream) {
  ++counts[kind];
  used_cards |= 1 << current_card;
  if (stream && card_of(stream) != current_card) fault("work on a stream of another card");
  if (is_recording() && !stream) fault("work on the default stream while a graph is recorded");
  return 0;
}

int launch(Event kind, long x, long y, long z, long threads, size_t shared_bytes, void* stream) {
  if (x < 1 || y < 1 || z < 1 || x > INT32_MAX || y > UINT16_MAX || z > UINT16_MAX) fault("an illegal grid");
  if (threads < 1 || threads > 1024 || shared_bytes > SHARED_BYTES) fault("an illegal block");
  return enqueue(kind, stream);
}

int wait(bool includes_recording) {
  ++counts[WAIT];
  if (includes_recording && is_recording()) fault("a wait while a graph is recorded");
  return 0;
}

// ---- Memory: addresses that are reserved, and take no room until they are written ----

constexpr int PINNED = -1, PAGEABLE = -2;  // other places are the numbers of cards
struct Allocation {
  size_t bytes;
  int place;
};
std::mutex allocations_lock;
auto& allocations = *new std::map<const char*, Allocation>;  // never destroyed, since PyTorch frees memory at exit

int allocate(void** address, size_t bytes, int place) {
  used_cards |= 1 << current_card;
  *address = mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*address == MAP_FAILED) return cudaErrorMemoryAllocation;
  const std::lock_guard<std::mutex> hold(allocations_lock);
  allocations[static_cast<char*>(*address)] = {bytes + 1, place};
  return 0;
}

int release(void* address) {
  const std::lock_guard<std::mutex> hold(allocations_lock);
  if (auto found = allocations.extract(static_cast<char*>(address))) munmap(address, found.mapped().bytes);
  return 0;
}

int place_of(const void* address) {
  const char* at = static_cast<const char*>(address);
  const std::lock_guard<std::mutex> hold(allocations_lock);
  auto after = allocations.upper_bound(at);
  if (after == allocations.begin()) return PAGEABLE;
  const auto& [start, allocation] = *std::prev(after);
  return at < start + allocation.bytes ? allocation.place : PAGEABLE;
}

struct Sides {
  unsigned x, y, z;
};
struct PendingLaunch {
  Sides grid, block;
  size_t shared_bytes;
  void* stream;
};
thread_local PendingLaunch pending[16];  // a launch's arguments may launch kernels of their own
thread_local int pending_count;

int succeed() { return 0; }

}  // namespace

// ---- For tests ----

extern "C" long null_gpu_count(int kind) { return counts[kind]; }
extern "C" unsigned null_gpu_used_cards() { return used_cards; }
extern "C" void null_gpu_make_copies_real(int real) { copies_are_real = real; }

// ---- The runtime, which PyTorch calls ----

RUNTIME cudaGetDeviceCount(int* count) { return *count = card_count(), 0; }
RUNTIME cudaGetDevice(int* card) { return *card = current_card, 0; }
RUNTIME cudaSetDevice(int card) {
  if (card >= card_count()) return cudaErrorInvalidDevice;
  used_cards |= 1 << (current_card = card);
  return 0;
}
RUNTIME cudaDriverGetVersion(int* version) { return *version = VERSION, 0; }
RUNTIME cudaRuntimeGetVersion(int* version) { return *version = VERSION, 0; }
RUNTIME cudaDeviceGetAttribute(int* value, int which, int) { return *value = attribute(which), 0; }
RUNTIME cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return *least = 0, *greatest = -5, 0; }
RUNTIME cudaGetDeviceProperties(cudaDeviceProp* card, int) {
  *card = {};
  strcpy(card->name, "Null H100");
  card->major = MAJOR;
  card->minor = MINOR;
  card->multiProcessorCount = PROCESSORS;
  card->totalGlobalMem = MEMORY_BYTES;
  card->l2CacheSize = 50 << 20;
  card->warpSize = 32;
  card->unifiedAddressing = 1;
  card->maxBlocksPerMultiProcessor = 32;
  card->maxThreadsPerBlock = card->maxThreadsDim[0] = card->maxThreadsDim[1] = 1024;
  card->maxThreadsDim[2] = 64;
  card->maxThreadsPerMultiProcessor = 2048;
  card->maxGridSize[0] = INT32_MAX;
  card->maxGridSize[1] = card->maxGridSize[2] = UINT16_MAX;
  card->regsPerBlock = card->regsPerMultiprocessor = 1 << 16;
  card->sharedMemPerBlock = 48 << 10;
  card->sharedMemPerBlockOptin = SHARED_BYTES;
  card->sharedMemPerMultiprocessor = SHARED_BYTES + 1024;
  return 0;
}
extern "C" const char* cudaGetErrorName(int) { return "null GPU"; }
extern "C" const char* cudaGetErrorString(int) { return "the null GPU refused"; }
RUNTIME cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long, int* status) {
  void* defined = dlsym(RTLD_DEFAULT, name);
  *function = defined ? defined : reinterpret_cast<void*>(succeed);
  if (status) *status = cudaDriverEntryPointSuccess;
  return 0;
}

RUNTIME cudaMalloc(void** address, size_t bytes) { return allocate(address, bytes, current_card); }
RUNTIME cudaHostAlloc(void** address, size_t bytes, unsigned) { return allocate(address, bytes, PINNED); }
RUNTIME cudaFree(void* address) { return release(address); }
RUNTIME cudaFreeHost(void* address) { return release(address); }
RUNTIME cudaMemGetInfo(size_t* free, size_t* total) { return *free = *total = MEMORY_BYTES, 0; }
RUNTIME cudaPointerGetAttributes(cudaPointerAttributes* found, const void* address) {
  const int place = place_of(address);
  *found = {};
  found->type = place >= 0 ? cudaMemoryTypeDevice : place == PINNED ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  found->device = place >= 0 ? place : current_card;
  return 0;
}

// No kernel has run, so what the host reads back is zero. With real copies it is whatever was last copied there.
RUNTIME cudaMemcpyAsync(void* target, const void* source, size_t bytes, int, void* stream) {
  const int to = place_of(target), from = place_of(source);
  if (copies_are_real) {
    memmove(target, source, bytes);
  } else if (to < 0) {
    memset(target, 0, bytes);
  }
  if (to >= 0 && from >= 0) return enqueue(LAUNCH, stream);
  if (stream && stream == recording_stream) fault("a recorded graph copies from or to the host");
  return enqueue(to == PAGEABLE || from == PAGEABLE ? PAGEABLE_COPY : PINNED_COPY, stream);
}
RUNTIME cudaMemcpy(void* target, const void* source, size_t bytes, int kind) {
  cudaMemcpyAsync(target, source, bytes, kind, nullptr);
  return wait(recording_stream);
}
RUNTIME cudaMemsetAsync(void*, int, size_t, void* stream) { return enqueue(LAUNCH, stream); }

RUNTIME cudaStreamCreateWithPriority(void** stream, unsigned, int) { return *stream = new_handle(), 0; }
RUNTIME cudaStreamCreateWithFlags(void** stream, unsigned) { return *stream = new_handle(), 0; }
RUNTIME cudaEventCreateWithFlags(void** event, unsigned) { return *event = new_handle(), 0; }
RUNTIME cudaEventElapsedTime(float* milliseconds, void*, void*) { return *milliseconds = 1, 0; }
RUNTIME cudaEventSynchronize(void*) { return wait(false); }
RUNTIME cudaStreamSynchronize(void* stream) { return wait(recording_stream && (!stream || stream == recording_stream)); }
RUNTIME cudaDeviceSynchronize() { return wait(recording_stream); }
RUNTIME cudaStreamWaitEvent(void* stream, void*, unsigned) {
  if (recording_stream && !stream) fault("the default stream waits for a graph that is being recorded");
  return 0;
}

RUNTIME cudaThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, recording_mode), 0; }
RUNTIME cudaStreamBeginCapture(void* stream, int) { return recording_stream = stream, ++recordings, 0; }
RUNTIME cudaStreamEndCapture(void*, void** graph) { return recording_stream = nullptr, *graph = new_handle(), 0; }
RUNTIME cudaStreamIsCapturing(void* stream, int* status) { return *status = stream && stream == recording_stream, 0; }
RUNTIME cudaStreamGetCaptureInfo(void* stream, int* status, unsigned long long* number, void** graph, void**, void**,
                                 size_t* dependencies) {
  if (number) *number = recordings;
  if (graph) *graph = stream;
  if (dependencies) *dependencies = 0;
  return cudaStreamIsCapturing(stream, status);
}
RUNTIME cudaGraphGetNodes(void*, void*, size_t* count) { return *count = 1, 0; }
RUNTIME cudaGraphInstantiateWithFlags(void** ready, void*, unsigned long long) { return *ready = new_handle(), 0; }
RUNTIME cudaGraphLaunch(void*, void* stream) { return enqueue(REPLAY, stream); }

// The compiler turns `kernel<<<grid, block>>>(...)` into these calls.
extern "C" void* __cudaRegisterFatBinary(void* binary) { return binary; }
RUNTIME __cudaPushCallConfiguration(Sides grid, Sides block, size_t shared_bytes, void* stream) {
  return pending[pending_count++] = {grid, block, shared_bytes, stream}, 0;
}
RUNTIME __cudaPopCallConfiguration(Sides* grid, Sides* block, size_t* shared_bytes, void** stream) {
  const PendingLaunch& next = pending[--pending_count];
  return *grid = next.grid, *block = next.block, *shared_bytes = next.shared_bytes, *stream = next.stream, 0;
}
RUNTIME __cudaGetKernel(const void** kernel, const void* function) { return *kernel = function, 0; }
RUNTIME cudaLaunchKernel(const void*, Sides grid, Sides block, void**, size_t shared_bytes, void* stream) {
  return launch(LAUNCH, grid.x, grid.y, grid.z, long(block.x) * block.y * block.z, shared_bytes, stream);
}
RUNTIME __cudaLaunchKernel(const void* kernel, Sides grid, Sides block, void** arguments, size_t shared_bytes, void* stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}
RUNTIME cudaLaunchKernelExC(const cudaLaunchConfig_t* shape, const void*, void**) {
  const auto grid = shape->gridDim, block = shape->blockDim;
  return launch(LAUNCH, grid.x, grid.y, grid.z, long(block.x) * block.y * block.z, shape->dynamicSmemBytes, shape->stream);
}
RUNTIME cudaFuncGetAttributes(cudaFuncAttributes* found, const void*) {
  *found = {};
  found->maxThreadsPerBlock = 1024;
  found->numRegs = 32;
  found->maxDynamicSharedSizeBytes = 48 << 10;
  found->binaryVersion = found->ptxVersion = 10 * MAJOR + MINOR;
  return 0;
}
RUNTIME cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  return *blocks = 4, 0;
}

// ---- The driver, which Triton calls ----

DRIVER cuDriverGetVersion(int* version) { return *version = VERSION, CUDA_SUCCESS; }
DRIVER cuDeviceGetCount(int* count) { return *count = card_count(), CUDA_SUCCESS; }
DRIVER cuDeviceGet(CUdevice* card, int number) { return *card = number, CUDA_SUCCESS; }
DRIVER cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) { return *value = attribute(which), CUDA_SUCCESS; }
DRIVER cuCtxGetDevice(CUdevice* card) { return *card = current_card, CUDA_SUCCESS; }
DRIVER cuCtxGetCurrent(CUcontext* context) { return *context = CUcontext(0x100L + current_card), CUDA_SUCCESS; }
DRIVER cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice card) { return *context = CUcontext(0x100L + card), CUDA_SUCCESS; }
DRIVER cuDevicePrimaryCtxGetState(CUdevice card, unsigned* flags, int* is_active) {
  return *flags = 0, *is_active = used_cards >> card & 1, CUDA_SUCCESS;
}
DRIVER cuGetErrorString(CUresult, const char** text) { return *text = cudaGetErrorString(0), CUDA_SUCCESS; }
DRIVER cuModuleLoad(CUmodule* module, const char*) { return *module = CUmodule(new_handle()), CUDA_SUCCESS; }
DRIVER cuModuleLoadData(CUmodule* module, const void*) { return *module = CUmodule(new_handle()), CUDA_SUCCESS; }
DRIVER cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) { return *function = CUfunction(module), CUDA_SUCCESS; }
DRIVER cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
  return CUDA_SUCCESS;
}
// Triton asks this of every tensor that it passes to a kernel.
DRIVER cuPointerGetAttribute(void* found, CUpointer_attribute, CUdeviceptr address) {
  const int place = place_of(reinterpret_cast<void*>(address));
  if (place == PAGEABLE) return CUDA_ERROR_INVALID_VALUE;
  if (place != current_card) fault("a kernel is handed memory that is not on its card");
  return *static_cast<CUdeviceptr*>(found) = address, CUDA_SUCCESS;
}
DRIVER cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y,
                      unsigned block_z, unsigned shared_bytes, CUstream stream, void**, void**) {
  if (card_of(function) != current_card) fault("a kernel that was loaded on another card");
  return CUresult(launch(TRITON_LAUNCH, x, y, z, long(block_x) * block_y * block_z, shared_bytes, stream));
}
DRIVER cuLaunchKernelEx(const CUlaunchConfig* shape, CUfunction function, void**, void**) {
  return cuLaunchKernel(function, shape->gridDimX, shape->gridDimY, shape->gridDimZ, shape->blockDimX, shape->blockDimY,
                        shape->blockDimZ, shape->sharedMemBytes, shape->hStream, nullptr, nullptr);
}

// ---- cuBLAS and cuDNN ----

#define MAKES_A_HANDLE(name) RUNTIME name(void** handle) { return *handle = new_handle(), 0; }
MAKES_A_HANDLE(cublasCreate_v2)
MAKES_A_HANDLE(cublasLtCreate)
MAKES_A_HANDLE(cublasLtMatmulDescCreate)
MAKES_A_HANDLE(cublasLtMatmulPreferenceCreate)
MAKES_A_HANDLE(cublasLtMatrixLayoutCreate)
MAKES_A_HANDLE(cudnnCreate)
MAKES_A_HANDLE(cudnnCreateTensorDescriptor)
MAKES_A_HANDLE(cudnnCreateFilterDescriptor)
MAKES_A_HANDLE(cudnnCreateConvolutionDescriptor)

#define LAUNCHES(name) RUNTIME name() { return ++counts[LAUNCH], 0; }
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasLtMatmul)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasSgemmStridedBatched)
LAUNCHES(cudnnBackendExecute)
LAUNCHES(cudnnBatchNormalizationBackwardEx)
LAUNCHES(cudnnBatchNormalizationForwardInference)
LAUNCHES(cudnnBatchNormalizationForwardTrainingEx)

RUNTIME cublasGetMathMode(void*, int* mode) { return *mode = 0, 0; }
RUNTIME cublasGetPointerMode_v2(void*, int* mode) { return *mode = 0, 0; }
RUNTIME cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void* first, int* count) {
  constexpr size_t RESULT_BYTES = 96;  // of cublasLtMatmulHeuristicResult_t
  return memset(first, 0, RESULT_BYTES), *count = 1, 0;
}

// cuDNN offers one engine for any convolution, and none of its work needs memory of its own.
RUNTIME cudnnBackendCreateDescriptor(int, void** descriptor) { return *descriptor = new_handle(), 0; }
RUNTIME cudnnBackendGetAttribute(void*, int name, int type, long wanted, long* count, void* values) {
  constexpr int ENGINES_FOUND = 202, INT64 = 3, DESCRIPTOR = 15;  // as cudnn_graph.h numbers them
  if (count) *count = name == ENGINES_FOUND || type == INT64 || (type == DESCRIPTOR && wanted == 1);
  if (values && wanted && type == INT64) *static_cast<long*>(values) = 0;
  return 0;
}
RUNTIME cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(void*, int, int, void*, void*, void*, void*, void*, size_t* bytes) {
  return *bytes = 0, 0;
}
RUNTIME cudnnGetBatchNormalizationBackwardExWorkspaceSize(void*, int, int, void*, void*, void*, void*, void*, void*, void*, size_t* bytes) {
  return *bytes = 0, 0;
}
RUNTIME cudnnGetBatchNormalizationTrainingExReserveSpaceSize(void*, int, int, void*, void*, size_t* bytes) { return *bytes = 0, 0; }
