/* The libfabric net, and its choice of ports. */
#include "transport/net/libfabric/libfabric.h"

#include <netinet/in.h>
#include <string.h>

#include "base/system.h"

static bool has_adapter(void) {
    return mscc_count_matches(MSCC_EFA_DEVICES) + mscc_count_matches("/sys/class/cxi/*") > 0;
}

#ifdef MSCC_WITH_LIBFABRIC
enum { MOST_DOMAINS = 128 };

static mscc_fi_port ports[MOST_DOMAINS];
static size_t port_count;

static mscc_nic_port describe(const struct fi_info *info) {
    mscc_nic_port port = {.pci = mscc_unknown_pci_path, .paths = 1};
    mscc_say(&(mscc_text){port.name, sizeof port.name, 0}, "%s/%s", info->fabric_attr->prov_name,
             info->domain_attr->name);
    const struct fid_nic *nic = info->nic;
    if (nic && nic->link_attr) port.gigabits = (long)(nic->link_attr->speed / 1000000000);
    if (nic && nic->bus_attr && nic->bus_attr->bus_type == FI_BUS_PCI) {
        const struct fi_pci_attr *at = &nic->bus_attr->attr.pci;
        const char *address = mscc_say(MSCC_TEXT(32), "%04x:%02x:%02x.%x", at->domain_id,
                                       at->bus_id, at->device_id, at->function_id);
        port.pci = mscc_true_place(mscc_pci_path_at("/sys", address));
    }
    return port;
}

static bool is_down(const struct fi_info *info) {
    return info->nic && info->nic->link_attr && info->nic->link_attr->state == FI_LINK_DOWN;
}

static bool is_link_local(const struct fi_info *info) {
    const struct sockaddr_in6 *address = info->src_addr;
    return info->addr_format == FI_SOCKADDR_IN6 && address &&
           IN6_IS_ADDR_LINKLOCAL(&address->sin6_addr);
}

/* A domain is listed once for each of its addresses and variants, the best first. */
static bool is_new(const struct fi_info *info) {
    for (size_t i = 0; i < port_count; i++) {
        if (strcmp(ports[i].info->domain_attr->name, info->domain_attr->name) == 0) return false;
    }
    return true;
}

static void list_ports(void) {
    struct fi_info *first = NULL;
    mscc_fi_list(&first);
    for (struct fi_info *info = first; info && port_count < MOST_DOMAINS; info = info->next) {
        if (strcmp(info->fabric_attr->prov_name, first->fabric_attr->prov_name) == 0 &&
            !is_down(info) && !is_link_local(info) && is_new(info)) {
            ports[port_count++] = (mscc_fi_port){describe(info), info};
        }
    }
}

/* Its other providers do what the verbs and TCP nets do, so they serve only if it is demanded. */
static mscc_status check_provider(const char *name, bool is_demanded) {
    if (is_demanded || mscc_fi_is_for_adapter(name)) return MSCC_OK;
    return mscc_fail(MSCC_ERR_UNSUPPORTED,
                     "libfabric offers %s, and neither efa nor cxi; use the build that came with "
                     "the adapter, and check FI_PROVIDER",
                     name);
}

static mscc_status choose_nic(mscc_nic_hints hints, const mscc_nic **nic) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    const bool is_demanded = hints.settings->net == MSCC_NET_libfabric + 1;
    if (!is_demanded && !has_adapter())
        return mscc_fail(MSCC_ERR_UNSUPPORTED, "no EFA or Slingshot adapter was found");
    struct fi_info *first = NULL;
    MSCC_TRY(mscc_fi_list(&first));
    MSCC_TRY(check_provider(first->fabric_attr->prov_name, is_demanded));
    pthread_once(&once, list_ports);
    if (port_count == 0)
        return mscc_fail(MSCC_ERR_UNSUPPORTED,
                         "each of libfabric's ports is down, or has no address");

    /* A provider that runs on sockets names its domains after their interfaces. */
    const mscc_nic_port *usable[MOST_DOMAINS];
    for (size_t i = 0; i < port_count; i++) {
        usable[i] = &ports[i].common;
        if (hints.interface && strcmp(ports[i].info->domain_attr->name, hints.interface) == 0)
            return mscc_rdma_choose_nic(&mscc_libfabric_provider, hints, &usable[i], 1, NULL, nic);
    }
    return mscc_rdma_choose_nic(&mscc_libfabric_provider, hints, usable, port_count, NULL, nic);
}
#else
static mscc_status choose_nic(mscc_nic_hints hints, const mscc_nic **nic) {
    (void)hints, (void)nic;
    return mscc_fail(MSCC_ERR_UNSUPPORTED,
                     "libmscc was built without <rdma/fabric.h>; install libfabric-dev, or name "
                     "its folder in CFLAGS, and then install torch_mscc again");
}
#endif

const mscc_net mscc_libfabric = {
    .name = "libfabric", .has_adapter = has_adapter, .choose_nic = choose_nic, MSCC_RDMA_FUNCTIONS};
