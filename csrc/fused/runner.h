/* Fused operators, groups, users' collective kernels, dispatch and combine are requests whose
 * `steps` function turns them into calls. It runs in the request's turn, on either engine, through
 * this table. */
#pragma once

#include "comm/comm.h"
#include "kernels/args/norm.h"
#include "select/kernel_table.h"
#include "select/tiling.h"

typedef struct mscc_runner {
    const mscc_comm *comm;
    const mscc_select_context *context;
    uint32_t resident_teams; /* the most that are of use to a kernel that waits for nobody */
    void *engine;

    /* A built-in algorithm's. Tuning tables and NVLS, which may change the bits, do not apply. */
    mscc_status (*collective)(void *engine, const mscc_request *request);
    /* `more` is the kernel's second argument. */
    mscc_status (*launch)(void *engine, mscc_kernel kernel, mscc_call *call, void *more);
    /* For a kernel that waits for nobody, whose argument is `step`. */
    mscc_status (*launch_locally)(void *engine, mscc_kernel kernel, uint32_t teams, void *step);
    mscc_status (*launch_users)(void *engine, const mscc_collective_kernel *kernel,
                                mscc_collective_handle *handle, void **arguments);

    /* Memory for the steps in between. */
    mscc_status (*allocate)(void *engine, size_t bytes, void **memory);
    void (*free)(void *engine, void *memory);
} mscc_runner;

/* An all-reduce of `count` elements, or a reduce-scatter, all-gather or all-to-all of blocks of
 * that many, with the signature of `whole`. */
mscc_request mscc_step_request(const mscc_comm *comm, const mscc_request *whole,
                               mscc_operation operation, mscc_dtype dtype, const void *input,
                               void *output, uint64_t count);

/* A call in which each rank reads the routes of a sum's request from all ranks, with `algo`. */
void mscc_describe_reading(const mscc_select_context *context, const mscc_request *sum,
                           mscc_algo algo, mscc_call *call);

/* Gives a SIMPLE one at most `most_teams` teams, and tiles of at most `most_rows` whole rows. */
void mscc_cut_rows(uint64_t row_bytes, uint64_t most_rows, uint32_t most_teams, mscc_call *call);
