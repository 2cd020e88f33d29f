/* usage: driver_switch RANKS
 * Multicast's set-up, each of its failures, and the all-reduces on it, against a stand-in. */
#include <string.h>
#include <unistd.h>

#include "check.h"
#include "mscc_device.h"
#include "stand_in.h"

enum { BUFFER_BYTES = 4 << 20 };

static int world;
static mscc_unique_id id;
static pthread_barrier_t barrier;
static const int everyone[] = {0, 1, 2, 3, 4, 5, 6, 7};
static void (*scenario)(mscc_comm *comm, int rank, char *buffer);
static const char *expected;

static bool says(mscc_status status, mscc_status wanted, const char *text) {
    return status == wanted && strstr(mscc_last_error(), text);
}

static void *run_rank(void *argument) {
    const int rank = (int)(intptr_t)argument;
    const mscc_comm_options options = {.struct_size = sizeof options,
                                       .rank = rank,
                                       .world_size = world,
                                       .id = &id,
                                       .timeout_ms = 60000};
    mscc_comm *comm = NULL;
    void *buffer = NULL;
    CUcontext users = NULL, after = NULL;
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
    cuInit(0);
    cuDevicePrimaryCtxRetain(&users, 7);
    cuCtxSetCurrent(users);
    OK(mscc_comm_create(&options, &comm));
    OK(mscc_alloc(rank, BUFFER_BYTES, &buffer));
    scenario(comm, rank, buffer);
    pthread_barrier_wait(&barrier);
    mscc_comm_destroy(comm);
    OK(mscc_free(buffer));
    cuCtxGetCurrent(&after);
    cuThreadExchangeStreamCaptureMode(&mode);
    CHECK(after == users && mode == CU_STREAM_CAPTURE_MODE_GLOBAL);
    return NULL;
}

static void play(void (*body)(mscc_comm *, int, char *), const char *message) {
    scenario = body;
    expected = message;
    OK(mscc_unique_id_create(&id));
    on_threads(world, run_rank);
    for (int i = 0; i < 500 && counts.ranges != 0; i++) usleep(10000); /* peers' mappings go last */
    CHECK(counts.handles == 0 && counts.ranges == 0 && counts.bindings == 0);
    memset(&quirks, 0, sizeof quirks);
}

/* ---- All-reduces ----------------------------------------------------------------------------- */

static const mscc_algorithm *named(const char *form) {
    const mscc_algorithm *algorithm = NULL;
    for (size_t i = 0; (algorithm = mscc_algorithm_at(i)); i++) {
        if (strncmp(algorithm->name, "default_allreduce_", 18) == 0 &&
            strcmp(algorithm->name + 18, form) == 0) {
            break;
        }
    }
    CHECK(algorithm != NULL);
    return algorithm;
}

static uint32_t bits_for(mscc_dtype dtype, float value) {
    return dtype == MSCC_FLOAT32   ? mscc_bits_of(value)
           : dtype == MSCC_FLOAT16 ? mscc_narrow_FLOAT16(value)
                                   : mscc_narrow_BFLOAT16(value);
}

/* Checks every element, and the byte after the last. */
static mscc_status add_up(mscc_comm *comm, const char *form, char *input, char *output,
                          size_t count, mscc_dtype dtype) {
    const int rank = mscc_comm_rank(comm);
    const size_t size = dtype == MSCC_FLOAT32 ? 4 : 2;
    const mscc_call_options options = {.struct_size = sizeof options,
                                       .engine = MSCC_CUDA,
                                       .device = rank,
                                       .algorithm = named(form)};
    for (size_t i = 0; i < count; i++) {
        const uint32_t bits = bits_for(dtype, (float)((i + count) % 23 + rank));
        memcpy(input + i * size, &bits, size);
    }
    output[count * size] = 77;
    mscc_status status = mscc_all_reduce(comm, input, output, count, dtype, MSCC_SUM, &options);
    if (status == MSCC_OK) status = mscc_comm_drain(comm, -1);
    for (size_t i = 0; status == MSCC_OK && i < count; i++) {
        const size_t sum = (i + count) % 23 * world + (size_t)(world * (world - 1) / 2);
        const uint32_t bits = bits_for(dtype, (float)sum);
        CHECK(memcmp(output + i * size, &bits, size) == 0);
    }
    CHECK(output[count * size] == 77);
    return status;
}

static mscc_switch_binding *bind(mscc_comm *comm, int rank, char *buffer) {
    mscc_switch_binding *binding = NULL;
    mscc_switch_channel channel;
    OK(mscc_switch_bind(comm, everyone, world, rank, buffer, BUFFER_BYTES, &binding, &channel));
    CHECK(channel.local.data == buffer && channel.local.bytes == BUFFER_BYTES);
    return binding;
}

static void all_forms_add_up(mscc_comm *comm, int rank, char *buffer) {
    static const char *const forms[] = {"nvls_packet", "nvls_with_copy", "nvls_zero_copy", "packet",
                                        "staged"};
    static const uint32_t limits[] = {3, 100, 20000, 300000};
    mscc_switch_binding *binding = bind(comm, rank, buffer);
    uint64_t shared = 1, own = 2 + (uint64_t)rank;
    for (int call = 0; call < 60; call++) {
        const char *form = forms[call < 45 ? call % 3 + call % 2 * 2 : 0];
        const bool whole = strstr(form, "zero_copy");
        const mscc_dtype dtype = (mscc_dtype)(MSCC_FLOAT16 + below(&shared, 3));
        const size_t count = below(&shared, limits[below(&shared, 4)]) & (whole ? ~7u : ~0u);
        char *input =
            buffer + (whole ? 16 * (size_t)below(&shared, 9) : 4 * (size_t)below(&own, 9));
        char *output = below(&shared, 2) ? input : buffer + BUFFER_BYTES / 2;
        OK(mscc_algorithm_check(named(form), rank));
        OK(add_up(comm, form, input, output, count, dtype));
    }
    OK(add_up(comm, "nvls_with_copy", buffer, buffer, BUFFER_BYTES / 4 - 1, MSCC_FLOAT32));
    CHECK(says(add_up(comm, "nvls_zero_copy", buffer, buffer, 3, MSCC_FLOAT32), MSCC_ERR_ARGUMENT,
               "use default_allreduce_nvls_with_copy"));
    pthread_barrier_wait(&barrier);
    mscc_switch_unbind(binding);
    CHECK(says(add_up(comm, "nvls_zero_copy", buffer, buffer, 4, MSCC_FLOAT32), MSCC_ERR_ARGUMENT,
               "all ranks have bound"));
}

static void offsets_differ(mscc_comm *comm, int rank, char *buffer) {
    mscc_switch_binding *binding = bind(comm, rank, buffer);
    char *at = buffer + (rank == 1 ? 16 : 0);
    CHECK(says(add_up(comm, "nvls_zero_copy", at, at, 64, MSCC_FLOAT32), MSCC_ERR_MISMATCH,
               "not at the same offsets"));
    pthread_barrier_wait(&barrier);
    mscc_switch_unbind(binding);
}

static void algorithms_differ(mscc_comm *comm, int rank, char *buffer) {
    OK(add_up(comm, "nvls_packet", buffer, buffer, 64, MSCC_FLOAT32));
    pthread_barrier_wait(&barrier);
    const char *form = rank == 0 ? "nvls_packet" : "nvls_with_copy";
    CHECK(says(add_up(comm, form, buffer, buffer, 64, MSCC_FLOAT32), MSCC_ERR_MISMATCH,
               "algorithm=nvls_with_copy"));
}

/* ---- Set-up ---------------------------------------------------------------------------------- */

static void two_ranks_use_a_channel(mscc_comm *comm, int rank, char *buffer) {
    const int pair[] = {world - 1, 0};
    mscc_switch_binding *binding = NULL;
    mscc_switch_channel channel;
    float *numbers = (float *)buffer;
    numbers[0] = (float)(rank + 1);
    if (rank == pair[0] || rank == pair[1])
        OK(mscc_switch_bind(comm, pair, 2, rank, buffer, 100, &binding, &channel));
    if (rank == 0) mscc_switch_store(&channel, 16, mscc_switch_sum(&channel, 0, MSCC_FLOAT32));
    pthread_barrier_wait(&barrier);
    CHECK(numbers[4] == (binding ? (float)(world + 1) : 0));
    mscc_switch_unbind(binding);
}

static void binding_is_refused(mscc_comm *comm, int rank, char *buffer) {
    mscc_switch_binding *binding = NULL;
    mscc_switch_channel channel;
    const bool is_odd = rank == 1;
    char *data = buffer + (is_odd && strstr(expected, "start of") ? 256 : 0);
    const size_t bytes = is_odd && strstr(expected, "binds") ? 512 : 256;
    CHECK(says(mscc_switch_bind(comm, everyone, world, rank, data, bytes, &binding, &channel),
               MSCC_ERR_UNSUPPORTED, expected));
    OK(mscc_barrier(comm, NULL));
}

/* The same on all ranks, twice over, and the group goes on. */
static void algorithm_is_refused(mscc_comm *comm, int rank, char *buffer) {
    for (int i = 0; i < 2; i++) {
        CHECK(says(add_up(comm, "nvls_with_copy", buffer, buffer, 64, MSCC_FLOAT32),
                   MSCC_ERR_UNSUPPORTED, expected));
        CHECK(strstr(mscc_last_error(), "use default_allreduce_fullmesh instead"));
    }
    if (quirks.lacks_multicast)
        CHECK((mscc_algorithm_check(named("nvls_packet"), rank) == MSCC_OK) ==
              (rank != quirks.gpu));
    OK(add_up(comm, "fullmesh", buffer, buffer, 64, MSCC_FLOAT32));
}

/* Each call that a binding makes of each function, after those for the buffer, which
 * all eight GPUs get access to. */
static void fail_each_driver_call(void) {
    static const struct {
        const char *function;
        int gpu, first, last;
    } calls[] = {
        {"cuMemCreate", 1, 2, 2},
        {"cuMulticastGetGranularity", 1, 1, 5},
        {"cuMulticastCreate", 0, 1, 3},
        {"cuMemExportToShareableHandle", 0, 2, 4},
        {"cuMulticastAddDevice", 1, 1, 2},
        {"cuMemImportFromShareableHandle", 1, 1, 2},
        {"cuMulticastBindAddr", 1, 1, 2},
        {"cuMemAddressReserve", 0, 2, 4},
        {"cuMemMap", 1, 2, 4},
        {"cuMemSetAccess", 0, 9, 11},
        {"cuLaunchKernelEx", 1, 1, 1},
    };
    for (size_t i = 0; i < sizeof calls / sizeof *calls; i++) {
        for (int nth = calls[i].first; nth <= calls[i].last; nth++) {
            quirks.function = calls[i].function;
            quirks.gpu = calls[i].gpu;
            quirks.countdown = nth;
            play(binding_is_refused, calls[i].gpu ? "rank 1 cannot use" : "rank 0 cannot use");
        }
    }
}

static void load_too_new_a_module(void) {
    void *stream = NULL;
    mscc_comm *comm = NULL;
    const mscc_comm_options options = {.struct_size = sizeof options, .world_size = 1, .id = &id};
    OK(mscc_unique_id_create(&id));
    OK(mscc_comm_create(&options, &comm));
    quirks = (stand_in_quirks){"cuModuleLoadData", 0, 1, CUDA_ERROR_UNSUPPORTED_PTX_VERSION};
    CHECK(says(mscc_comm_stream(comm, 0, &stream), MSCC_ERR_CUDA, "newer than the driver"));
    mscc_comm_destroy(comm);
    quirks = (stand_in_quirks){0};
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    world = (int)number_argument(argv, 1);
    pthread_barrier_init(&barrier, NULL, (unsigned)world);
    load_too_new_a_module();
    play(all_forms_add_up, NULL);
    CHECK(counts.switch_launches >= 40 * world);
    play(two_ranks_use_a_channel, NULL);
    play(offsets_differ, NULL);
    play(algorithms_differ, NULL);
    play(binding_is_refused, "rank 0 binds 256 bytes, but rank 1 512");
    play(binding_is_refused, "rank 1 cannot use multicast: the memory must be the start of");
    fail_each_driver_call();
    quirks.gpu = 1, quirks.lacks_multicast = true;
    play(algorithm_is_refused, "rank 1 cannot use multicast: cuda:1 has no multicast");
    quirks.gpu = 1, quirks.adds_wrongly = true;
    play(algorithm_is_refused, "its data check found");
    quirks.is_one_gpu = true;
    play(binding_is_refused, "rank 0 and rank 1 share a GPU");
    puts("passed");
}
