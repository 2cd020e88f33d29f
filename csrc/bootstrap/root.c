#include "bootstrap/root.h"

#include <stdlib.h>
#include <string.h>

#include "base/system.h"
#include "base/text.h"

#define REMIND_EVERY (200 * MSCC_MS)

typedef struct joiner {
    mscc_link *link; /* NULL until its rank has come */
    mscc_peer_info card;
    uint16_t node;
    bool awaited;
} joiner;

typedef struct bootstrap_id {
    struct bootstrap_id *next;
    uint64_t id;
    int world, first; /* as the first rank to come gave it */
    mscc_membership members;
    joiner *joiners;
    int awaited, awaited_when_told;
    int64_t told_at;
    bool joined; /* all have their rosters, and are getting ready */
    mscc_readiness readiness;
} bootstrap_id;

static bootstrap_id *bootstraps;

static bootstrap_id *find(uint64_t id) {
    bootstrap_id *found = bootstraps;
    while (found && found->id != id) found = found->next;
    return found;
}

static void tell(const joiner *guest, mscc_message *message) {
    message->to = guest->card.comm;
    if (guest->link) mscc_link_send(guest->link, message, -1);
}

static void tell_all(const bootstrap_id *hosted, mscc_message *message) {
    for (int rank = 0; rank < hosted->world; rank++) tell(&hosted->joiners[rank], message);
}

static void end(bootstrap_id *hosted, mscc_message *outcome) {
    if (outcome) tell_all(hosted, outcome);
    for (int rank = 0; rank < hosted->world; rank++) mscc_link_release(hosted->joiners[rank].link);
    bootstrap_id **at = &bootstraps;
    while (*at != hosted) at = &(*at)->next;
    *at = hosted->next;
    free(hosted->joiners);
    free(hosted);
}

static mscc_message cancellation(mscc_status status) {
    return mscc_message_of_failure(MSCC_CANCEL, status, mscc_last_error());
}

static void cancel(bootstrap_id *hosted, mscc_status status) {
    mscc_message outcome = cancellation(status);
    end(hosted, &outcome);
}

mscc_status mscc_bootstrap_open(uint64_t *id) {
    MSCC_TRY(mscc_random(id, sizeof *id));
    bootstrap_id *hosted = calloc(1, sizeof *hosted);
    if (!hosted) return mscc_fail_errno("allocate a meeting");
    hosted->id = *id;
    hosted->next = bootstraps;
    bootstraps = hosted;
    return MSCC_OK;
}

/* ---- Who is missing -------------------------------------------------------------------------- */

static void await_all(bootstrap_id *hosted) {
    for (int rank = 0; rank < hosted->world; rank++) hosted->joiners[rank].awaited = true;
    hosted->awaited = hosted->world;
    hosted->awaited_when_told = 0;
}

static void tell_absent(bootstrap_id *hosted) {
    mscc_message message = {.kind = MSCC_ABSENT};
    for (int rank = 0; rank < hosted->world; rank++) {
        if (hosted->joiners[rank].awaited) mscc_ranks_add(&message.absent, rank);
    }
    tell_all(hosted, &message);
    hosted->awaited_when_told = hosted->awaited;
    hosted->told_at = mscc_now();
}

/* True for the last. A large group is told only now and then. */
static bool check_off(bootstrap_id *hosted, int rank) {
    hosted->joiners[rank].awaited = false;
    if (--hosted->awaited == 0) return true;
    if (hosted->world <= MSCC_MAX_RANKS) tell_absent(hosted);
    return false;
}

void mscc_bootstrap_tick(void) {
    for (bootstrap_id *hosted = bootstraps; hosted; hosted = hosted->next) {
        if (hosted->awaited != hosted->awaited_when_told &&
            mscc_now() - hosted->told_at >= REMIND_EVERY) {
            tell_absent(hosted);
        }
    }
}

/* ---- Seating --------------------------------------------------------------------------------- */

static mscc_status compare_cards(const bootstrap_id *hosted) {
    const mscc_peer_info *first = &hosted->joiners[0].card;
    for (int rank = 1; rank < hosted->world; rank++) {
        const mscc_peer_info *card = &hosted->joiners[rank].card;
        if (strcmp(first->version, card->version) != 0) {
            return mscc_fail(MSCC_ERR_MISMATCH,
                             "libmscc is version %s on rank %d but %s on rank %d; give all ranks "
                             "the same install",
                             first->version, first->global_rank, card->version, card->global_rank);
        }
        MSCC_TRY(mscc_settings_compare(&first->settings, first->global_rank, &card->settings,
                                       card->global_rank));
    }
    return MSCC_OK;
}

static bool can_share_memory(const mscc_peer_info *one, const mscc_peer_info *other) {
    return one->address.node == other->address.node && one->host == other->host;
}

/* Makes node `node` of rank `first` and the next unseated ranks of its host. A host that has too
 * many for one node makes several of about one size. */
static void admit_node(bootstrap_id *hosted, int first, int node) {
    joiner *joiners = hosted->joiners;
    mscc_message message = {.kind = MSCC_RANK_TABLE};
    mscc_rank_table *rank_table = &message.rank_table;
    uint64_t left = 1;
    for (int rank = 0; rank < hosted->world; rank++) {
        rank_table->on_machine +=
            joiners[rank].card.address.node == joiners[first].card.address.node;
        left += rank > first && !joiners[rank].awaited &&
                can_share_memory(&joiners[rank].card, &joiners[first].card);
    }
    const uint64_t local_to_rank = mscc_divide_up(left, mscc_divide_up(left, MSCC_MAX_RANKS));
    for (int rank = first; rank_table->count < local_to_rank; rank++) {
        if (joiners[rank].awaited || !can_share_memory(&joiners[rank].card, &joiners[first].card))
            continue;
        joiners[rank].awaited = true;
        joiners[rank].node = (uint16_t)node;
        rank_table->cards[rank_table->count++] = joiners[rank].card;
    }
    for (uint32_t i = 0; i < rank_table->count; i++)
        tell(&joiners[rank_table->cards[i].rank], &message);
}

static void tell_nodes(const bootstrap_id *hosted) {
    for (int first = 0; first < hosted->world; first += MSCC_NODES_A_PAGE) {
        mscc_message page = {.kind = MSCC_NODES};
        for (int i = 0; i < MSCC_NODES_A_PAGE && first + i < hosted->world; i++) {
            page.nodes.of[i] = hosted->joiners[first + i].node;
        }
        tell_all(hosted, &page);
    }
}

static void admit_all(bootstrap_id *hosted) {
    const mscc_status status = compare_cards(hosted);
    if (status != MSCC_OK) return cancel(hosted, status);
    int nodes = 0;
    for (int rank = 0; rank < hosted->world; rank++) {
        if (!hosted->joiners[rank].awaited) admit_node(hosted, rank, nodes++);
    }
    if (nodes == 1) return end(hosted, NULL);
    hosted->joined = true;
    await_all(hosted);
    tell_nodes(hosted);
}

static const char *say_members(mscc_text *text, const mscc_membership *members, int world) {
    const int shown = MSCC_MIN_OF(world, (int)MSCC_COUNT(members->first));
    for (int i = 0; i < shown; i++) mscc_say(text, "%s%d", i == 0 ? "" : ", ", members->first[i]);
    return mscc_say(text, "%s", shown < world ? ", ..." : "");
}

static mscc_status admit(bootstrap_id *hosted, const mscc_join *join) {
    const int world = (int)join->world, global_rank = join->card.global_rank;
    if (!hosted->joiners) {
        hosted->joiners = calloc(join->world, sizeof(joiner));
        if (!hosted->joiners) return mscc_fail_errno("allocate a meeting");
        hosted->world = world;
        hosted->first = global_rank;
        hosted->members = join->members;
        await_all(hosted);
    }
    if (world != hosted->world) {
        return mscc_fail(MSCC_ERR_MISMATCH, "the world size is %d on rank %d but %d on rank %d",
                         hosted->world, hosted->first, world, global_rank);
    }
    if (join->members.hash != hosted->members.hash) {
        return mscc_fail(MSCC_ERR_MISMATCH,
                         "ranks disagree on the members of a group: rank %d has [%s], but rank %d "
                         "has [%s]; every rank must create every group, in the same order",
                         hosted->first, say_members(MSCC_TEXT(128), &hosted->members, world),
                         global_rank, say_members(MSCC_TEXT(128), &join->members, world));
    }
    if (hosted->joiners[join->card.rank].link) {
        return mscc_fail(MSCC_ERR_MISMATCH, "two processes joined as rank %d", global_rank);
    }
    return MSCC_OK;
}

static void on_join(bootstrap_id *hosted, mscc_link *link, const mscc_join *join) {
    const mscc_status status = hosted ? admit(hosted, join) : MSCC_OK;
    if (!hosted || status != MSCC_OK) {
        mscc_message refusal = hosted ? cancellation(status) : (mscc_message){.kind = MSCC_UNKNOWN};
        refusal.to = join->card.comm;
        mscc_link_send(link, &refusal, -1);
        if (hosted) end(hosted, &refusal);
        return;
    }
    hosted->joiners[join->card.rank] = (joiner){.link = mscc_link_retain(link), .card = join->card};
    if (check_off(hosted, join->card.rank)) admit_all(hosted);
}

/* ---- Several nodes --------------------------------------------------------------------------- */

static void on_ready(bootstrap_id *hosted, int rank, const mscc_readiness *said) {
    mscc_readiness *all = &hosted->readiness;
    all->unusable |= said->unusable;
    all->has_adapter |= said->has_adapter;
    if (!*all->objection) memcpy(all->objection, said->objection, sizeof all->objection);
    if (check_off(hosted, rank)) end(hosted, &(mscc_message){.kind = MSCC_GO, .go = *all});
}

void mscc_bootstrap_on_message(mscc_link *link, const mscc_message *message) {
    bootstrap_id *hosted = find(message->to);
    const int rank = (int)message->from;
    if (message->kind == MSCC_JOIN) return on_join(hosted, link, &message->join);
    if (!hosted || !hosted->joined || rank >= hosted->world || !hosted->joiners[rank].awaited)
        return;
    if (message->kind == MSCC_READY) return on_ready(hosted, rank, &message->ready);
    if (message->look_up >= (uint64_t)hosted->world) return;
    tell(&hosted->joiners[rank],
         &(mscc_message){.kind = MSCC_PEER_INFO, .card = hosted->joiners[message->look_up].card});
}

bool mscc_bootstrap_on_cancel(const mscc_message *message) {
    bootstrap_id *hosted = find(message->to);
    if (hosted) end(hosted, &(mscc_message){.kind = MSCC_CANCEL, .cancel = message->cancel});
    return hosted != NULL;
}

void mscc_bootstrap_on_lost_link(const mscc_link *link) {
    for (bootstrap_id *hosted = bootstraps, *next; hosted; hosted = next) {
        next = hosted->next;
        for (int rank = 0; rank < hosted->world; rank++) {
            if (hosted->joiners[rank].link != link) continue;
            cancel(hosted, mscc_fail(MSCC_ERR_PEER,
                                     "rank %d died or exited while its group was being set up",
                                     hosted->joiners[rank].card.global_rank));
            break;
        }
    }
}

void mscc_bootstrap_on_fork(void) {
    bootstraps = NULL;
}
