/* The proxy of a communicator: a thread that carries out what teams post to their
 * FIFOs, and delivers what peers send. It makes no CUDA call, so no kernel can hold it up. It owns
 * the memory of collectives and sends that peers can write to, and connects to a peer only when
 * there is something to send. It also drives users' connections: see client.h.
 *
 * Its lock comes before the service lock. */
#pragma once

#include "comm/comm.h"
#include "kernels/args/p2p.h"
#include "transport/net/net.h"

typedef struct mscc_proxy mscc_proxy;

/* Host memory that lasts as long as the proxy. The CUDA engine maps it again, by the descriptor,
 * since its kernels may last longer. */
typedef struct mscc_proxy_memory {
    char *base;
    size_t bytes;
    int descriptor;
} mscc_proxy_memory;

/* `gpu` is a PCI address, or NULL. */
mscc_nic_hints mscc_nic_hints_of(const mscc_comm *comm, const char *gpu);

/* Until it is started it only collects the connections that peers make. */
mscc_status mscc_proxy_create(mscc_comm *comm, mscc_proxy **out);
mscc_status mscc_proxy_start(mscc_proxy *proxy, const mscc_net *net, const mscc_nic *nic);

/* Stopping comes before the communicator leaves the service's list, and destroying after. Both
 * accept NULL. */
void mscc_proxy_stop(mscc_proxy *proxy);
void mscc_proxy_destroy(mscc_proxy *proxy);

/* The FIFO of an engine. From the first call for a GPU on, the proxy polls. */
mscc_status mscc_proxy_fifo(mscc_proxy *proxy, mscc_engine engine, mscc_proxy_memory *memory);

/* Chooses the adapter nearest to a GPU, for the CUDA engine's regions from now on. */
mscc_status mscc_proxy_serve_gpu(mscc_proxy *proxy, const char *pci_address,
                                 const mscc_nic **chosen);

/* An engine's staging buffer: `words` words, of which the last is for keepalives, and then the
 * bytes of `like`. If that is on a GPU, they lie in its memory instead, and a failure only means
 * that the adapter cannot reach that. */
mscc_status mscc_proxy_make_staging(mscc_proxy *proxy, mscc_engine engine, size_t words,
                                    mscc_region like, mscc_proxy_memory *memory);

/* An engine's pool for sends: see ring_sizes.h. Made on first use, or by a peer's first message. */
mscc_status mscc_proxy_pool(mscc_proxy *proxy, mscc_engine engine, mscc_proxy_memory *memory);

/* Of the arriving message that starts at `position` of the host's ring from `peer`. */
mscc_p2p_header mscc_proxy_header_at(mscc_proxy *proxy, int peer, uint64_t position);

enum { MSCC_LARGE_PUT = 64 << 10 };

/* For mscc_proxy_port.help: a waiting host team runs a round itself. The second is for large
 * messages: with cores to spare it leaves that to the proxy, so that the team can copy. */
bool mscc_proxy_help(void *proxy, bool leaving);
bool mscc_proxy_delegate(void *proxy, bool leaving);

/* Says that a GPU is about to post. Takes no lock. */
void mscc_proxy_expect(mscc_proxy *proxy);

/* Takes over a socket on which a peer has sent `request`. Under the service lock. */
void mscc_proxy_on_conn(mscc_proxy *proxy, int peer, const mscc_conn_request *request, int socket);

bool mscc_has_hung_up(const mscc_net_conn *conn);

void mscc_proxy_count(mscc_counters *counters);
