#include "transport/net/verbs/port.h"

#ifdef MSCC_WITH_VERBS
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "base/parse.h"
#include "base/settings.h"
#include "base/system.h"
#include "base/text.h"

enum { MOST_DEVICES = 128, MOST_PORTS = 128, MOST_GIDS = 256 };

static const char sysfs[] = "/sys";

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct ibv_context *contexts[MOST_DEVICES];
static mscc_ib_port *chosen;

/* The ports that could serve, and why the others cannot. */
typedef struct survey {
    mscc_ib_port ports[MOST_PORTS];
    const mscc_nic_port *usable[MOST_PORTS];
    size_t count;
    mscc_text *excuses;
    int64_t gid_index; /* or -1 */
    mscc_gid_preference preference;
    mscc_ib_options options;
    uint32_t queue_pairs; /* or 0 */
} survey;

/* A child must neither use its parent's devices nor keep their queue pairs answering. The lock is
 * made anew, since taking it for the fork would have to be ordered against the core's. */
static void forget_in_child(void) {
    for (size_t i = 0; i < MOST_DEVICES && contexts[i]; i++) {
        close(contexts[i]->cmd_fd);
        close(contexts[i]->async_fd);
        contexts[i] = NULL;
    }
    chosen = NULL;
    pthread_mutex_init(&lock, NULL);
}

static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_in_child);
}

/* NULL, with errno set, on failure. */
static struct ibv_context *context_of(struct ibv_device *device) {
    for (size_t i = 0; i < MOST_DEVICES; i++) {
        if (!contexts[i]) return contexts[i] = mscc_ibv.open_device(device);
        if (contexts[i]->device == device) return contexts[i];
    }
    errno = EMFILE;
    return NULL;
}

/* The exported function fills the start of the struct, which has all that we read. */
static int query_port(const mscc_ib_port *port, struct ibv_port_attr *state) {
    *state = (struct ibv_port_attr){0};
    return mscc_ibv.query_port(port->context, port->number, (void *)state);
}

static bool has_gid(const mscc_ib_port *port, int index, union ibv_gid *gid) {
    return mscc_ibv.query_gid(port->context, port->number, index, gid) == 0 &&
           gid->global.interface_id != 0;
}

mscc_status mscc_ib_port_query(const mscc_ib_port *port, struct ibv_port_attr *state,
                               union ibv_gid *gid) {
    const int code = query_port(port, state);
    if (code != 0) return mscc_ibv_fail(code, "query the port", port->common.name);
    if (state->state == IBV_PORT_ACTIVE && has_gid(port, port->gid_index, gid)) return MSCC_OK;
    return mscc_fail(MSCC_ERR_SYSTEM,
                     "%s has gone down or lost its address; check its cable and the fabric "
                     "(ibv_devinfo), or set MSCC_NET=tcp",
                     port->common.name);
}

/* Clusters set an index for their RoCE nodes that their InfiniBand nodes do not have. */
static void choose_gid(const survey *found, mscc_ib_port *port, const struct ibv_port_attr *state) {
    const bool ethernet = state->link_layer == IBV_LINK_LAYER_ETHERNET;
    const int wanted = (int)found->gid_index, count = MSCC_MIN_OF(state->gid_tbl_len, MOST_GIDS);
    union ibv_gid gid;
    const bool is_forced = wanted >= 0 && (ethernet || has_gid(port, wanted, &gid));
    for (int index = 0, best = 0; index < count; index++) {
        if ((is_forced && index != wanted) || !has_gid(port, index, &gid)) continue;
        const char *device = port->context->device->name;
        const mscc_gid_kind kind = ethernet
                                       ? mscc_roce_kind(sysfs, device, port->number, index, gid.raw)
                                       : MSCC_GID_INFINIBAND;
        const int merit = ethernet ? mscc_roce_merit(kind, gid.raw, &found->preference)
                                   : 1 + (mscc_routed_lid(gid.raw) != 0);
        if (merit <= best) continue;
        best = merit;
        port->gid_index = (uint8_t)index;
        port->gid_kind = kind;
    }
}

static void excuse(survey *found, const char *name, const char *reason) {
    mscc_say(found->excuses, "%s%s %s", found->excuses->length ? ", " : "", name, reason);
}

static void survey_port(survey *found, mscc_ib_port port) {
    const char *device = port.context->device->name;
    port.common = mscc_describe_verbs_port(sysfs, device, port.number);
    const char *name = port.common.name;
    struct ibv_port_attr state;
    if (!mscc_list_admits(mscc_setting_text("MSCC_IB_HCA"), device, port.number)) {
        excuse(found, name, "is left out by MSCC_IB_HCA (or NCCL_IB_HCA)");
        return;
    }
    if (query_port(&port, &state) != 0 || state.state != IBV_PORT_ACTIVE) {
        const bool waits = state.state == IBV_PORT_INIT || state.state == IBV_PORT_ARMED;
        excuse(found, name, waits ? "waits for a subnet manager" : "is down");
        return;
    }
    if (port.options.pkey_index >= MSCC_MAX_OF(state.pkey_tbl_len, 1))
        return excuse(found, name, "has no partition key at MSCC_IB_PKEY_INDEX (or NCCL_IB_PKEY)");
    choose_gid(found, &port, &state);
    if (port.gid_kind == MSCC_GID_NONE) {
        excuse(found, name,
               found->gid_index < 0 ? "has no address"
                                    : "has no GID at MSCC_IB_GID_INDEX (or NCCL_IB_GID_INDEX)");
    } else if (found->count < MOST_PORTS) {
        /* Ethernet spreads flows, and not packets, over its routes and over a bond's links. */
        const uint32_t by_default = port.gid_kind == MSCC_GID_INFINIBAND ? 1 : 2;
        port.common.paths = found->queue_pairs != 0 ? found->queue_pairs : by_default;
        found->usable[found->count] = &found->ports[found->count].common;
        found->ports[found->count++] = port;
    }
}

/* NULL until a port of that device has been chosen. */
static mscc_ib_events *events_of(const struct ibv_context *context) {
    const mscc_ib_port *port = chosen;
    while (port && port->context != context) port = port->next;
    return port ? port->events : NULL;
}

static void survey_device(survey *found, struct ibv_device *device) {
    if (device->transport_type != IBV_TRANSPORT_IB) {
        excuse(found, device->name, "is neither InfiniBand nor RoCE");
        return;
    }
    struct ibv_context *context = context_of(device);
    struct ibv_device_attr limits;
    const int code = context ? mscc_ibv.query_device(context, &limits) : errno;
    if (!context || code != 0) {
        mscc_ibv_set_error(code, "open verbs", device->name);
        excuse(found, device->name, mscc_say(MSCC_TEXT(400), "failed (%s)", mscc_last_error()));
        return;
    }
    const mscc_ib_events *events = events_of(context);
    if (events && events->fault) return excuse(found, device->name, "has failed for good");
    if (limits.max_srq_wr < MSCC_MOST_RECEIVES)
        return excuse(found, device->name, "has no shared receive queues");
    mscc_ib_port port = {.context = context, .options = found->options};
    for (int number = 1; number <= limits.phys_port_cnt; number++) {
        port.number = (uint8_t)number;
        survey_port(found, port);
    }
}

static int by_name(const void *one, const void *other) {
    return strverscmp((*(struct ibv_device *const *)one)->name,
                      (*(struct ibv_device *const *)other)->name);
}

static mscc_status survey_node(survey *found) {
    MSCC_TRY(mscc_ibv_load());
    int count = 0;
    struct ibv_device **devices = mscc_ibv.get_device_list(&count);
    if (devices) {
        /* So that equal local ranks of like nodes take the same rail. */
        qsort((void *)devices, (size_t)count, sizeof(struct ibv_device *), by_name);
        for (int i = 0; i < count; i++) survey_device(found, devices[i]);
        mscc_ibv.free_device_list(devices);
    }
    if (found->count > 0) return MSCC_OK;
    if (found->excuses->length > 0) {
        return mscc_fail(MSCC_ERR_UNSUPPORTED, "no verbs port can be used: %s", found->excuses->at);
    }
    return mscc_fail(MSCC_ERR_UNSUPPORTED,
                     "no verbs device was found; if there is an adapter, check its driver and "
                     "provider (ibv_devinfo), and give a container /dev/infiniband");
}

static mscc_status keep(const mscc_nic_port **common) {
    const mscc_ib_port *port = (const mscc_ib_port *)*common;
    mscc_ib_port *kept = chosen;
    while (kept && !(kept->context == port->context && kept->number == port->number &&
                     kept->gid_index == port->gid_index && kept->gid_kind == port->gid_kind &&
                     kept->common.paths == port->common.paths &&
                     memcmp(&kept->options, &port->options, sizeof port->options) == 0)) {
        kept = kept->next;
    }
    if (!kept) {
        mscc_ib_events *events = events_of(port->context);
        if (!events) MSCC_TRY(mscc_ib_events_watch(port->context, &events));
        if (!(kept = malloc(sizeof *kept))) return mscc_fail_errno("describe an adapter");
        *kept = *port;
        kept->events = events;
        kept->next = chosen;
        chosen = kept;
        mscc_log(MSCC_LOG_DEBUG, "verbs uses GID %d of %s", kept->gid_index, kept->common.name);
    }
    *common = &kept->common;
    return MSCC_OK;
}

static mscc_gid_preference preference_of(const mscc_settings *settings) {
    static atomic_bool warned;
    mscc_gid_preference preference = {.ipv6 = settings->ib_address_family != 0};
    const char *range = mscc_setting_text("MSCC_IB_ADDRESS_RANGE");
    if (*range && !mscc_parse_gid_range(range, &preference) && !atomic_exchange(&warned, true)) {
        mscc_log(MSCC_LOG_WARNING,
                 "MSCC_IB_ADDRESS_RANGE (or NCCL_IB_ADDR_RANGE) is \"%.64s\", and is ignored; it "
                 "accepts a range, such as 10.1.0.0/16",
                 range);
    }
    return preference;
}

static mscc_ib_options options_of(const mscc_settings *settings) {
    return (mscc_ib_options){.traffic_class = (uint8_t)settings->ib_traffic_class,
                             .service_level = (uint8_t)settings->ib_service_level,
                             .timeout = (uint8_t)settings->ib_timeout,
                             .retries = (uint8_t)settings->ib_retries,
                             .pkey_index = (uint16_t)settings->ib_pkey_index,
                             .relaxed_ordering = settings->ib_relaxed_ordering != 0,
                             .ece = settings->ib_ece != 0};
}

/* Surveys anew each time, so that a group made after a fault avoids a port that has gone down. */
mscc_status mscc_verbs_choose_nic(mscc_nic_hints hints, const mscc_nic **nic) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    survey *found = calloc(1, sizeof *found);
    if (!found) return mscc_fail_errno("list the adapters");
    found->excuses = MSCC_TEXT(MSCC_MESSAGE_BYTES / 2);
    found->gid_index = hints.settings->ib_gid_index;
    found->options = options_of(hints.settings);
    found->preference = preference_of(hints.settings);
    found->queue_pairs = (uint32_t)hints.settings->ib_queue_pairs;
    pthread_mutex_lock(&lock);
    mscc_status status = survey_node(found);
    if (status == MSCC_OK) {
        status = mscc_rdma_choose_nic(&mscc_verbs_provider, hints, found->usable, found->count,
                                      keep, nic);
    }
    pthread_mutex_unlock(&lock);
    free(found);
    return status;
}
#endif
