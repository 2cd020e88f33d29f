#include "core/meeting.h"

#include <stdlib.h>

#include "base/system.h"

typedef struct meeting {
    struct meeting *next;
    uint64_t id;
    int world, first; /* as the first rank to come gave it */
    uint32_t present;
    mscc_link *links[MSCC_MAX_RANKS];
    mscc_roster roster;
} meeting;

static meeting *meetings;

static meeting *find(uint64_t id) {
    meeting *found = meetings;
    while (found && found->id != id) found = found->next;
    return found;
}

static void tell_all(const meeting *hosted, mscc_message *message) {
    MSCC_FOR_RANKS (rank, hosted->present) {
        message->to = hosted->roster.cards[rank].comm;
        mscc_link_send(hosted->links[rank], message, -1);
    }
}

static void end(meeting *hosted, mscc_message *outcome) {
    tell_all(hosted, outcome);
    MSCC_FOR_RANKS (rank, hosted->present) mscc_link_release(hosted->links[rank]);
    meeting **at = &meetings;
    while (*at != hosted) at = &(*at)->next;
    *at = hosted->next;
    free(hosted);
}

static mscc_message cancellation(mscc_status status) {
    return mscc_message_of_failure(MSCC_CANCEL, status, mscc_last_error());
}

mscc_status mscc_meeting_open(uint64_t *id) {
    MSCC_TRY(mscc_random(id, sizeof *id));
    meeting *hosted = calloc(1, sizeof *hosted);
    if (!hosted) return mscc_fail_errno("allocate a meeting");
    hosted->id = *id;
    hosted->next = meetings;
    meetings = hosted;
    return MSCC_OK;
}

static mscc_status admit(meeting *hosted, int rank, const mscc_join *join) {
    const int world = (int)join->world, job_rank = (int)join->card.job_rank;
    if (hosted->present == 0) {
        hosted->world = world;
        hosted->first = job_rank;
    }
    if (world != hosted->world) {
        return mscc_fail(MSCC_ERR_MISMATCH, "the world size is %d on rank %d but %d on rank %d",
                         hosted->world, hosted->first, world, job_rank);
    }
    if (hosted->present >> rank & 1) {
        return mscc_fail(MSCC_ERR_MISMATCH, "two processes joined as rank %d", job_rank);
    }
    return MSCC_OK;
}

void mscc_meeting_on_join(mscc_link *link, const mscc_message *message) {
    meeting *hosted = find(message->to);
    const int rank = (int)message->from;
    const mscc_status status = hosted ? admit(hosted, rank, &message->join) : MSCC_OK;
    if (!hosted || status != MSCC_OK) {
        mscc_message refusal = hosted ? cancellation(status) : (mscc_message){.kind = MSCC_UNKNOWN};
        refusal.to = message->join.card.comm;
        mscc_link_send(link, &refusal, -1);
        if (hosted) end(hosted, &refusal);
        return;
    }
    hosted->present |= 1u << rank;
    hosted->links[rank] = mscc_link_retain(link);
    hosted->roster.cards[rank] = message->join.card;
    if (__builtin_popcount(hosted->present) == hosted->world) {
        end(hosted, &(mscc_message){.kind = MSCC_ROSTER, .roster = hosted->roster});
    } else {
        tell_all(hosted, &(mscc_message){.kind = MSCC_PRESENT, .present = hosted->present});
    }
}

bool mscc_meeting_on_cancel(const mscc_message *message) {
    meeting *hosted = find(message->to);
    if (hosted) end(hosted, &(mscc_message){.kind = MSCC_CANCEL, .cancel = message->cancel});
    return hosted != NULL;
}

void mscc_meeting_on_lost_link(const mscc_link *link) {
    for (meeting *hosted = meetings, *next; hosted; hosted = next) {
        next = hosted->next;
        for (int rank = 0; rank < MSCC_MAX_RANKS; rank++) {
            if (hosted->links[rank] != link) continue;
            mscc_message outcome = cancellation(
                mscc_fail(MSCC_ERR_PEER, "rank %d died or exited while its group was being set up",
                          (int)hosted->roster.cards[rank].job_rank));
            end(hosted, &outcome);
            break;
        }
    }
}

void mscc_meeting_on_fork(void) {
    meetings = NULL;
}
