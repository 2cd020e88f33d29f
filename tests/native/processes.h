/* For ranks that must be processes: to exit, or to have a job or a service thread each. */
#pragma once

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

/* Zeroed, and shared with the processes that start later. */
static inline void *shared_memory(size_t bytes) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

/* Runs `body` in `count` processes, and waits for all. They exit without cleaning up. */
static inline void in_processes(int count, void (*body)(int rank)) {
    for (int rank = 0; rank < count; rank++) {
        if (fork() != 0) continue;
        alarm(60);
        body(rank);
        _Exit(0);
    }
    for (int status = 0; wait(&status) > 0;) CHECK(status == 0);
}
