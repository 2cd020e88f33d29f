/* The machines that the stand-in plays, as NVML and sysfs describe them. */
#include <dlfcn.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "driver.h"

typedef enum nvlinks { NO_NVLINK, IN_PAIRS, TO_A_SWITCH } nvlinks;

static const struct machine {
    const char *name;
    int gpus, behind_root_port, on_socket; /* how many there are, and how many share each */
    nvlinks nvlinks;
    bool refuses_access, drops_data, lacks_virtual_memory; /* the second between GPUs 1 and 2 */
} machines[] = {
    {"switch", 8, 2, 4, TO_A_SWITCH},
    {"pairs", 4, 1, 4, IN_PAIRS},
    {"two_sockets", 8, 4, 4},
    {"no_peer_access", 4, 4, 4, .refuses_access = true},
    {"drops_data", 4, 4, 4, .drops_data = true},
    {"ten", 10, 10, 10},
    {"no_virtual_memory", 4, 4, 4, .lacks_virtual_memory = true},
};

static const struct machine *machine = machines;

/* Where host memory has been placed, for all processes. */
static struct placements {
    atomic_int count;
    struct {
        atomic_ulong inode;
        atomic_int socket;
    } of[4096];
} *placements;

stand_in_traffic *traffic;

static void *shared_with_forks(size_t bytes) {
    return mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
}

__attribute__((constructor)) static void choose_machine(void) {
    const char *name = getenv("STAND_IN_MACHINE");
    while (name && strcmp(name, machine->name) != 0)
        REQUIRE(++machine < machines + sizeof machines / sizeof *machines);
    placements = shared_with_forks(sizeof *placements);
    traffic = shared_with_forks(sizeof *traffic);
}

int gpus_of_machine(void) {
    return machine->gpus;
}

bool has_switch(void) {
    return machine->nvlinks == TO_A_SWITCH;
}

bool has_virtual_memory(void) {
    return !machine->lacks_virtual_memory;
}

int socket_of_gpu(int gpu) {
    return gpu / machine->on_socket;
}

pair_kind pair_of(int gpu, int other) {
    if (has_switch() || (machine->nvlinks == IN_PAIRS && gpu == (other ^ 1))) return NVLINK;
    if (machine->drops_data && gpu * other == 2) return DROPS_DATA;
    return machine->refuses_access ? NO_ACCESS : PCIE;
}

enum { FIRST_BUS = 0x1a };

void write_bus_id(char *text, size_t capacity, int gpu) {
    snprintf(text, capacity, "0000:%02X:00.0", FIRST_BUS + gpu);
}

/* The GPU whose bus id, in either case, follows `before` in `text`; or -1. */
static int gpu_after(const char *text, const char *before) {
    const char *at = strstr(text, before);
    if (!at || strncmp(at += strlen(before), "0000:", 5) != 0) return -1;
    const int gpu = (int)strtol(at + 5, NULL, 16) - FIRST_BUS;
    return gpu >= 0 && gpu < machine->gpus ? gpu : -1;
}

/* ---- NVML: a device is 1 + its GPU. Like a container, it has only the visible ones ------------
 */

enum { NOT_SUPPORTED = 3, NOT_FOUND = 6 };

EXPORT(nvmlInit_v2, void) {
    return 0;
}

EXPORT(nvmlDeviceGetHandleByPciBusId_v2, const char *bus_id, intptr_t *device) {
    *device = 1 + gpu_after(bus_id, "");
    for (int visible = 0; gpu_of(visible) >= 0; visible++) {
        if (gpu_of(visible) == *device - 1) return 0;
    }
    return NOT_FOUND;
}

EXPORT(nvmlDeviceGetNvLinkState, intptr_t device, unsigned link, int *active) {
    REQUIRE(device > 0);
    *active = link < (has_switch() ? 18u : 4u);
    return machine->nvlinks == NO_NVLINK ? NOT_SUPPORTED : 0;
}

EXPORT(nvmlDeviceGetNvLinkRemoteDeviceType, intptr_t device, unsigned link, int *type) {
    (void)device, (void)link;
    *type = has_switch() ? 2 : 0;
    return 0;
}

EXPORT(nvmlDeviceGetNvLinkRemotePciInfo_v2, intptr_t device, unsigned link, unsigned info[17]) {
    enum { BUS = 5 };
    (void)link;
    memset(info, 0, sizeof(unsigned[17]));
    info[BUS] = FIRST_BUS + (unsigned)((device - 1) ^ 1);
    return has_switch() ? NOT_SUPPORTED : 0;
}

/* ---- sysfs and NUMA, in place of the C library's functions. Core n is on socket n -------------
 */

#define REAL(function) ((__typeof__(&(function)))dlsym(RTLD_NEXT, #function))

STAND_IN_API char *realpath(const char *path, char *resolved) {
    const int gpu = gpu_after(path, "/sys/bus/pci/devices/");
    if (gpu < 0 || resolved) return REAL(realpath)(path, resolved);
    REQUIRE(asprintf(&resolved, "/sys/devices/pci0000:%02x/0000:%02x:%02x.0/gpu/0000:%02x:00.0",
                     0x80 * socket_of_gpu(gpu), 0x80 * socket_of_gpu(gpu),
                     gpu / machine->behind_root_port, FIRST_BUS + gpu) > 0);
    return resolved;
}

/* A sanitizer's realpath would pass that one over, so programs are linked with --wrap. */
STAND_IN_API __typeof__(realpath) __wrap_realpath __attribute__((alias("realpath"))); /* NOLINT */

STAND_IN_API FILE *fopen(const char *path, const char *mode) {
    static char lines[][3] = {"0\n", "1\n"};
    const int gpu = gpu_after(path, "/gpu/");
    if (gpu >= 0) return fmemopen(lines[socket_of_gpu(gpu)], 2, "r"); /* its node, or its cores */
    if (strstr(path, "/topology/physical_package_id"))
        return fmemopen(lines[strstr(path, "/cpu1/") != NULL], 2, "r");
    return REAL(fopen)(path, mode);
}

static unsigned long inode_at(const void *pages) {
    FILE *maps = fopen("/proc/self/maps", "re");
    REQUIRE(maps != NULL);
    unsigned long inode = 0;
    for (char line[512]; inode == 0 && fgets(line, sizeof line, maps);) {
        char *rest = NULL;
        const uintptr_t start = strtoul(line, &rest, 16);
        if (*rest != '-' || (uintptr_t)pages - start >= strtoul(rest + 1, &rest, 16) - start)
            continue;
        for (int field = 0; field < 3; field++) rest = strchr(rest + 1, ' ');
        inode = strtoul(rest, NULL, 10);
    }
    fclose(maps);
    return inode;
}

int socket_of_host_memory(const void *pages) {
    const unsigned long inode = inode_at(pages);
    for (int i = 0; i < placements->count; i++) {
        if (placements->of[i].inode == inode) return placements->of[i].socket;
    }
    return -1;
}

__attribute__((no_sanitize("address"))) STAND_IN_API long syscall(long number, ...) {
    static _Atomic(__typeof__(&syscall)) real;
    long given[6];
    va_list list;
    va_start(list, number);
    for (int i = 0; i < 6; i++) given[i] = va_arg(list, long);
    va_end(list);
    if (number == SYS_mbind && given[3] != 0) {
        const int i = placements->count++;
        REQUIRE(i < 4096);
        placements->of[i].socket = __builtin_ctzl(*(const unsigned long *)given[3]);
        placements->of[i].inode = inode_at((const void *)given[0]);
        return 0;
    }
    if (!real) real = REAL(syscall);
    return real(number, given[0], given[1], given[2], given[3], given[4], given[5]);
}
