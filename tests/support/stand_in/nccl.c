/* NCCL. Small all-gathers really wait and exchange, through a file that the ranks share, since
 * JAX's and Orbax's barriers are made of them. The other collectives are only logged. */
#include "stand_in.h"
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MOST_INTEGER_BYTES = MIB, MOST_FLOAT_BYTES = 64, FIRST_FLOAT_TYPE = 6, SYSTEM_ERROR = 2 };
static const struct { const char *name; int bytes; } types[] = {
    {"s8", 1},  {"u8", 1},  {"s32", 4}, {"u32", 4},  {"s64", 8},  {"u64", 8},
    {"f16", 2}, {"f32", 4}, {"f64", 8}, {"bf16", 2}, {"e4m3", 1}, {"e5m2", 1},
};

/* Two sets of slots, so that a quick rank's next round does not overwrite a slow one's last. */
typedef struct {
    long arrivals;
    char slots[2][MAX_GPUS][MOST_INTEGER_BYTES];
} Shared;
typedef struct {
    int ranks, rank;
    long rounds;
    Shared *shared;
} Communicator;
typedef struct { char path[128]; } Id;

int ncclGetVersion(int *version) { *version = 23207; return 0; }
const char *ncclGetErrorString(int error) { return "stand-in error"; }
const char *ncclGetLastError(Communicator *group) { return ""; }
int ncclCommCount(Communicator *group, int *ranks) { *ranks = group->ranks; return 0; }
int ncclCommUserRank(Communicator *group, int *rank) { *rank = group->rank; return 0; }
int ncclCommGetAsyncError(Communicator *group, int *error) { *error = 0; return 0; }
int ncclMemAlloc(CUdeviceptr *address, size_t bytes) { return cuMemAlloc(address, bytes); }

/* The file has no name of its own, and so goes with the job. */
int ncclGetUniqueId(Id *id) {
    int file = memfd_create("nccl", MFD_CLOEXEC);
    snprintf(id->path, sizeof id->path, "/proc/%d/fd/%d", getpid(), file);
    return ftruncate(file, sizeof(Shared)) ? SYSTEM_ERROR : 0;
}

int ncclCommInitRankConfig(Communicator **group, int ranks, Id id, int rank, void *config) {
    LOG("%d %d", rank, ranks);
    int file = open(id.path, O_RDWR);
    Shared *shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    *group = new_handle();
    **group = (Communicator){ranks, rank, 0, shared};
    return shared == MAP_FAILED ? SYSTEM_ERROR : 0;
}

int ncclCommInitRankScalable(Communicator **group, int ranks, int rank, int id_count, Id *ids,
                             void *config) {
    return ncclCommInitRankConfig(group, ranks, ids[0], rank, config);
}

int ncclCommSplit(Communicator *whole, int color, int key, Communicator **part, void *config) {
    *part = new_handle();
    **part = (Communicator){whole->ranks, key};
    return 0;
}

#define LOG_COLLECTIVE() \
    LOG("%zu %s %d %s", count * types[type].bytes, types[type].name, group->ranks, HOW(stream))

int ncclAllReduce(void *from, void *to, size_t count, int type, int operation, Communicator *group,
                  void *stream) {
    LOG_COLLECTIVE();
    copy_if_small(to, from, count * types[type].bytes);
    return 0;
}

int ncclReduceScatter(void *from, void *to, size_t count, int type, int operation,
                      Communicator *group, void *stream) {
    LOG_COLLECTIVE();
    return 0;
}

int ncclSend(void *from, size_t count, int type, int peer, Communicator *group, void *stream) {
    LOG_COLLECTIVE();
    return 0;
}

int ncclRecv(void *to, size_t count, int type, int peer, Communicator *group, void *stream) {
    LOG_COLLECTIVE();
    return 0;
}

int ncclAllGather(void *from, char *to, size_t count, int type, Communicator *group, void *stream) {
    LOG_COLLECTIVE();
    size_t bytes = count * types[type].bytes;
    Shared *shared = group->shared;
    if (!shared || bytes > (type < FIRST_FLOAT_TYPE ? MOST_INTEGER_BYTES : MOST_FLOAT_BYTES))
        return 0;
    char(*slots)[MOST_INTEGER_BYTES] = shared->slots[group->rounds++ % 2];
    memcpy(slots[group->rank], from, bytes);
    __atomic_fetch_add(&shared->arrivals, 1, __ATOMIC_SEQ_CST);
    while (__atomic_load_n(&shared->arrivals, __ATOMIC_SEQ_CST) < group->rounds * group->ranks)
        usleep(1000);
    for (int rank = 0; rank < group->ranks; rank++) memcpy(to + rank * bytes, slots[rank], bytes);
    return 0;
}
