/* A stand-in for libnvidia-ml.so.1, described by environment variables:
 *   FAKE_GPUS        name:major.minor:GiB;...   (0 GiB: the query is not supported)
 *   FAKE_NVLINK      how many consecutive GPUs are joined; unset: none
 *   FAKE_INIT_ERROR  FAKE_DRIVER  FAKE_MIG (slices per GPU)  FAKE_BUSY (a pid)  FAKE_AFFINITY
 *   FAKE_BUSY_MIB    what that process holds; unset: not known
 *   FAKE_DRAWS       that process is a desktop's
 *   FAKE_SLOW_PCIE   a mask of the GPUs whose link has dropped to generation 1
 * Compiled with -DOLD_DRIVER, it lacks functions, as the libraries before driver 510 do. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, INVALID = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7 };
enum { FIRST_BUS = 0x10, NVLINKS = 18, NVSWITCH = 2, NVLINK_COUNT_FIELD = 91, UNSIGNED_INT = 1 };
typedef struct { unsigned id, scope; int64_t time, latency; int type, status; uint64_t value; } Field;
typedef struct { char name[96]; int major, minor, gib, index, slice; } Gpu;
static Gpu gpus[16], slices[16][8];
static unsigned count;

static int number(const char *name) { return getenv(name) ? atoi(getenv(name)) : 0; }

int nvmlInitWithFlags(unsigned flags) {
    char *list = strdup(getenv("FAKE_GPUS"));
    count = 0;
    for (char *text = strtok(list, ";"); text; text = strtok(NULL, ";"), count++) {
        Gpu *gpu = &gpus[count];
        sscanf(text, "%95[^:]:%d.%d:%d", gpu->name, &gpu->major, &gpu->minor, &gpu->gib);
        gpu->index = count;
    }
    free(list);
    return number("FAKE_INIT_ERROR");
}
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    snprintf(text, size, "%s", getenv("FAKE_DRIVER") ? getenv("FAKE_DRIVER") : "580.65.06");
    return OK;
}
int nvmlDeviceGetCount_v2(unsigned *out) { *out = count; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned i, Gpu **out) { *out = &gpus[i]; return i < count ? OK : INVALID; }
int nvmlDeviceGetName(Gpu *gpu, char *text, unsigned size) { snprintf(text, size, "%s", gpu->name); return OK; }
int nvmlDeviceGetUUID(Gpu *gpu, char *text, unsigned size) {
    snprintf(text, size, "%s-a%d0%dbeef-0000-1111-2222-333344445555", gpu->slice ? "MIG" : "GPU", gpu->index, gpu->slice);
    return OK;
}
int nvmlDeviceGetCudaComputeCapability(Gpu *gpu, int *major, int *minor) {
    *major = gpu->major, *minor = gpu->minor;
    return OK;
}
int nvmlDeviceGetMemoryInfo(Gpu *gpu, uint64_t *total_free_used) {
    total_free_used[0] = total_free_used[1] = (uint64_t)gpu->gib << 30;
    return gpu->gib ? OK : NOT_SUPPORTED;
}
int nvmlDeviceGetNvLinkState(Gpu *gpu, unsigned link, unsigned *active) {
    *active = 1;
    if (link >= NVLINKS) return INVALID;
    return number("FAKE_NVLINK") ? OK : NOT_SUPPORTED;
}
int nvmlDeviceGetP2PStatus(Gpu *a, Gpu *b, int kind, unsigned *status) {
    int group = number("FAKE_NVLINK");
    *status = group && a->index / group == b->index / group ? 0 : 5;
    return OK;
}
int nvmlDeviceGetCpuAffinity(Gpu *gpu, unsigned words, unsigned long *mask) {
    mask[0] = 1UL << gpu->index;
    return number("FAKE_AFFINITY") ? OK : NOT_SUPPORTED;
}
int nvmlDeviceGetMaxClockInfo(Gpu *gpu, int kind, unsigned *mhz) { *mhz = 1980; return OK; }
int nvmlDeviceGetCurrPcieLinkWidth(Gpu *gpu, unsigned *lanes) { *lanes = 16; return OK; }
int nvmlDeviceGetCurrPcieLinkGeneration(Gpu *gpu, unsigned *generation) {
    *generation = number("FAKE_SLOW_PCIE") >> gpu->index & 1 ? 1 : 5;
    return OK;
}
#ifndef OLD_DRIVER
int nvmlDeviceGetComputeRunningProcesses_v3(Gpu *gpu, unsigned *found, uint64_t *pid_and_bytes) {
    *found = number("FAKE_BUSY") != 0;
    if (*found && !pid_and_bytes) return TOO_SMALL;
    if (!*found) return OK;
    pid_and_bytes[0] = number("FAKE_BUSY");
    pid_and_bytes[1] = getenv("FAKE_BUSY_MIB") ? (uint64_t)number("FAKE_BUSY_MIB") << 20 : UINT64_MAX;
    return OK;
}
int nvmlDeviceGetGraphicsRunningProcesses_v3(Gpu *gpu, unsigned *found, uint64_t *pid_and_bytes) {
    return number("FAKE_DRAWS") ? nvmlDeviceGetComputeRunningProcesses_v3(gpu, found, pid_and_bytes) : NOT_SUPPORTED;
}
#endif
int nvmlDeviceGetMigMode(Gpu *gpu, unsigned *current, unsigned *pending) {
    *current = *pending = number("FAKE_MIG") != 0;
    return OK;
}
int nvmlDeviceGetMaxMigDeviceCount(Gpu *gpu, unsigned *out) { *out = 7; return OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(Gpu *gpu, unsigned i, Gpu **out) {
    *out = &slices[gpu->index][i];
    **out = *gpu;
    (*out)->slice = i + 1, (*out)->gib = 10;
    return (int)i < number("FAKE_MIG") ? OK : NOT_FOUND;
}

/* What XLA asks besides. */
int nvmlDeviceGetHandleByPciBusId_v2(const char *id, Gpu **out) {
    unsigned bus;
    if (sscanf(id, "%*x:%x", &bus) != 1) return NOT_FOUND;
    return nvmlDeviceGetHandleByIndex_v2(bus - FIRST_BUS, out);
}
int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlDeviceGetGpuFabricInfoV(Gpu *gpu, void *out) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkCapability(Gpu *gpu, unsigned link, unsigned which, unsigned *out) {
    *out = 1;
    return number("FAKE_NVLINK") ? OK : NOT_SUPPORTED;
}
int nvmlDeviceGetNvLinkRemoteDeviceType(Gpu *gpu, unsigned link, unsigned *type) {
    *type = NVSWITCH;
    return number("FAKE_NVLINK") ? OK : NOT_SUPPORTED;
}
int nvmlDeviceGetFieldValues(Gpu *gpu, int wanted, Field *fields) {
    for (Field *field = fields; field < fields + wanted; field++) {
        field->type = UNSIGNED_INT;
        field->status = field->id == NVLINK_COUNT_FIELD ? OK : NOT_SUPPORTED;
        field->value = number("FAKE_NVLINK") ? NVLINKS : 0;
    }
    return OK;
}
