/* The choice of the interface and address by which other nodes reach this process. */
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"
#include "base/parse.h"
#include "base/settings.h"
#include "base/status.h"
#include "transport/net/address.h"

/* One address of one interface, and through `ifa_next` the rest. */
typedef struct ifaddrs entry;

/* How likely it is that other nodes can use an address. */
typedef enum merit { USELESS, LOOPBACK, NO_CARRIER, LINK_LOCAL, IPV6, IPV4 } merit;

static merit merit_of_ip(mscc_endpoint at) {
    if (mscc_ip_is_none(at)) return USELESS;
    if (mscc_ip_is_loopback(at)) return LOOPBACK;
    if (mscc_ip_is_link_local(at)) return LINK_LOCAL;
    return mscc_ip_is_v4(at) ? IPV4 : IPV6;
}

static merit merit_of(const entry *one) {
    if (!one || !(one->ifa_flags & IFF_UP)) return USELESS;
    const merit of_ip = merit_of_ip(mscc_endpoint_of(one->ifa_addr));
    if (of_ip <= LOOPBACK) return of_ip;
    if (one->ifa_flags & IFF_LOOPBACK) return LOOPBACK;
    return one->ifa_flags & IFF_RUNNING ? of_ip : NO_CARRIER;
}

/* The first of the best addresses among the interfaces that `list` admits, or NULL. */
static const entry *best_of(const entry *all, const char *list) {
    const entry *best = NULL;
    for (; all; all = all->ifa_next) {
        if (merit_of(all) > merit_of(best) && mscc_list_admits(list, all->ifa_name, 0)) best = all;
    }
    return best;
}

/* Two links may have the same link-local address. */
static bool holds(const entry *one, const mscc_socket_address *address) {
    const mscc_endpoint at = mscc_endpoint_of(&address->any);
    if (!mscc_ip_equal(mscc_endpoint_of(one->ifa_addr), at)) return false;
    return mscc_ip_is_v4(at) || !mscc_ip_is_link_local(at) ||
           address->v6.sin6_scope_id == if_nametoindex(one->ifa_name);
}

/* Connecting a datagram socket sends nothing, but makes the kernel choose a source address. */
static const entry *source_for(const entry *all, const struct addrinfo *target) {
    const int probe = socket(target->ai_family, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (probe < 0) return NULL;
    mscc_socket_address source = {0};
    socklen_t length = sizeof source;
    const bool routed = connect(probe, target->ai_addr, target->ai_addrlen) == 0 &&
                        getsockname(probe, &source.any, &length) == 0;
    close(probe);
    while (routed && all && !holds(all, &source)) all = all->ifa_next;
    return routed ? all : NULL;
}

/* Our end of the route to `host`, or NULL. Like the store's client, takes the first resolved
 * address that has a route, but link-local and then loopback addresses come last. */
static const entry *route_to(const entry *all, const char *host, mscc_endpoint *rendezvous) {
    const struct addrinfo hints = {.ai_socktype = SOCK_DGRAM, .ai_flags = AI_NUMERICSERV};
    char bare[NI_MAXHOST]; /* "[fd00::1]" is how a URL spells it */
    host += strspn(host, "[ \t");
    snprintf(bare, sizeof bare, "%.*s", (int)strcspn(host, "] \t\r\n"), host);
    struct addrinfo *targets = NULL;
    const int code = getaddrinfo(bare, "1", &hints, &targets);
    const entry *found = NULL;
    merit best = USELESS;
    for (const struct addrinfo *target = targets; target && best < IPV6; target = target->ai_next) {
        const entry *source = source_for(all, target);
        if (!source) continue;
        /* The source stands in for "0.0.0.0" and "::", which mean this machine too. */
        const mscc_endpoint from = mscc_endpoint_of(source->ifa_addr);
        mscc_endpoint at = mscc_ip_is_loopback(from) ? from : mscc_endpoint_of(target->ai_addr);
        if (merit_of_ip(at) <= best) continue;
        best = merit_of_ip(at);
        found = source;
        at.port = 0;
        *rendezvous = at;
    }
    if (targets) freeaddrinfo(targets);
    if (!found) {
        mscc_log(MSCC_LOG_INFO, "the rendezvous host %s cannot choose an interface: %s", bare,
                 code ? gai_strerror(code) : "there is no route to it");
    }
    return found;
}

/* The columns of one of the kernel's tables of routes. */
typedef struct route_table {
    const char *path;
    int interface, prefix, metric, metric_base;
} route_table;

static const entry *default_route_in(const entry *all, route_table table) {
    enum { COLUMNS = 10 };
    FILE *file = fopen(table.path, "re");
    if (!file) return NULL;
    const entry *found = NULL;
    unsigned long least = 0;
    for (char line[256]; fgets(line, sizeof line, file);) {
        char *columns[COLUMNS], *rest = NULL, list[IF_NAMESIZE + 1];
        for (int i = 0; i < COLUMNS; i++) columns[i] = strtok_r(i ? NULL : line, " \t\n", &rest);
        if (!columns[COLUMNS - 1]) continue;
        if (strspn(columns[table.prefix], "0") != strlen(columns[table.prefix])) continue;
        snprintf(list, sizeof list, "=%s", columns[table.interface]);
        const entry *best = best_of(all, list);
        const unsigned long metric = strtoul(columns[table.metric], NULL, table.metric_base);
        if (merit_of(best) < IPV6 || (found && metric >= least)) continue;
        found = best;
        least = metric;
    }
    fclose(file);
    return found;
}

static const entry *best_guess(const entry *all) {
    static const route_table v4 = {"/proc/net/route", .interface = 0, .prefix = 7, .metric = 6,
                                   .metric_base = 10};
    static const route_table v6 = {"/proc/net/ipv6_route", .interface = 9, .prefix = 1, .metric = 5,
                                   .metric_base = 16};
    const entry *found = default_route_in(all, v4);
    if (!found) found = default_route_in(all, v6);
    return found ? found : best_of(all, "");
}

static mscc_status refuse_list(const entry *all, const char *list, bool is_setting) {
    char names[1024] = "";
    size_t used = 0;
    for (const entry *one = all; one && used < sizeof names; one = one->ifa_next) {
        char alone[IF_NAMESIZE + 1];
        snprintf(alone, sizeof alone, "=%s", one->ifa_name);
        if (best_of(all, alone) != one) continue;
        used += (size_t)snprintf(names + used, sizeof names - used, "%s%s", used ? ", " : "",
                                 one->ifa_name);
    }
    return mscc_fail(
        MSCC_ERR_ARGUMENT,
        "%s is \"%.64s\", which matches "
        "no interface that is up and has an address; this node has %s",
        is_setting ? "MSCC_SOCKET_IFNAME (or else NCCL_SOCKET_IFNAME)" : "the address's interface",
        list + !is_setting, used ? names : "none");
}

static int64_t megabits_of(const char *interface) {
    char path[64], text[32] = "";
    /* An alias such as eth0:1 has the speed of its device. */
    snprintf(path, sizeof path, "/sys/class/net/%.*s/speed", (int)strcspn(interface, ":"),
             interface);
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    int64_t megabits = 0;
    if (fgets(text, sizeof text, file)) mscc_parse_integer(text, &megabits);
    fclose(file);
    return megabits > 0 && megabits < INT32_MAX ? megabits : 0;
}

static mscc_status choose(const entry *all, const char *given, const char *host,
                          mscc_net_interface *iface) {
    const char *list = given ? given : mscc_setting_text("MSCC_SOCKET_IFNAME");
    *iface = (mscc_net_interface){.named = *list != '\0'};
    const entry *routed = host ? route_to(all, host, &iface->rendezvous) : NULL;
    const bool at_rendezvous = mscc_ip_is_loopback(iface->rendezvous);
    const entry *chosen = routed;
    if (iface->named) {
        chosen = best_of(all, list);
        if (!chosen) return refuse_list(all, list, !given);
        /* Of several addresses on that interface, the route's is known to work. */
        if (routed && strcmp(routed->ifa_name, chosen->ifa_name) == 0) chosen = routed;
    } else if (!routed || at_rendezvous) {
        chosen = best_guess(all);
    }
    if (!chosen) {
        return mscc_fail(MSCC_ERR_SYSTEM,
                         "no network interface is up and has an address; on one machine, loopback "
                         "is enough (ip link set lo up)");
    }
    iface->own = mscc_endpoint_of(chosen->ifa_addr);
    iface->own.at_rendezvous = at_rendezvous && !iface->named;
    snprintf(iface->interface, sizeof iface->interface, "%s", chosen->ifa_name);
    iface->megabits = megabits_of(iface->interface);
    return MSCC_OK;
}

mscc_status mscc_net_interface_find(const char *rendezvous_host, mscc_net_interface *iface) {
    return mscc_net_interface_find_on(NULL, rendezvous_host, iface);
}

mscc_status mscc_net_interface_find_on(const char *list, const char *rendezvous_host,
                                       mscc_net_interface *iface) {
    entry *all = NULL;
    if (getifaddrs(&all) != 0) return mscc_fail_errno("list the network interfaces");
    const char *host = rendezvous_host ? rendezvous_host : mscc_master_address();
    const mscc_status status = choose(all, list, host, iface);
    freeifaddrs(all);
    return status;
}
