#include "control/message.h"

#include <stdio.h>
#include <string.h>

#include "kernels/args/fifo.h"

_Static_assert(offsetof(mscc_message, hello) == 16, "a new header needs a new MSCC_WIRE_VERSION");
_Static_assert(sizeof(mscc_card) == 288, "so does a new card, and so a new setting");

mscc_message mscc_message_of_failure(mscc_kind kind, mscc_status status, const char *text) {
    mscc_message message = {.kind = (uint16_t)kind};
    message.verdict.status = status;
    snprintf(message.verdict.text, sizeof message.verdict.text, "%s", text);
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

static bool card_is_sound(const mscc_card *card) {
    return ENDS(card->version) && is_rank(card->rank);
}

static bool roster_is_sound(const mscc_roster *roster) {
    if (roster->count < 1 || roster->count > MSCC_MAX_RANKS) return false;
    for (uint32_t i = 0; i < roster->count; i++) {
        if (!card_is_sound(&roster->cards[i])) return false;
        if (i > 0 && roster->cards[i].rank <= roster->cards[i - 1].rank) return false;
    }
    return roster->on_machine <= MSCC_LARGEST_GROUP;
}

static bool ranks_are_sound(const mscc_ranks *ranks) {
    if (!is_rank(ranks->count - (ranks->count > 0))) return false;
    MSCC_FOR_LISTED (rank, *ranks) {
        if (!is_rank(*rank)) return false;
    }
    return true;
}

static bool map_request_is_sound(const mscc_map_request *request) {
    enum { MOST_PAGES = 1 << 22 };
    const uint64_t pages =
        request->bytes == 0 ? 0 : request->bytes / (request->page_bytes ?: request->bytes);
    return request->page < pages && pages <= MOST_PAGES;
}

bool mscc_verdict_is_sound(const mscc_verdict *verdict) {
    return verdict->status != MSCC_OK && verdict->status <= UINT8_MAX && ENDS(verdict->text);
}

bool mscc_message_is_sound(const mscc_message *message, size_t bytes) {
    if (bytes < offsetof(mscc_message, hello) || message->version != MSCC_WIRE_VERSION ||
        message->kind >= MSCC_KINDS || bytes != mscc_message_size((mscc_kind)message->kind) ||
        message->from >= MSCC_LARGEST_GROUP) {
        return false;
    }
    switch (message->kind) {
        case MSCC_JOIN:
            return card_is_sound(&message->join.card) &&
                   message->join.world <= MSCC_LARGEST_GROUP &&
                   (uint64_t)message->join.card.rank < message->join.world;
        case MSCC_ABSENT: return ranks_are_sound(&message->absent);
        case MSCC_LEAVE: return is_departure(message->presence);
        case MSCC_DEPARTURE: return is_departure(message->departure.presence);
        case MSCC_MAP: return map_request_is_sound(&message->map);
        case MSCC_ROSTER: return roster_is_sound(&message->roster);
        case MSCC_READY:
        case MSCC_GO: return ENDS(message->ready.objection);
        case MSCC_ASK: return message->question.rank < MSCC_LARGEST_GROUP; /* it is echoed */
        case MSCC_TIDINGS: return ENDS(message->tidings.state);
        case MSCC_WIRE:
            return message->wire.engine < MSCC_ENGINES &&
                   (message->wire.region <= MSCC_DOCK_REGION ||
                    message->wire.region == MSCC_FOR_A_PIPE) &&
                   message->wire.socket < message->wire.sockets &&
                   message->wire.sockets <= MSCC_MOST_SOCKETS;
        case MSCC_CANCEL:
        case MSCC_VERDICT: return mscc_verdict_is_sound(&message->verdict);
        default: return true;
    }
}
