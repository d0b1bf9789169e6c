/* What the parts of the stand-in driver share. __init__.py says what it is for. */
#define _GNU_SOURCE
#include <cuda.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_GPUS = 16, KIB = 1 << 10, MIB = 1 << 20 };

/* A CUcontext is a pointer to one of these. `index` is NVML's, whichever GPUs are visible. */
typedef struct {
    char name[96];
    int major, minor, index;
    size_t bytes, used;
} Gpu;

extern Gpu gpus[MAX_GPUS];
Gpu *current_gpu(void);

/* Log a call, with details in the manner of printf. */
void log_call(const char *name, const char *format, ...);
#define LOG(...) log_call(__func__, " " __VA_ARGS__)

/* The whole number in an environment variable, or 0. */
int setting(const char *name);

/* A new opaque object, filled with zeros. Nothing frees it. */
void *new_handle(void);

/* Device memory that is not charged to a GPU. */
CUresult reserve(void *address, size_t bytes, int on_host);

/* Large copies are skipped, so that a model of many GiB touches no memory. */
void copy_if_small(void *to, const void *from, size_t bytes);

/* Put one piece of work on a stream. True if a graph has captured it, so that it does not run. */
int captured(void *stream);
#define HOW(stream) (captured(stream) ? "captured" : "direct")
