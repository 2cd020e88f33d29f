/* Anonymous shared memory. It is not in /dev/shm, so a small one does not matter, and a killed rank
 * leaves nothing behind. */
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/status.h"
#include "transport/mem/heap.h"

static mscc_status shm_attach(int device, size_t bytes, int descriptor, mscc_segment *segment) {
    struct stat file;
    if (fstat(descriptor, &file) != 0) return mscc_fail_errno("inspect a peer's shared memory");
    if ((size_t)file.st_size < bytes) {
        return mscc_fail(MSCC_ERR_PEER, "a peer's shared memory has %lld bytes, not %zu",
                         (long long)file.st_size, bytes);
    }
    void *base = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (base == MAP_FAILED) return mscc_fail_errno("map shared memory");
    madvise(base, bytes, MADV_DONTFORK); /* a forked worker would keep it allocated */
    *segment = (mscc_segment){.base = base, .bytes = bytes, .device = device, .host_base = base};
    return MSCC_OK;
}

static mscc_status shm_create(int device, size_t bytes, mscc_segment *segment, int *descriptor) {
    const int file = memfd_create("mscc", MFD_CLOEXEC);
    if (file < 0) return mscc_fail_errno("create shared memory");
    const mscc_status status = ftruncate(file, (off_t)bytes) == 0
                                   ? shm_attach(device, bytes, file, segment)
                                   : mscc_fail_errno("size shared memory");
    if (status == MSCC_OK) {
        *descriptor = file;
    } else {
        close(file);
    }
    return status;
}

static void shm_release(mscc_segment *segment) {
    if (segment->host_base) munmap(segment->host_base, segment->bytes);
    *segment = (mscc_segment){0};
}

static mscc_status shm_import(int device, const mscc_handle *handle, bool same_process,
                              uint64_t *address) {
    (void)same_process;
    return mscc_heap_import(&mscc_shm, device, handle, address);
}

static void shm_close_import(int device, uint64_t address) {
    (void)device;
    mscc_heap_close_import(address);
}

const mscc_transport mscc_shm = {
    .name = "shm",
    .create = shm_create,
    .attach = shm_attach,
    .release = shm_release,
    .identify = mscc_heap_identify,
    .export_handle = mscc_heap_export,
    .import_handle = shm_import,
    .close_import = shm_close_import,
};
