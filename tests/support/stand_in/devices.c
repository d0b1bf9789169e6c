/* The GPUs of FAKE_GPUS, to the driver's API and the runtime's. All have an H100's cores.
 *   FAKE_CUINIT_ERROR  what cuInit returns */
#include "stand_in.h"
#include <driver_types.h>

enum { CORES = 132, FIRST_BUS = 0x10, HELD_BY_DRIVER = 840 * MIB };
Gpu gpus[MAX_GPUS];
static int count = -1;
static __thread Gpu *current;

Gpu *current_gpu(void) { return current ? current : gpus; }

static int read_gpus(Gpu *all) {
    char *rest = strdup(getenv("FAKE_GPUS"));
    int found = 0;
    for (char *text; (text = strsep(&rest, ";")) && *text; found++) {
        Gpu *gpu = &all[found];
        size_t gib;
        sscanf(text, "%95[^:]:%d.%d:%zu", gpu->name, &gpu->major, &gpu->minor, &gib);
        gpu->index = found;
        gpu->bytes = (gib << 30) - HELD_BY_DRIVER;
    }
    return found;
}

/* As in CUDA, the list of visible GPUs ends at its first invalid entry. */
static int find_visible(void) {
    if (!getenv("CUDA_VISIBLE_DEVICES")) return read_gpus(gpus);
    Gpu all[MAX_GPUS] = {0};
    int present = read_gpus(all), found = 0;
    char *rest = strdup(getenv("CUDA_VISIBLE_DEVICES"));
    for (char *entry; (entry = strsep(&rest, ","));) {
        int index = -1;
        if (sscanf(entry, "GPU-a%1d", &index) != 1) sscanf(entry, "%d", &index);
        if (index < 0 || index >= present) break;
        gpus[found++] = all[index];
    }
    return found;
}

CUresult cuInit(unsigned flags) {
    if (setting("FAKE_CUINIT_ERROR")) return setting("FAKE_CUINIT_ERROR");
    if (count < 0) count = find_visible();
    return count ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int *version) { *version = 13000; return 0; }
CUresult cuGetErrorName(CUresult error, const char **text) { *text = "STAND_IN_ERROR"; return 0; }
CUresult cuGetErrorString(CUresult error, const char **text) { *text = "stand-in error"; return 0; }
CUresult cuDeviceGetCount(int *out) { *out = count; return 0; }
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) { *bytes = gpus[device].bytes; return 0; }
CUresult cuDeviceCanAccessPeer(int *can, CUdevice a, CUdevice b) { *can = 1; return 0; }

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = ordinal;
    return ordinal < count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char *text, int size, CUdevice device) {
    snprintf(text, size, "%s", gpus[device].name);
    return 0;
}

/* The one that nvml.c spells out. */
CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    memcpy(uuid, "\xa0\x00\xbe\xef\x00\x00\x11\x11\x22\x22\x33\x33\x44\x44\x55\x55", sizeof *uuid);
    uuid->bytes[0] += gpus[device].index;
    return 0;
}
CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) { return cuDeviceGetUuid(uuid, device); }

CUresult cuDeviceGetPCIBusId(char *text, int size, CUdevice device) {
    snprintf(text, size, "0000:%02X:00.0", FIRST_BUS + gpus[device].index);
    return 0;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
#define IS(name, number) case CU_DEVICE_ATTRIBUTE_##name: *value = number; return 0
    switch (attribute) {
        IS(COMPUTE_CAPABILITY_MAJOR, gpus[device].major);
        IS(COMPUTE_CAPABILITY_MINOR, gpus[device].minor);
        IS(PCI_BUS_ID, FIRST_BUS + gpus[device].index);
        IS(MULTIPROCESSOR_COUNT, CORES);
        IS(CLOCK_RATE, 1980000);
        IS(MEMORY_CLOCK_RATE, 2619000);
        IS(GLOBAL_MEMORY_BUS_WIDTH, 5120);
        IS(L2_CACHE_SIZE, 50 * MIB);
        IS(WARP_SIZE, 32);
        IS(MAX_THREADS_PER_BLOCK, 1024);
        IS(MAX_THREADS_PER_MULTIPROCESSOR, 2048);
        IS(MAX_BLOCKS_PER_MULTIPROCESSOR, 32);
        IS(MAX_BLOCK_DIM_X, 1024);
        IS(MAX_BLOCK_DIM_Y, 1024);
        IS(MAX_BLOCK_DIM_Z, 64);
        IS(MAX_GRID_DIM_X, INT32_MAX);
        IS(MAX_GRID_DIM_Y, UINT16_MAX);
        IS(MAX_GRID_DIM_Z, UINT16_MAX);
        IS(MAX_SHARED_MEMORY_PER_BLOCK, 48 * KIB);
        IS(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 227 * KIB);
        IS(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 228 * KIB);
        IS(RESERVED_SHARED_MEMORY_PER_BLOCK, KIB);
        IS(MAX_REGISTERS_PER_BLOCK, 65536);
        IS(MAX_REGISTERS_PER_MULTIPROCESSOR, 65536);
        IS(ASYNC_ENGINE_COUNT, 3);
        IS(ECC_ENABLED, 1);
        IS(UNIFIED_ADDRESSING, 1);
        IS(MEMORY_POOLS_SUPPORTED, 1);
        IS(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1);
        IS(GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, 1);
        IS(HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, 1);
        default: LOG("unknown %d", attribute); *value = 0; return 0;
    }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    LOG("%d", gpus[device].index);
    *context = (CUcontext)&gpus[device];
    return 0;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    *flags = *active = 0;
    return 0;
}

CUresult cuCtxSetCurrent(CUcontext context) { current = (Gpu *)context; return 0; }
CUresult cuCtxGetCurrent(CUcontext *context) { *context = (CUcontext)current; return 0; }
CUresult cuCtxGetDevice(CUdevice *device) { *device = current_gpu() - gpus; return 0; }
CUresult cuCtxGetStreamPriorityRange(int *low, int *high) { *low = 0, *high = -5; return 0; }

/* NVIDIA's real libraries, each of which holds a runtime of its own, get no further than these. */
CUresult cuGetExportTable(const void **table, const CUuuid *id) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
    LOG("%s", name);
    *function = NULL;
    return CUDA_ERROR_NOT_FOUND;
}

int cudaRuntimeGetVersion(int *version) { *version = 12090; return 0; }
int cudaDriverGetVersion(int *version) { return cuDriverGetVersion(version); }
int cudaGetDevice(int *device) { return cuCtxGetDevice(device); }
int cudaSetDevice(int device) { current = &gpus[device]; return 0; }
int cudaDeviceGetAttribute(int *out, int key, int gpu) { return cuDeviceGetAttribute(out, key, gpu); }
int cudaGetLastError(void) { return 0; }
const char *cudaGetErrorString(int error) { return "stand-in error"; }
const char *cudaGetErrorName(int error) { return "STAND_IN_ERROR"; }

int cudaGetDeviceCount(int *out) {
    CUresult error = cuInit(0);
    *out = error ? 0 : count;
    return error;
}

int cudaGetDeviceProperties_v2(struct cudaDeviceProp *properties, int device) {
    Gpu *gpu = &gpus[device];
    *properties = (struct cudaDeviceProp){
        .major = gpu->major, .minor = gpu->minor, .multiProcessorCount = CORES};
    strcpy(properties->name, gpu->name);
    return 0;
}
