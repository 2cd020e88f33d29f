/* Giving a communicator's GPU memory back for a while. */
#include "comm/watchdog.h"
#include "engine/engine.h"

mscc_status mscc_comm_suspend(mscc_comm *comm) {
    MSCC_TRY(mscc_comm_check(comm));
    if (atomic_exchange(&comm->suspended, true))
        return mscc_fail(MSCC_ERR_ARGUMENT, "group %s is suspended already", comm->name);
    const mscc_status status = mscc_cuda_suspend(comm);
    return status == MSCC_OK ? MSCC_OK : mscc_watchdog_fail_here(comm, status);
}

mscc_status mscc_comm_resume(mscc_comm *comm) {
    MSCC_TRY(mscc_comm_check(comm));
    if (!comm->suspended)
        return mscc_fail(MSCC_ERR_ARGUMENT, "group %s is not suspended", comm->name);
    const mscc_status status = mscc_cuda_resume(comm);
    if (status != MSCC_OK) return mscc_watchdog_fail_here(comm, status);
    mscc_lock();
    comm->suspended = false;
    mscc_announce_news(); /* for the connector */
    mscc_unlock();
    return MSCC_OK;
}

mscc_gpu_memory mscc_comm_gpu_memory(const mscc_comm *comm) {
    mscc_gpu_memory memory = mscc_cuda_memory(comm);
    memory.suspended = comm->suspended;
    return memory;
}
