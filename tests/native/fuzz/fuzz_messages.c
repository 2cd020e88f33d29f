/* Datagrams, from a stranger at this process's own socket or from a peer, and all their handlers.
 */
#include <sys/socket.h>
#include <unistd.h>

#include "bootstrap/root.h"
#include "comm/oob.h"
#include "control/tcp_framing.h"
#include "control/unix_socket.h"
#include "engine/engine.h"
#include "fake_gpu.h"
#include "fuzz.h"
#include "regcache/regcache.h"
#include "select/grid.h"
#include "select/topology.h"

enum { WORLD = 4 };

static mscc_address own;
static mscc_link *link_to_self;
static mscc_mappings confirmed, known;
static mscc_control control = {.mappings = &confirmed};

/* One with peers, which are all this process, and with an export. Returns the export's id. */
static uint64_t enlarge(mscc_comm *comm) {
    static uint64_t exports;
    use_fake_gpu();
    mscc_lock();
    OK(mscc_service_start(&own));
    if (!link_to_self) OK(mscc_link_open(&own, &link_to_self));
    static mscc_member members[WORLD];
    mscc_host_transfers_destroy(comm); /* which has room for one rank */
    comm->size = comm->local_size = WORLD;
    comm->members = memset(members, 0, sizeof members);
    for (int peer = 1; peer < WORLD; peer++) {
        comm->local_to_rank[peer] = members[peer].local_rank = peer;
        members[peer].link = mscc_link_retain(link_to_self);
    }
    mscc_unlock();
    OK(mscc_host_transfers_create(comm));
    OK(mscc_cache_join(comm, 0, UINT64_MAX, &control, &known));
    grow(0, 1);
    mscc_call call = {
        .captured = true, .simple_sends = 2, .route[1] = {.send = page_at(0), .send_bytes = 1}};
    mscc_cache_name_routes(comm, &(mscc_cache_request){0}, &call);
    return ++exports;
}

static void come_as_stranger(input *from) {
    int connection = -1;
    if (mscc_socket_connect(own.process, &connection) != MSCC_OK) return;
    mscc_socket_send(connection, from->at, from->left, take_below(from, 2) ? connection : -1);
    close(connection);
}

/* Random bytes would never hit an id or a size, so `hints` may put the right ones in. */
static void come_as_peer(input *from, const mscc_comm *comm, uint64_t bootstrap_id,
                         uint64_t export) {
    const uint32_t hints = take_below(from, 32);
    mscc_message message = {0};
    size_t bytes = take_below(from, sizeof message);
    take(from, &message, bytes);
    if (hints & 1) {
        message.version = MSCC_PROTOCOL_VERSION;
        message.kind %= MSCC_KINDS;
        message.from %= MSCC_MAX_RANKS + 1;
        bytes = mscc_message_size((mscc_kind)message.kind);
    }
    if (hints & 2) message.to = hints & 4 ? comm->id : bootstrap_id;
    if (hints & 8) message.mapped.export = export;
    if (hints & 16) {
        message.join.world %= WORLD;
        message.join.info.rank = (int32_t)message.from;
    }
    if (mscc_message_is_sound(&message, bytes))
        mscc_handlers.on_message(link_to_self, &message, -1);
}

/* The same bytes as a TCP connection brings them, and as the list of nodes. */
static void come_from_remote(input from) {
    int ends[2];
    mscc_stream stream = {0};
    mscc_message message;
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    CHECK(write(ends[0], from.at, from.left) == (ssize_t)from.left);
    for (ssize_t size; (size = mscc_stream_receive(ends[1], &stream, &message)) > 0;) {
        if (!mscc_message_is_sound(&message, (size_t)size)) break;
    }
    close(ends[0]);
    close(ends[1]);

    uint16_t node_of[256];
    mscc_nodes nodes;
    const int size = (int)take_below(&from, MSCC_COUNT(node_of)) + 1;
    const uint32_t most = take_below(&from, 256) + 1;
    for (int rank = 0; rank < size; rank++) node_of[rank] = (uint16_t)take_below(&from, most);
    if (mscc_nodes_create(&nodes, node_of, size, 0) == MSCC_OK)
        CHECK(nodes.levels <= MSCC_MOST_LEVELS);
    mscc_nodes_destroy(&nodes);
}

static void read_oob(mscc_comm *comm) {
    mscc_message message;
    mscc_links links = {.world = WORLD};
    for (int peer = 0; peer < WORLD; peer++) {
        if (!mscc_oob_take(comm, MSCC_OOB_PAYLOAD, peer, MSCC_OOB_CUDA, &message, NULL)) continue;
        memcpy(&links.gpus[peer], message.oob_payload.bytes, sizeof links.gpus[peer]);
    }
    const mscc_topology topology = mscc_topology_of(&links);
    const mscc_grid grid = mscc_agree_on_grid(links.gpus, &topology, 0);
    CHECK(grid.waiting >= 1 && grid.waiting <= grid.most && grid.most <= MSCC_MAX_TEAMS);
    if (!mscc_oob_take(comm, MSCC_RANK_TABLE, 0, 0, &message, NULL)) return;
    mscc_settings_compare(&comm->settings, 0, &message.rank_table.infos[0].settings, 1);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    input from = {data, size};
    mscc_comm *comm = lone_comm();
    const uint64_t export = enlarge(comm);
    if (take_below(&from, 8) == 0) come_as_stranger(&from);
    come_from_remote(from);

    uint64_t bootstrap_id = 0;
    mscc_lock();
    OK(mscc_bootstrap_open(++bootstrap_id, size % 2 ? &(mscc_membership){0} : NULL));
    while (from.left != 0) come_as_peer(&from, comm, bootstrap_id, export);
    read_oob(comm);
    mscc_handlers.on_lost_link(link_to_self);
    mscc_bootstrap_on_cancel(NULL,
                             &(mscc_message){.to = bootstrap_id, .cancel.status = MSCC_ERR_PEER});
    mscc_unlock();
    mscc_comm_destroy(comm);
    return 0;
}
