/* What the native tests share. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include "mscc.h"

#define CHECK(condition)                                                                      \
    do {                                                                                      \
        if (!(condition)) {                                                                   \
            fprintf(stderr, "%s:%d: %s does not hold (%s)\n", __FILE__, __LINE__, #condition, \
                    mscc_last_error());                                                       \
            _Exit(1);                                                                         \
        }                                                                                     \
    } while (0)

#define OK(call) CHECK((call) == MSCC_OK)

/* SplitMix64. */
static inline uint64_t next_random(uint64_t *state) {
    uint64_t z = *state += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
}

static inline uint32_t below(uint64_t *state, uint32_t limit) {
    return (uint32_t)(next_random(state) % limit);
}

static inline uint64_t number_argument(char **argv, int index) {
    return strtoull(argv[index], NULL, 10);
}

/* Runs `body` on `count` threads, each with its index as the argument, and waits for all. */
static inline void on_threads(int count, void *(*body)(void *)) {
    pthread_t threads[128];
    for (intptr_t i = 0; i < count; i++) CHECK(!pthread_create(&threads[i], NULL, body, (void *)i));
    for (int i = 0; i < count; i++) pthread_join(threads[i], NULL);
}
