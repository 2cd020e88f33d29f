/* usage: large_group RANKS RANKS_A_NODE blocks|turns|shuffled
 * A child process plays every rank of a large group over TCP, from joining to hanging up, against
 * this process's bootstrap root. Prints what that cost the root. */
#include <fcntl.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "bootstrap/node_list.h"
#include "bootstrap/root.h"
#include "check.h"
#include "control/service_state.h"
#include "control/tcp_framing.h"

enum { BOOTSTRAP = 77, PARTNERS = 15, USUAL_DESCRIPTOR_LIMIT = 1024 };

static int ranks, ranks_a_node;
static int sockets[MSCC_LARGEST_GROUP], machine_of[MSCC_LARGEST_GROUP];
static uint16_t expected_nodes[MSCC_LARGEST_GROUP];
static uint64_t received_bytes;

static void deal(const char *layout) {
    static int node_of_machine[MSCC_LARGEST_GROUP]; /* from 1 */
    uint64_t seed = 1;
    for (int rank = 0; rank < ranks; rank++) {
        const int other = strcmp(layout, "shuffled") == 0 ? (int)below(&seed, rank + 1) : rank;
        machine_of[rank] = machine_of[other];
        machine_of[other] =
            strcmp(layout, "turns") == 0 ? rank % (ranks / ranks_a_node) : rank / ranks_a_node;
    }
    for (int rank = 0, nodes = 0; rank < ranks; rank++) {
        int *node = &node_of_machine[machine_of[rank]];
        if (*node == 0) *node = ++nodes;
        expected_nodes[rank] = (uint16_t)(*node - 1);
    }
}

static void send_as(int rank, mscc_message *message) {
    message->version = MSCC_PROTOCOL_VERSION;
    message->from = (uint32_t)rank;
    message->to = BOOTSTRAP;
    const size_t size = mscc_message_size((mscc_kind)message->kind);
    CHECK(send(sockets[rank], message, size, 0) == (ssize_t)size);
}

static const mscc_message *receive_as(int rank, mscc_kind kind) {
    static mscc_message message;
    const size_t header = offsetof(mscc_message, hello);
    do {
        CHECK(recv(sockets[rank], &message, header, MSG_WAITALL) == (ssize_t)header);
        const size_t body = mscc_message_size((mscc_kind)message.kind) - header;
        CHECK(recv(sockets[rank], &message.hello, body, MSG_WAITALL) == (ssize_t)body);
    } while (message.kind == MSCC_ABSENT);
    received_bytes += mscc_message_size(kind);
    CHECK(message.kind == kind);
    return &message;
}

static void join(int rank, const mscc_net_interface *interface, const mscc_address *root) {
    OK(mscc_tcp_connect(interface, root->endpoint, true, &sockets[rank]));
    CHECK(fcntl(sockets[rank], F_SETFL, 0) == 0);
    mscc_message hello = {.kind = MSCC_HELLO};
    memcpy(hello.hello.secret, root->secret, sizeof root->secret);
    send_as(rank, &hello);
    receive_as(rank, MSCC_WELCOME);
    const mscc_peer_info info = {.address.node = (uint64_t)machine_of[rank],
                                 .comm = (uint64_t)rank,
                                 .rank = rank,
                                 .global_rank = rank};
    send_as(rank, &(mscc_message){.kind = MSCC_JOIN, .join = {(uint64_t)ranks, .info = info}});
}

static void learn_nodes(int rank) {
    static uint16_t node_of[MSCC_LARGEST_GROUP];
    const mscc_rank_table *table = &receive_as(rank, MSCC_RANK_TABLE)->rank_table;
    CHECK((int)table->count == ranks_a_node && (int)table->on_machine == ranks_a_node);
    for (uint32_t i = 0; i < table->count; i++) {
        CHECK(machine_of[table->infos[i].rank] == machine_of[rank]);
        CHECK(i == 0 || table->infos[i].rank > table->infos[i - 1].rank);
    }
    for (int known = 0; known < ranks;)
        CHECK(mscc_node_page_unpack(&receive_as(rank, MSCC_NODES)->nodes, node_of, ranks, &known));
    CHECK(memcmp(node_of, expected_nodes, (size_t)ranks * sizeof *node_of) == 0);
}

static void look_up_partners(int rank) {
    mscc_message message = {.kind = MSCC_LOOK_UP};
    for (int i = 0; i < PARTNERS; i++) mscc_ranks_add(&message.look_up, (rank + i) % ranks);
    send_as(rank, &message);
    const mscc_rank_address *found = receive_as(rank, MSCC_ADDRESSES)->addresses.of;
    for (int i = 0; i < PARTNERS; i++) CHECK((int)found[i].comm == message.look_up.of[i]);
}

static void play_ranks(const mscc_net_interface *interface, const mscc_address *root) {
    for (int rank = 0; rank < ranks; rank++) join(rank, interface, root);
    for (int rank = 0; rank < ranks; rank++) {
        learn_nodes(rank);
        look_up_partners(rank);
        send_as(rank, &(mscc_message){.kind = MSCC_READY});
    }
    for (int rank = 0; rank < ranks; rank++) {
        receive_as(rank, MSCC_GO);
        close(sockets[rank]);
    }
    printf("%llu bytes a rank\n", (unsigned long long)received_bytes / (unsigned)ranks);
    fflush(stdout);
}

static int links_left(void) {
    mscc_lock();
    const int count = mscc_service.link_count;
    mscc_unlock();
    return count;
}

int main(int argc, char **argv) {
    CHECK(argc == 4);
    ranks = (int)number_argument(argv, 1);
    ranks_a_node = (int)number_argument(argv, 2);
    deal(argv[3]);
    struct rlimit files;
    CHECK(getrlimit(RLIMIT_NOFILE, &files) == 0);
    files.rlim_cur = USUAL_DESCRIPTOR_LIMIT;
    CHECK(setrlimit(RLIMIT_NOFILE, &files) == 0);

    mscc_address root;
    mscc_service_listen_net(NULL, "lo");
    mscc_lock();
    OK(mscc_service_start(&root));
    OK(mscc_bootstrap_open(BOOTSTRAP, NULL));
    const mscc_net_interface interface = *mscc_service_net_interface();
    mscc_unlock();
    if (fork() == 0) {
        play_ranks(&interface, &root);
        _Exit(0);
    }
    int status = 0;
    CHECK(wait(&status) > 0 && status == 0);
    while (links_left() > 0) mscc_sleep(20 * MSCC_MS);
    printf("%.2f s of CPU\n", (double)clock() / CLOCKS_PER_SEC);
}
