/* The log of calls: one file for each process, in the folder that FAKE_LOG names. */
#include "stand_in.h"
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <unistd.h>

static int log_file = -1;

static void open_log(void) {
    if (!getenv("FAKE_LOG")) return;
    char path[4096];
    const char *rank = getenv("RANK") ? getenv("RANK") : "none";
    snprintf(path, sizeof path, "%s/rank-%s.%d.calls", getenv("FAKE_LOG"), rank, getpid());
    log_file = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
}

void log_call(const char *name, const char *format, ...) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_log);
    if (log_file < 0) return;
    char details[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(details, sizeof details, format, arguments);
    va_end(arguments);
    dprintf(log_file, "%s%s\n", name, details);
}

int setting(const char *name) { return getenv(name) ? atoi(getenv(name)) : 0; }

void *new_handle(void) { return calloc(1, 64); }
