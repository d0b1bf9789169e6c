/* Device memory is host memory that is mapped, and touched only by small copies.
 *   FAKE_SCALAR  what every download of four bytes reads, as a float; unset: 2.5 */
#include "stand_in.h"
#include <sys/mman.h>

enum { PAGE = 2 * MIB, SMALL = 32 * MIB, HELD_BY_CONTEXT = 520 * MIB, MAX_BLOCKS = 1 << 16 };
enum { SMALLEST_TABLE = 65, LARGEST_TABLE = 4 * KIB };

typedef struct {
    char *start;
    size_t bytes;
    Gpu *gpu;
    int on_host;
} Block;

static Block blocks[MAX_BLOCKS];
static int block_count;

CUresult reserve(void *address, size_t bytes, int on_host) {
    int sparse = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *start = mmap(NULL, bytes + PAGE, PROT_READ | PROT_WRITE, sparse, -1, 0);
    int index = __atomic_fetch_add(&block_count, 1, __ATOMIC_RELAXED);
    if (start == MAP_FAILED || index >= MAX_BLOCKS) return CUDA_ERROR_OUT_OF_MEMORY;
    start += -(uintptr_t)start % PAGE;
    madvise(start, bytes, MADV_NOHUGEPAGE);
    madvise(start, bytes, MADV_DONTDUMP);
    blocks[index] = (Block){start, bytes, current_gpu(), on_host};
    *(char **)address = start;
    return 0;
}

static Block *block_at(CUdeviceptr address) {
    for (Block *block = blocks; block < blocks + block_count; block++)
        if (address - (CUdeviceptr)block->start < block->bytes) return block;
    return NULL;
}

static CUresult release(CUdeviceptr address) {
    Block *block = block_at(address);
    if (!block) return 0;
    size_t bytes = block->bytes;
    block->bytes = 0;
    munmap(block->start, bytes);
    return 0;
}

static CUresult charge(long bytes) {
    Gpu *gpu = current_gpu();
    if (gpu->used + bytes > gpu->bytes) return CUDA_ERROR_OUT_OF_MEMORY;
    gpu->used += bytes;
    return 0;
}

CUresult cuMemGetInfo(size_t *free, size_t *total) {
    *total = current_gpu()->bytes;
    *free = *total - current_gpu()->used - HELD_BY_CONTEXT;
    return 0;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    LOG("%zu", bytes);
    CUresult error = charge(bytes);
    return error ? error : reserve(address, bytes, 0);
}

CUresult cuMemFree(CUdeviceptr address) {
    if (block_at(address)) charge(-block_at(address)->bytes);
    return release(address);
}

CUresult cuMemHostAlloc(void **out, size_t bytes, unsigned flags) { return reserve(out, bytes, 1); }
CUresult cuMemFreeHost(void *address) { return release((CUdeviceptr)address); }

/* Virtual memory: an address range is mapped when it is reserved, and a handle is only a charge. */
CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags flags) {
    *bytes = PAGE;
    return 0;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t bytes, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
    return reserve(address, bytes, 0);
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) { return release(address); }

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
    LOG("%zu", bytes);
    size_t *charged = new_handle();
    *charged = bytes;
    *handle = (uintptr_t)charged;
    return charge(bytes);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    size_t *charged = (size_t *)handle;
    if (!charged) return 0;
    charge(-*charged);
    *charged = 0;
    return 0;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
    *handle = (uintptr_t)new_handle();
    return 0;
}

CUresult cuMemGetAddressRange(CUdeviceptr *start, size_t *bytes, CUdeviceptr address) {
    Block *block = block_at(address);
    if (!block) return CUDA_ERROR_NOT_FOUND;
    if (start) *start = (CUdeviceptr)block->start;
    if (bytes) *bytes = block->bytes;
    return 0;
}

CUresult cuPointerGetAttribute(void *out, CUpointer_attribute attribute, CUdeviceptr address) {
    Block *block = block_at(address);
    if (!block) return CUDA_ERROR_INVALID_VALUE;
    switch (attribute) {
        case CU_POINTER_ATTRIBUTE_CONTEXT: *(Gpu **)out = block->gpu; return 0;
        case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)out = block->gpu - gpus; return 0;
        case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: *(char **)out = block->start; return 0;
        case CU_POINTER_ATTRIBUTE_RANGE_SIZE: *(size_t *)out = block->bytes; return 0;
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
            *(int *)out = block->on_host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
            return 0;
        default: return CUDA_ERROR_INVALID_VALUE;
    }
}

void copy_if_small(void *to, const void *from, size_t bytes) {
    if (bytes <= SMALL) memmove(to, from, bytes);
}

static CUresult copy_on(CUstream stream, CUdeviceptr to, CUdeviceptr from, size_t bytes) {
    if (!captured(stream)) copy_if_small((void *)to, (void *)from, bytes);
    return 0;
}

/* No kernel has written what is downloaded. A loss that is NaN by chance would end the training,
 * and so would garbage in a checkpoint's table of the leaves that are not finite. */
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
    static const char zeros[LARGEST_TABLE];
    float scalar = getenv("FAKE_SCALAR") ? atof(getenv("FAKE_SCALAR")) : 2.5;
    LOG("%zu", bytes);
    if (bytes == sizeof scalar) from = (CUdeviceptr)&scalar;
    if (bytes >= SMALLEST_TABLE && bytes <= LARGEST_TABLE) from = (CUdeviceptr)zeros;
    return copy_on(stream, (CUdeviceptr)to, from, bytes);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
    LOG("%zu", bytes);
    return copy_on(stream, to, (CUdeviceptr)from, bytes);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return copy_on(stream, to, from, bytes);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return copy_on(stream, to, from, bytes);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext target, CUdeviceptr from, CUcontext source,
                           size_t bytes, CUstream stream) {
    return copy_on(stream, to, from, bytes);
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t bytes) {
    return copy_on(NULL, to, (CUdeviceptr)from, bytes);
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t bytes) {
    return copy_on(NULL, (CUdeviceptr)to, from, bytes);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream stream) {
    if (!captured(stream) && count <= SMALL) memset((void *)to, value, count);
    return 0;
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
    if (captured(stream) || count * sizeof value > SMALL) return 0;
    for (size_t i = 0; i < count; i++) ((unsigned *)to)[i] = value;
    return 0;
}
