/* Kernels: a function is its name, and a block is a thread. The host's primitives report each
 * access here, with MSCC_TEST_TRAFFIC. */
#include <sched.h>
#include <time.h>

#include "driver.h"
#include "kernels/entry/host.h"
#include "kernels/entry/shared_gpu.h"
#include "kernels/internode/pairs.h"
#include "kernels/internode/pipeline.h"
#include "kernels/nvls/all_reduce.h"
#include "kernels/p2p/transfers.h"
#include "kernels/plan/executor.h"

enum { MOST_BLOCKS = 64, TOP_PRIORITY = -5 };

static _Thread_local int running_on;
static _Thread_local bool reaches_through_switch;
static atomic_int running[STAND_IN_GPUS];

void mscc_test_traffic(const void *at, uint64_t bytes, bool writes) {
    if (!reaches_through_switch) count_access(running_on, at, bytes, writes, false);
}

void mscc_test_word_traffic(const void *at, bool writes) {
    if (!reaches_through_switch) count_access(running_on, at, sizeof(uint64_t), writes, true);
}

/* A GPU polls, and rings no doorbell. */
bool mscc_host_pause(uint32_t *doorbell, mscc_spin *spin) {
    (void)doorbell;
    if (spin->since == 0) spin->since = mscc_host_time_since(0);
    spin->spins < 8 ? sched_yield() : usleep(spin->spins < 64 ? 100 : 1000);
    return ++spin->spins % 16 == 0;
}

void mscc_host_ring(uint32_t *doorbell) {
    (void)doorbell;
}

int64_t mscc_host_time_since(int64_t moment) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec - moment;
}

bool is_running_kernel(int gpu) {
    return running[gpu] != 0;
}

void may_wait_for_kernels(int gpu) {
    if (!quirks.waits_for_kernels) return;
    usleep(2000); /* for a kernel that has just been launched */
    for (int each = 0; each < STAND_IN_GPUS; each++) {
        while ((gpu < 0 || each == gpu) && is_running_kernel(each)) usleep(100);
    }
}

/* ---- Modules --------------------------------------------------------------------------------- */

EXPORT(cuModuleLoadData, const void **module, const void *image) {
    MAY_FAIL;
    *module = image;
    return CUDA_SUCCESS;
}

EXPORT(cuModuleGetFunction, const char **function, CUmodule module, const char *name) {
    (void)module;
    *function = name;
    return CUDA_SUCCESS;
}

/* Of a kernel that is too old for programmatic launches. */
EXPORT(cuFuncGetAttribute, int *ptx_version) {
    *ptx_version = 80;
    return CUDA_SUCCESS;
}

EXPORT(cuOccupancyMaxActiveBlocksPerMultiprocessor, int *blocks) {
    *blocks = 2;
    return CUDA_SUCCESS;
}

EXPORT(cuCtxGetStreamPriorityRange, int *least, int *greatest) {
    if (least) *least = 0;
    *greatest = TOP_PRIORITY;
    return CUDA_SUCCESS;
}

/* ---- Launches -------------------------------------------------------------------------------- */

typedef struct kernel {
    const char *name;
    int gpu;
    uint32_t blocks;
    atomic_uint started;
    bool does_nothing;
    union {
        mscc_call call;
        mscc_plan_call plan;
        mscc_switch_call through_switch;
        mscc_batch_call batch;
        mscc_pipeline pipeline;
        mscc_pairs_call pairs;
        mscc_list_upload upload;
        uint64_t *words[2];
        struct {
            mscc_switch_channel channel;
            uint64_t offset;
        } probe;
        mscc_local_norm local_norm;
        mscc_local_moe local_moe;
    };
    union {
        mscc_norm norm;
        mscc_group_table table;
        mscc_moe moe;
    };
} kernel;

static bool is(const kernel *self, const char *part_of_name) {
    return strstr(self->name, part_of_name) != NULL;
}

static mscc_kernel_spec spec_of(const kernel *self) {
#define MSCC_KERNEL(function, protocols, ...) \
    if (strcmp(self->name, #function) == 0) return (mscc_kernel_spec){__VA_ARGS__};
#define MSCC_PLAN_KERNEL MSCC_KERNEL
#include "kernels/args/kernels.def"
#include "kernels/args/plan_kernels.def"
    if (!is(self, "switch")) return (mscc_kernel_spec)MSCC_ANY_SPEC;
    return (mscc_kernel_spec){self->call.dtype, MSCC_SWITCH_RANKS, MSCC_RAGGED};
}

static bool never_helps(void *proxy, bool may_sleep) {
    (void)proxy, (void)may_sleep;
    return false;
}

static void *run_block(void *argument) {
    kernel *self = argument;
    mscc_team_shared shared;
    mscc_team team = {&self->call, &shared, spec_of(self), self->started++};
    running_on = self->gpu;
    reaches_through_switch = is(self, "switch");
    if (is(self, "copy_word")) {
        check_access(self->gpu, self->words[0], sizeof(uint64_t));
        check_access(self->gpu, self->words[1], sizeof(uint64_t));
        *self->words[0] = *self->words[1];
    } else if (is(self, "switch_probe")) {
        require_all_bound(self->probe.channel.multicast);
        if (!self->does_nothing) mscc_probe_switch(&self->probe.channel, self->probe.offset);
    } else if (is(self, "switch")) {
        mscc_run_switch(&team, &self->through_switch);
    } else if (is(self, "transfers")) {
        mscc_batch_shared batch_shared;
        mscc_run_batch(&self->batch, &batch_shared, team.index, is(self, "net"));
    } else if (is(self, "pipeline")) {
        mscc_run_pipeline(&team, &self->pipeline, &(mscc_pipeline_shared){0});
    } else if (is(self, "pairs")) {
        mscc_run_pairs(&team, &self->pairs, &(mscc_pairs_shared){0});
    } else if (is(self, "upload")) {
        mscc_upload_list(&self->upload);
    } else if (is(self, "moe_locally")) {
        mscc_host_moe_locally(&self->local_moe, team.index);
    } else if (is(self, "moe")) {
        mscc_host_run_moe(&self->call, &self->moe, team.index);
    } else if (is(self, "norm_locally")) {
        mscc_host_norm_locally(&self->local_norm, team.index);
    } else if (is(self, "norm")) {
        mscc_host_run_norm(&self->call, &self->norm, team.index);
    } else if (is(self, "grouped")) {
        mscc_host_run_group(&self->call, &self->table, team.index);
    } else if (is(self, "plan")) {
        mscc_operand table[MSCC_TABLE_FOR(MSCC_BYTECODE_WORDS)];
        const uint32_t has = is(self, "words")    ? MSCC_HAS_WORDS
                             : is(self, "ranges") ? MSCC_HAS_RANGES
                                                  : MSCC_HAS_ALL;
        mscc_run_plan(&team, mscc_lay_out_bytecode(&self->plan, team.index, true, table), has);
    } else if (is(self, "pre_barrier")) {
        mscc_run_pre_barrier(&team);
    } else {
        mscc_run(&team, MSCC_SERVES_ALL);
    }
    return NULL;
}

static void run_kernel(void *argument) {
    kernel *self = argument;
    pthread_t threads[MOST_BLOCKS] = {0};
    running[self->gpu]++;
    for (uint32_t i = 1; i < self->blocks; i++)
        REQUIRE(pthread_create(&threads[i], NULL, run_block, self) == 0);
    run_block(self);
    for (uint32_t i = 1; i < self->blocks; i++) pthread_join(threads[i], NULL);
    running[self->gpu]--;
}

static void take_arguments(kernel *self, void **arguments) {
    if (is(self, "copy_word")) {
        for (int i = 0; i < 2; i++) self->words[i] = *(uint64_t **)arguments[i];
    } else if (is(self, "switch_probe")) {
        self->probe.channel = *(const mscc_switch_channel *)arguments[0];
        self->probe.offset = *(const uint64_t *)arguments[1];
        self->does_nothing = quirks.adds_wrongly && own_device() == quirks.gpu;
    } else if (is(self, "switch")) {
        self->through_switch = *(const mscc_switch_call *)arguments[0];
        counts.switch_launches++;
    } else if (is(self, "transfers")) {
        self->batch = *(const mscc_batch_call *)arguments[0];
        self->batch.pool.port.help = never_helps;
    } else if (is(self, "pipeline")) {
        self->pipeline = *(const mscc_pipeline *)arguments[0];
        self->pipeline.net.port.help = never_helps;
    } else if (is(self, "pairs")) {
        self->pairs = *(const mscc_pairs_call *)arguments[0];
        self->pairs.net.port.help = never_helps;
    } else if (is(self, "upload")) {
        self->upload = *(const mscc_list_upload *)arguments[0];
    } else if (is(self, "norm_locally")) {
        self->local_norm = *(const mscc_local_norm *)arguments[0];
    } else if (is(self, "moe_locally")) {
        self->local_moe = *(const mscc_local_moe *)arguments[0];
    } else {
        if (is(self, "moe")) self->moe = *(const mscc_moe *)arguments[1];
        if (is(self, "norm")) self->norm = *(const mscc_norm *)arguments[1];
        if (is(self, "grouped")) self->table = *(const mscc_group_table *)arguments[1];
        memcpy(&self->call, arguments[0], is(self, "plan") ? sizeof self->plan : sizeof self->call);
    }
}

/* A pre-barrier kernel and the call that it goes before have the top priority, and others their
 * stream's. All are in the remote domain. */
static void check_attributes(const CUlaunchConfig *config, const kernel *self) {
    static _Thread_local bool follows_pre_barrier;
    int priority = 0, domain = CU_LAUNCH_MEM_SYNC_DOMAIN_DEFAULT;
    for (const CUlaunchAttribute *each = config->attrs; each < config->attrs + config->numAttrs;
         each++) {
        if (each->id == CU_LAUNCH_ATTRIBUTE_PRIORITY) priority = each->value.priority;
        if (each->id == CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN) domain = each->value.memSyncDomain;
    }
    REQUIRE(priority == (is(self, "pre_barrier") || follows_pre_barrier ? TOP_PRIORITY : 0));
    REQUIRE(domain == CU_LAUNCH_MEM_SYNC_DOMAIN_REMOTE);
    follows_pre_barrier = is(self, "pre_barrier");
    counts.pre_barriers += follows_pre_barrier;
}

EXPORT(cuLaunchKernelEx, const CUlaunchConfig *config, const char *name, void **arguments) {
    kernel launched = {.name = name, .gpu = gpu_of(own_device()), .blocks = config->gridDimX};
    REQUIRE(launched.blocks <= MOST_BLOCKS && !is(&launched, "arrival"));
    check_attributes(config, &launched);
    MAY_FAIL;
    take_arguments(&launched, arguments);
    if (!is(&launched, "copy_word")) counts.latest_blocks = launched.blocks;
    enqueue(config->hStream, run_kernel, &launched, sizeof launched);
    return CUDA_SUCCESS;
}
