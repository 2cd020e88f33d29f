#include <nvtx3/nvToolsExt.h>

#include "engine/cuda/engine.h"

static nvtxDomainHandle_t domain;

static void create_domain(void) {
    domain = nvtxDomainCreateA("mscc");
}

void mscc_nvtx_push(const char *name) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, create_domain);
    const nvtxEventAttributes_t event = {.version = NVTX_VERSION,
                                         .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE,
                                         .messageType = NVTX_MESSAGE_TYPE_ASCII,
                                         .message.ascii = name};
    nvtxDomainRangePushEx(domain, &event);
}

void mscc_nvtx_pop(void) {
    nvtxDomainRangePop(domain);
}
