#include "control/message.h"

#include <stdio.h>
#include <string.h>

#include "kernels/args/fifo.h"

_Static_assert(offsetof(mscc_message, hello) == 16,
               "a new header needs a new MSCC_PROTOCOL_VERSION");
_Static_assert(sizeof(mscc_peer_info) == 408, "so does new peer info, and so a new setting");

mscc_message mscc_message_of_failure(mscc_kind kind, mscc_status status, const char *text) {
    mscc_message message = {.kind = (uint16_t)kind};
    message.error.status = status;
    snprintf(message.error.text, sizeof message.error.text, "%s", text);
    return message;
}

size_t mscc_message_size(mscc_kind kind) {
    static const size_t bodies[] = {
#define MSCC_SIZE(kind, body, field) sizeof(body),
        MSCC_MESSAGES(MSCC_SIZE)
#undef MSCC_SIZE
    };
    return offsetof(mscc_message, hello) + bodies[kind];
}

#define ENDS(text) (memchr(text, '\0', sizeof(text)) != NULL)

static bool is_rank(int32_t rank) {
    return rank >= 0 && rank < MSCC_LARGEST_GROUP;
}

static bool is_departure(uint64_t presence) {
    return presence > MSCC_IS_HERE && presence <= MSCC_HAS_DIED;
}

static bool peer_info_is_sound(const mscc_peer_info *info) {
    return ENDS(info->version) && is_rank(info->rank);
}

static bool rank_table_is_sound(const mscc_rank_table *rank_table) {
    if (rank_table->count < 1 || rank_table->count > MSCC_MAX_RANKS) return false;
    for (uint32_t i = 0; i < rank_table->count; i++) {
        if (!peer_info_is_sound(&rank_table->infos[i])) return false;
        if (i > 0 && rank_table->infos[i].rank <= rank_table->infos[i - 1].rank) return false;
    }
    return rank_table->on_machine <= MSCC_LARGEST_GROUP;
}

static bool ranks_are_sound(const mscc_ranks *ranks) {
    if (!is_rank(ranks->count - (ranks->count > 0))) return false;
    MSCC_FOR_LISTED (rank, *ranks) {
        if (!is_rank(*rank)) return false;
    }
    return true;
}

static bool chain_is_sound(const mscc_wait_chain *chain) {
    if (chain->length < 1 || chain->length > MSCC_LONGEST_CHAIN) return false;
    for (uint32_t i = 0; i < chain->length; i++) {
        if (!ENDS(chain->of[i].group)) return false;
    }
    return chain->kind < MSCC_CAUSE_KINDS && ENDS(chain->last_call);
}

static bool map_request_is_sound(const mscc_map_request *request) {
    enum { MOST_PAGES = 1 << 22 };
    const uint64_t pages =
        request->bytes == 0 ? 0 : request->bytes / (request->page_bytes ?: request->bytes);
    return request->page < pages && pages <= MOST_PAGES;
}

bool mscc_comm_error_is_sound(const mscc_comm_error *error) {
    return error->status != MSCC_OK && error->status <= UINT8_MAX && ENDS(error->text);
}

static bool readiness_is_sound(const mscc_readiness *readiness) {
    for (size_t i = 0; i < MSCC_COUNT(readiness->objections); i++) {
        if (!ENDS(readiness->objections[i])) return false;
    }
    return true;
}

bool mscc_message_is_sound(const mscc_message *message, size_t bytes) {
    if (bytes < offsetof(mscc_message, hello) || message->version != MSCC_PROTOCOL_VERSION ||
        message->kind >= MSCC_KINDS || bytes != mscc_message_size((mscc_kind)message->kind) ||
        message->from >= MSCC_LARGEST_GROUP) {
        return false;
    }
    switch (message->kind) {
        case MSCC_JOIN:
            return peer_info_is_sound(&message->join.info) &&
                   message->join.world <= MSCC_LARGEST_GROUP &&
                   (uint64_t)message->join.info.rank < message->join.world;
        case MSCC_ABSENT: return ranks_are_sound(&message->absent);
        case MSCC_LOOK_UP: return ranks_are_sound(&message->look_up);
        case MSCC_LOSSES: return ranks_are_sound(&message->losses.origin_ranks);
        case MSCC_LEAVE: return is_departure(message->presence);
        case MSCC_DEPARTURE: return is_departure(message->departure.presence);
        case MSCC_MAP: return map_request_is_sound(&message->map);
        case MSCC_RANK_TABLE: return rank_table_is_sound(&message->rank_table);
        case MSCC_NODES: return message->nodes.count <= MSCC_NODE_RUNS_A_PAGE;
        case MSCC_READY:
        case MSCC_GO: return readiness_is_sound(&message->ready);
        case MSCC_ASK: return message->query.rank < MSCC_LARGEST_GROUP; /* it is echoed */
        case MSCC_STATUS_REPLY:
            return ENDS(message->status_reply.state) &&
                   chain_is_sound(&message->status_reply.chain);
        case MSCC_CONN:
            return message->conn.engine < MSCC_ENGINES &&
                   (message->conn.region <= MSCC_FOR_COLLECTIVES ||
                    message->conn.region == MSCC_FOR_A_NET_CONNECTION) &&
                   message->conn.socket < message->conn.sockets &&
                   message->conn.sockets <= MSCC_MOST_SOCKETS;
        case MSCC_CANCEL:
        case MSCC_COMM_ERROR: return mscc_comm_error_is_sound(&message->error);
        default: return true;
    }
}
