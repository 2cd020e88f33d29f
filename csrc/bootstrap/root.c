#include "bootstrap/root.h"

#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "bootstrap/node_list.h"
#include "comm/shrinking.h"
#include "select/signature.h"

#define REMIND_EVERY (200 * MSCC_MS)
/* A larger group is reminded less often, so that the root's work does not grow with it. */
#define REMINDER_FOR_A_RANK MSCC_MS

#define ATTEMPTS_DIFFER_FOR (1000 * MSCC_MS)

enum { GIVEN_UP_KEPT = 16 };

typedef struct joiner {
    mscc_link *link; /* NULL until its rank has joined */
    mscc_peer_info info;
    bool awaited, told_absent;
    /* Set on a node's first rank: the node's ranks are `node_size` of `by_host`, from `node_at`. */
    int node_at, node_size, on_machine;
} joiner;

/* Survivors hear of a death at different times, so a rank may be an attempt ahead of rank 0 or
 * behind it. Its join waits until one of the two gives up. Only a lasting difference is a fault. */
typedef struct held_join {
    struct held_join *next;
    mscc_link *link;
    mscc_join join;
    int64_t since;
    bool is_told_losses;
} held_join;

typedef struct bootstrap {
    struct bootstrap *next;
    uint64_t id, hash;
    int world, first; /* from the first rank to join: its world size and its global rank */
    mscc_membership members;
    bool is_of_child;
    held_join *held;
    joiner *joiners;   /* by rank; the next two share its allocation */
    joiner **by_host;  /* in the order of compare_places */
    uint16_t *node_of; /* by rank */
    int awaited, awaited_when_told, awaited_when_all_told;
    int64_t told_at, all_told_at;
    bool joined; /* all have their rank tables, and the root awaits their READY */
    mscc_readiness readiness;
} bootstrap;

static bootstrap *bootstraps;

static bootstrap *find(uint64_t id) {
    bootstrap *found = bootstraps;
    while (found && found->id != id) found = found->next;
    return found;
}

static void tell(const joiner *target, mscc_message *message) {
    message->to = target->info.comm;
    if (target->link) mscc_link_send(target->link, message, -1);
}

static void tell_all(const bootstrap *self, mscc_message *message) {
    for (int rank = 0; rank < self->world; rank++) tell(&self->joiners[rank], message);
}

/* `answer` may be NULL. */
static void release_held(held_join **at, mscc_message *answer) {
    held_join *held = *at;
    *at = held->next;
    if (answer) tell(&(joiner){.link = held->link, .info = held->join.info}, answer);
    mscc_link_release(held->link);
    free(held);
}

static void end(bootstrap *self, mscc_message *outcome) {
    while (self->held) release_held(&self->held, &(mscc_message){.kind = MSCC_UNKNOWN});
    if (outcome) tell_all(self, outcome);
    for (int rank = 0; rank < self->world; rank++) mscc_link_release(self->joiners[rank].link);
    bootstrap **at = &bootstraps;
    while (*at != self) at = &(*at)->next;
    *at = self->next;
    free(self->joiners);
    free(self);
}

static mscc_message cancellation(mscc_status status) {
    return mscc_message_of_failure(MSCC_CANCEL, status, mscc_last_error());
}

static void cancel(bootstrap *self, mscc_status status) {
    mscc_message outcome = cancellation(status);
    end(self, &outcome);
}

mscc_status mscc_bootstrap_open(uint64_t id, const mscc_membership *of_child) {
    uint64_t hash = 0;
    MSCC_TRY(mscc_random(&hash, sizeof hash));
    bootstrap *self = calloc(1, sizeof *self);
    if (!self) return mscc_fail_errno("allocate a bootstrap");
    self->id = id;
    self->hash = hash;
    self->is_of_child = of_child != NULL;
    if (of_child) self->members = *of_child;
    self->next = bootstraps;
    bootstraps = self;
    return MSCC_OK;
}

/* Attempts to shrink a group share a bootstrap id, so a join may be meant for an earlier one. */
static uint64_t given_up[GIVEN_UP_KEPT];

static uint64_t attempt_of(uint64_t id, const mscc_membership *members) {
    return mscc_hash_more(id, &members->hash, sizeof members->hash);
}

void mscc_bootstrap_note_attempt(uint64_t id, const mscc_membership *members, bool has_failed) {
    static unsigned next;
    const uint64_t attempt = attempt_of(id, members);
    for (int i = 0; i < GIVEN_UP_KEPT; i++) {
        if (given_up[i] == attempt) given_up[i] = 0;
    }
    if (has_failed) given_up[next++ % GIVEN_UP_KEPT] = attempt;
}

static bool is_given_up(uint64_t id, const mscc_membership *members) {
    bool found = false;
    for (int i = 0; i < GIVEN_UP_KEPT; i++) found |= given_up[i] == attempt_of(id, members);
    return found;
}

/* ---- Who is missing -------------------------------------------------------------------------- */

static void await_all(bootstrap *self) {
    for (int rank = 0; rank < self->world; rank++) self->joiners[rank].awaited = true;
    self->awaited = self->world;
    self->awaited_when_told = self->awaited_when_all_told = 0;
}

/* Tells all who have joined, or only those who have never been told. */
static void tell_absent(bootstrap *self, bool all) {
    mscc_message message = {.kind = MSCC_ABSENT};
    for (int rank = 0; rank < self->world; rank++) {
        if (self->joiners[rank].awaited) mscc_ranks_add(&message.absent, rank);
    }
    for (joiner *target = self->joiners; target < self->joiners + self->world; target++) {
        if (all || !target->told_absent) tell(target, &message);
        target->told_absent = target->link != NULL;
    }
    self->awaited_when_told = self->awaited;
    self->told_at = mscc_now();
    if (!all) return;
    self->awaited_when_all_told = self->awaited;
    self->all_told_at = self->told_at;
}

/* Marks `rank` as arrived; true if it is the last. A large group is updated only on ticks. */
static bool check_off(bootstrap *self, int rank) {
    self->joiners[rank].awaited = false;
    if (--self->awaited == 0) return true;
    if (self->world <= MSCC_MAX_RANKS) tell_absent(self, true);
    return false;
}

static void remind(bootstrap *self, int64_t now) {
    if (now - self->told_at < REMIND_EVERY) return;
    const bool all = self->awaited != self->awaited_when_all_told &&
                     now - self->all_told_at >= self->world * REMINDER_FOR_A_RANK;
    if (all || self->awaited != self->awaited_when_told) tell_absent(self, all);
}

/* ---- Assigning ranks to nodes ---------------------------------------------------------------- */

static mscc_status compare_peer_infos(const bootstrap *self) {
    const mscc_peer_info *first = &self->joiners[0].info;
    for (int rank = 1; rank < self->world; rank++) {
        const mscc_peer_info *info = &self->joiners[rank].info;
        if (strcmp(first->version, info->version) != 0) {
            return mscc_fail(MSCC_ERR_MISMATCH,
                             "libmscc is version %s on rank %d but %s on rank %d; give all ranks "
                             "the same install",
                             first->version, first->global_rank, info->version, info->global_rank);
        }
        MSCC_TRY(mscc_settings_compare(&first->settings, first->global_rank, &info->settings,
                                       info->global_rank));
    }
    return MSCC_OK;
}

static bool share_machine(const joiner *one, const joiner *other) {
    return one->info.address.node == other->info.address.node;
}

static bool can_share_memory(const joiner *one, const joiner *other) {
    return share_machine(one, other) && one->info.host == other->info.host;
}

/* By machine, host and rank. */
static int compare_places(const void *left, const void *right) {
    const mscc_peer_info *one = &(*(joiner *const *)left)->info;
    const mscc_peer_info *other = &(*(joiner *const *)right)->info;
    if (one->address.node != other->address.node)
        return one->address.node < other->address.node ? -1 : 1;
    if (one->host != other->host) return one->host < other->host ? -1 : 1;
    return one->rank - other->rank;
}

/* Where in `by_host` the joiners that are `alike` with the one at `first` end. */
static int end_of(const bootstrap *self, int first, bool alike(const joiner *, const joiner *)) {
    int end = first + 1;
    while (end < self->world && alike(self->by_host[first], self->by_host[end])) end++;
    return end;
}

/* A host with too many ranks for one node is split into several of about the same size. */
static void form_nodes(bootstrap *self) {
    joiner **sorted = self->by_host;
    for (int rank = 0; rank < self->world; rank++) sorted[rank] = &self->joiners[rank];
    qsort((void *)sorted, (size_t)self->world, sizeof *sorted, compare_places);
    for (int at = 0, machine_at = 0, machine_end = 0, host_end = 0; at < self->world;) {
        if (at == machine_end) machine_end = end_of(self, machine_at = at, share_machine);
        if (at == host_end) host_end = end_of(self, at, can_share_memory);
        const uint64_t left = (uint64_t)(host_end - at);
        joiner *first = sorted[at];
        first->node_at = at;
        first->node_size = (int)mscc_divide_up(left, mscc_divide_up(left, MSCC_MAX_RANKS));
        first->on_machine = machine_end - machine_at;
        at += first->node_size;
    }
}

static int number_nodes(bootstrap *self) {
    int nodes = 0;
    for (const joiner *first = self->joiners; first < self->joiners + self->world; first++) {
        for (int i = 0; i < first->node_size; i++)
            self->node_of[self->by_host[first->node_at + i]->info.rank] = (uint16_t)nodes;
        nodes += first->node_size > 0;
    }
    return nodes;
}

/* `messages` is room for the node's rank table, and then the pages of the list of nodes. */
static void admit_node(const bootstrap *self, const joiner *first, mscc_message messages[],
                       int count) {
    joiner *const *members = self->by_host + first->node_at;
    *messages = (mscc_message){.kind = MSCC_RANK_TABLE,
                               .rank_table = {.count = (uint32_t)first->node_size,
                                              .on_machine = (uint32_t)first->on_machine,
                                              .hash = self->hash}};
    for (int i = 0; i < first->node_size; i++) messages->rank_table.infos[i] = members[i]->info;
    for (int i = 0; i < first->node_size; i++) {
        for (mscc_message *message = messages; message < messages + count - 1; message++) {
            message->to = members[i]->info.comm;
            if (members[i]->link) mscc_link_send_with_next(members[i]->link, message);
        }
        tell(members[i], &messages[count - 1]);
    }
}

static void admit_all(bootstrap *self) {
    const mscc_status status = compare_peer_infos(self);
    if (status != MSCC_OK) return cancel(self, status);
    form_nodes(self);
    const bool spans_nodes = number_nodes(self) > 1;
    const size_t most_pages = mscc_divide_up((uint64_t)self->world, MSCC_NODE_RUNS_A_PAGE);
    mscc_message *messages = malloc((1 + most_pages) * sizeof *messages);
    if (!messages) return cancel(self, mscc_fail_errno("allocate a bootstrap"));
    int count = 1;
    for (int rank = 0; spans_nodes && rank < self->world; count++) {
        messages[count] = (mscc_message){
            .kind = MSCC_NODES, .nodes = mscc_node_page_pack(self->node_of, self->world, &rank)};
    }
    for (const joiner *first = self->joiners; first < self->joiners + self->world; first++) {
        if (first->node_size > 0) admit_node(self, first, messages, count);
    }
    free(messages);
    if (!spans_nodes) return end(self, NULL);
    self->joined = true;
    await_all(self);
}

static const char *say_members(mscc_text *text, const mscc_membership *members, int world) {
    const int shown = MSCC_MIN_OF(world, (int)MSCC_COUNT(members->first));
    for (int i = 0; i < shown; i++) mscc_say(text, "%s%d", i == 0 ? "" : ", ", members->first[i]);
    return mscc_say(text, "%s", shown < world ? ", ..." : "");
}

static mscc_status admit(bootstrap *self, const mscc_join *join) {
    const int world = (int)join->world, global_rank = join->info.global_rank;
    if (!self->joiners) {
        self->joiners = calloc(join->world, sizeof(joiner) + sizeof(joiner *) + sizeof(uint16_t));
        if (!self->joiners) return mscc_fail_errno("allocate a bootstrap");
        self->by_host = (joiner **)(self->joiners + world);
        self->node_of = (uint16_t *)(self->by_host + world);
        self->world = world;
        self->first = global_rank;
        self->members = join->members;
        await_all(self);
    }
    if (world != self->world) {
        return mscc_fail(MSCC_ERR_MISMATCH, "the world size is %d on rank %d but %d on rank %d",
                         self->world, self->first, world, global_rank);
    }
    if (join->members.hash != self->members.hash) {
        return mscc_fail(MSCC_ERR_MISMATCH,
                         "ranks disagree on the members of a group: rank %d has [%s], but rank %d "
                         "has [%s]; every rank must create every group, in the same order",
                         self->first, say_members(MSCC_TEXT(128), &self->members, world),
                         global_rank, say_members(MSCC_TEXT(128), &join->members, world));
    }
    if (self->joiners[join->info.rank].link) {
        return mscc_fail(MSCC_ERR_MISMATCH, "two processes joined as rank %d", global_rank);
    }
    return MSCC_OK;
}

static void hold(bootstrap *self, mscc_link *link, const mscc_join *join) {
    held_join *held = malloc(sizeof *held);
    if (!held) return cancel(self, mscc_fail_errno("allocate a bootstrap"));
    *held = (held_join){self->held, mscc_link_retain(link), *join, mscc_now(), false};
    self->held = held;
}

/* With a `rank` of -1, all that came through the link. */
static void drop_held(bootstrap *self, const mscc_link *link, int rank) {
    for (held_join **at = &self->held; *at;) {
        if ((*at)->link == link && (rank < 0 || (int)(*at)->join.info.rank == rank)) {
            release_held(at, NULL);
        } else {
            at = &(*at)->next;
        }
    }
}

/* With a rank whose attempt is not rank 0's. False if rank 0 has yet to join. */
static bool exchange_losses(const bootstrap *self, mscc_link *link, const mscc_join *join) {
    if (!self->joiners || !self->joiners[0].link) return false;
    mscc_exchange_losses(mscc_comm_find(self->joiners[0].info.comm), link, join->info.comm);
    return true;
}

void mscc_bootstrap_tick(void) {
    const int64_t now = mscc_now();
    for (bootstrap *self = bootstraps, *next; self; self = next) {
        next = self->next;
        remind(self, now);
        for (held_join *held = self->held; held; held = held->next) {
            held->is_told_losses =
                held->is_told_losses || exchange_losses(self, held->link, &held->join);
        }
        const held_join *overdue = self->held;
        while (overdue && now - overdue->since < ATTEMPTS_DIFFER_FOR) overdue = overdue->next;
        if (!overdue || !self->joiners) continue;
        mscc_message refusal = cancellation(admit(self, &overdue->join));
        while (self->held) release_held(&self->held, &refusal);
        end(self, &refusal);
    }
}

static void on_join(bootstrap *self, mscc_link *link, const mscc_join *join) {
    if (self && is_given_up(self->id, &join->members)) {
        exchange_losses(self, link, join);
        self = NULL;
    }
    if (self && self->is_of_child && join->members.hash != self->members.hash)
        return hold(self, link, join);
    const mscc_status status = self ? admit(self, join) : MSCC_OK;
    if (!self || status != MSCC_OK) {
        mscc_message refusal = self ? cancellation(status) : (mscc_message){.kind = MSCC_UNKNOWN};
        refusal.to = join->info.comm;
        mscc_link_send(link, &refusal, -1);
        if (self) end(self, &refusal);
        return;
    }
    self->joiners[join->info.rank] = (joiner){.link = mscc_link_retain(link), .info = join->info};
    if (check_off(self, join->info.rank)) admit_all(self);
}

/* ---- Several nodes --------------------------------------------------------------------------- */

static void on_ready(bootstrap *self, int rank, const mscc_readiness *said) {
    mscc_readiness *all = &self->readiness;
    all->unusable |= said->unusable;
    all->has_adapter |= said->has_adapter;
    all->untested |= said->untested;
    for (size_t i = 0; i < MSCC_COUNT(all->objections); i++) {
        if (!*all->objections[i])
            memcpy(all->objections[i], said->objections[i], sizeof all->objections[i]);
    }
    if (!check_off(self, rank)) return;
    mscc_message go = {.kind = MSCC_GO, .go = *all};
    if (!mscc_needs_test(all)) return end(self, &go);
    tell_all(self, &go);
    all->untested = 0;
    await_all(self);
}

static void on_look_up(const bootstrap *self, int rank, const mscc_ranks *wanted) {
    mscc_message answer = {.kind = MSCC_ADDRESSES};
    MSCC_FOR_LISTED (peer, *wanted) {
        if (*peer >= self->world) return;
        const mscc_peer_info *info = &self->joiners[*peer].info;
        answer.addresses.of[peer - wanted->of] = (mscc_rank_address){info->address, info->comm};
    }
    tell(&self->joiners[rank], &answer);
}

void mscc_bootstrap_on_message(mscc_link *link, const mscc_message *message) {
    bootstrap *self = find(message->to);
    const int rank = (int)message->from;
    if (message->kind == MSCC_JOIN) return on_join(self, link, &message->join);
    if (!self || !self->joined || rank >= self->world || !self->joiners[rank].awaited) return;
    if (message->kind == MSCC_READY) return on_ready(self, rank, &message->ready);
    on_look_up(self, rank, &message->look_up);
}

/* A cancellation may be meant for an earlier attempt too. */
static bool is_from_joiner(const bootstrap *self, const mscc_link *link, uint32_t rank) {
    return (int)rank < self->world && self->joiners[rank].link == link;
}

bool mscc_bootstrap_on_cancel(const mscc_link *link, const mscc_message *message) {
    bootstrap *self = find(message->to);
    if (self) drop_held(self, link, (int)message->from);
    if (self && (!link || is_from_joiner(self, link, message->from)))
        end(self, &(mscc_message){.kind = MSCC_CANCEL, .cancel = message->cancel});
    return self != NULL;
}

void mscc_bootstrap_on_lost_link(const mscc_link *link) {
    for (bootstrap *self = bootstraps, *next; self; self = next) {
        next = self->next;
        drop_held(self, link, -1);
        for (int rank = 0; rank < self->world; rank++) {
            if (self->joiners[rank].link != link) continue;
            cancel(self, mscc_fail(MSCC_ERR_PEER,
                                   "rank %d died or exited while its group was being set up",
                                   self->joiners[rank].info.global_rank));
            break;
        }
    }
}

void mscc_bootstrap_on_fork(void) {
    bootstraps = NULL;
}
