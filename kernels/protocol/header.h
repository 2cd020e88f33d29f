/* What every collective does, whatever its algorithm:
 *
 *   mscc_take_ticket   ask for the call's number
 *   mscc_enter         learn it; loads in between overlap the asking
 *   mscc_greet         team 0 tells every rank the signature, and where its buffers are mapped
 *   mscc_hear          every team checks all greetings
 *   mscc_meet          a team meets its peers' teams of the same number, as often as it needs
 *   mscc_leave         count the call, or give up in a way that peers notice (finish.h)
 *
 * Why two halves are enough: a rank writes to a half again two calls later. By then it has heard
 * the call in between from every rank, and a rank ends a greeting only when its previous call is
 * over. */
#pragma once

#include "kernels/prims/arithmetic.h"
#include "kernels/protocol/wait.h"

#define MSCC_POISON 0xffffffffu  /* no signature's kind, and no step */
#define MSCC_OFFERS (1ull << 32) /* beside the kind: all of this rank's ranges are mapped */
#define MSCC_BALANCE_AT 33       /* and above that, what fits of mscc_call.balance */

MSCC_FN mscc_half *mscc_half_of(const mscc_team *team, uint32_t rank) {
    return (mscc_half *)(team->call->route[rank].arena + team->half_at);
}

MSCC_FN mscc_half *mscc_own_half(const mscc_team *team) {
    return (mscc_half *)(team->call->own.arena + team->half_at);
}

/* The teams' shares add up to MSCC_TICKET, so a counter's quotient changes with the last of them,
 * and all teams of a call read the same number whatever the size of the grid. */
MSCC_FN uint64_t mscc_ticket_share(const mscc_team *team) {
    return team->index == 0 ? MSCC_TICKET + 1u - team->call->teams : 1;
}

/* Adds to one of the state's counters, and returns its earlier value. An atomic addition costs the
 * host as much as a short sum, and a lone team there needs none. */
MSCC_FN uint64_t mscc_count(const mscc_team *team, uint64_t *counter, uint64_t value) {
    if (mscc_lanes() > 1 || team->call->teams > 1) return mscc_add(counter, value);
    const uint64_t earlier = mscc_load_relaxed(counter);
    mscc_store_relaxed(counter, earlier + value);
    return earlier;
}

/* On a GPU it is in the last warp but one, so that its loads overlap those of the peers' lanes. */
MSCC_FN bool mscc_is_doorkeeper(void) {
    return mscc_lane() == (mscc_lanes() > 64 ? mscc_lanes() - 64 : 0);
}

/* For a call that has been `posted`, this only recalls the ticket that an earlier kernel took. */
MSCC_FN mscc_ticket mscc_take_ticket(const mscc_team *team, bool posted) {
    mscc_state *state = team->call->state;
    mscc_ticket ticket = {0, 0, 0};
    if (!mscc_is_doorkeeper()) return ticket;
    ticket.entered = posted ? mscc_load_relaxed(&state->left)
                            : mscc_count(team, &state->entered, mscc_ticket_share(team));
    const mscc_pair both = mscc_pair_load(&state->left);
    ticket.left = both.low;
    ticket.failed = both.high;
    return ticket;
}

/* Whether the communicator had already failed, or another call was still running. */
MSCC_FN bool mscc_is_refused(mscc_ticket ticket) {
    return (ticket.failed | (ticket.entered ^ ticket.left) / MSCC_TICKET) != 0;
}

/* False if the ticket is refused. */
MSCC_FN bool mscc_enter(mscc_team *team, mscc_ticket ticket) {
    mscc_notes *notes = team->notes;
    bool refused = false;
    if (mscc_is_doorkeeper()) {
        const uint32_t number = (uint32_t)(ticket.entered / MSCC_TICKET);
        notes->ticket = ticket;
        notes->flag = number % MSCC_FLAG_PERIOD + 1;
        notes->half_at = MSCC_DOORBELL_BYTES + number % 2 * team->call->layout.half_bytes;
        refused = mscc_is_refused(ticket);
    }
    team->failed = mscc_any_of(team, refused);
    team->flag = notes->flag;
    team->half_at = notes->half_at;
    return !team->failed;
}

MSCC_COLD void mscc_report_refusal(const mscc_call *call, mscc_ticket ticket) {
    if (!mscc_is_doorkeeper() || !mscc_is_refused(ticket)) return;
    mscc_report(call, ticket.entered / MSCC_TICKET,
                ticket.failed ? MSCC_FAULT_ABORTED : MSCC_FAULT_OVERLAP, call->rank);
}

/* For a team that entered while the call before it could still be running, once that should be
 * over. The other lanes learn the answer with the next mscc_sync. */
MSCC_FN void mscc_check_ticket(mscc_team *team) {
    if (!mscc_is_doorkeeper()) return;
    const mscc_pair both = mscc_pair_load(&team->call->state->left);
    const mscc_ticket ticket = {team->notes->ticket.entered, both.low, both.high};
    if (MSCC_USUALLY(!mscc_is_refused(ticket))) return;
    mscc_report_refusal(team->call, ticket);
    team->failed = true;
}

/* What a greeting has beside a signature. */
typedef struct mscc_form {
    bool per_pair, addresses, factor;
} mscc_form;

MSCC_FN uint64_t mscc_count_for(const mscc_call *call, bool per_pair, uint64_t route_bytes) {
    return per_pair ? route_bytes >> call->element_shift : call->signature.count;
}

MSCC_FN uint64_t mscc_factor_bits(const mscc_call *call) {
    return call->factor_at ? mscc_read_factor(call->dtype, call->factor_at) : call->factor;
}

MSCC_FN bool mscc_greets(const mscc_team *team) {
    return mscc_is_greeter() & (team->index == 0);
}

/* Whether this call's half is wiped at its end, so that no flag lives until it is used again. */
MSCC_FN bool mscc_wipes(const mscc_team *team) {
    return team->flag >= MSCC_FLAG_PERIOD - 1;
}

/* The last team of a GPU's kernel to enter tells all ranks that none of them still needs room. No
 * rank waits for that, since teams may have to run in waves, so it could come after a wipe. */
MSCC_FN void mscc_announce_start(const mscc_team *team) {
    const mscc_call *call = team->call;
    if (mscc_lanes() == 1 || !mscc_is_greeter()) return;
    const uint64_t entered = team->notes->ticket.entered + mscc_ticket_share(team);
    if ((entered % MSCC_TICKET != 0) | call->posted | mscc_wipes(team)) return;
    MSCC_FOR_PEERS (peer, team) {
        mscc_store_relaxed(mscc_half_of(team, peer)->greeting[call->rank][MSCC_SAYS_STARTED],
                           mscc_pack(0, team->flag));
    }
}

/* These three are for the lanes of mscc_greets. The fields that begin a greeting mean nothing
 * without its end, so they may go while this rank's previous call is still running. */
MSCC_FN void mscc_begin_greeting(mscc_team *team, mscc_form form) {
    const mscc_call *call = team->call;
    MSCC_FOR_PEERS (peer, team) {
        mscc_packet(*fields)[2] = mscc_half_of(team, peer)->greeting[call->rank];
        const uint64_t count = mscc_count_for(call, form.per_pair, call->route[peer].send_bytes);
        mscc_pair_store(fields[MSCC_SAYS_COUNT], mscc_pair_of(count, team->flag));
        if (!form.addresses) continue;
        mscc_pair_store(fields[MSCC_SAYS_SEND],
                        mscc_pair_of(team->notes->offer[0][peer], team->flag));
        mscc_pair_store(fields[MSCC_SAYS_RECV],
                        mscc_pair_of(team->notes->offer[1][peer], team->flag));
    }
}

MSCC_FN void mscc_end_greeting(mscc_team *team, mscc_form form, bool offers) {
    const mscc_call *call = team->call;
    const uint64_t balance = form.per_pair ? call->balance : 0;
    const uint64_t kind =
        call->signature.kind | (offers ? MSCC_OFFERS : 0) | balance << MSCC_BALANCE_AT;
    MSCC_FOR_PEERS (peer, team) {
        mscc_packet(*fields)[2] = mscc_half_of(team, peer)->greeting[call->rank];
        if (form.factor) {
            mscc_pair_store(fields[MSCC_SAYS_FACTOR],
                            mscc_pair_of(mscc_factor_bits(call), team->flag));
        }
        mscc_pair_store_on_entry(fields[MSCC_SAYS_KIND], mscc_pair_of(kind, team->flag));
    }
}

MSCC_FN void mscc_greet(mscc_team *team, mscc_form form, bool offers) {
    mscc_begin_greeting(team, form);
    mscc_end_greeting(team, form, offers);
}

MSCC_FN const mscc_packet *mscc_field(const mscc_team *team, uint32_t peer, uint32_t field) {
    return mscc_own_half(team)->greeting[peer][field];
}

/* Waits for the peer's whole signature, so that the message can show both sides. */
MSCC_COLD void mscc_report_mismatch(mscc_team team, uint32_t peer) {
    const mscc_call *call = team.call;
    mscc_patience patience = mscc_new_patience();
    mscc_pair kind, count;
    bool poisoned, whole;
    do {
        kind = mscc_pair_load(mscc_field(&team, peer, MSCC_SAYS_KIND));
        count = mscc_pair_load(mscc_field(&team, peer, MSCC_SAYS_COUNT));
        poisoned = kind.low == mscc_pack(MSCC_POISON, team.flag);
        whole = poisoned || (mscc_pair_has(kind, team.flag) && mscc_pair_has(count, team.flag));
    } while (!whole && mscc_keep_waiting(&team, &patience, 1u << peer));
    const uint64_t ours = mscc_count_for(call, call->per_pair, call->route[peer].recv_bytes);
    const mscc_signature theirs = {mscc_pair_data(count), (uint32_t)kind.low};
    if (!whole) return;
    mscc_report_with(call, mscc_number(&team), poisoned ? MSCC_FAULT_POISONED : MSCC_FAULT_MISMATCH,
                     peer, ours, theirs);
}

/* Only the receiver of a pair sees that their sizes differ. The others see that the balances do not
 * add up, and wait for its verdict instead of returning a result. */
MSCC_COLD void mscc_await_verdict(mscc_team team) {
    mscc_patience patience = mscc_new_patience();
    while (!team.failed && mscc_keep_waiting(&team, &patience, mscc_everyone(team.call))) continue;
}

/* Notes one field of a peer's greeting. 0 if it has come. */
MSCC_FN uint32_t mscc_note(mscc_team *team, uint32_t peer, uint32_t field, mscc_pair said) {
    team->notes->heard[field][peer] = mscc_pair_data(said);
    return mscc_pair_lacks(said, team->flag);
}

typedef struct mscc_greeting {
    bool whole; /* or else some of it is still to come, and the rest means nothing */
    uint32_t balance, obstacles;
} mscc_greeting;

/* Looks once for a peer's greeting, and checks it. */
MSCC_FN mscc_greeting mscc_listen(mscc_team *team, mscc_form form, bool to_starts, uint32_t peer) {
    const mscc_call *call = team->call;
    const mscc_pair none = {0, 0};
    const mscc_pair count = mscc_pair_load(mscc_field(team, peer, MSCC_SAYS_COUNT));
    const mscc_pair send =
        form.addresses ? mscc_pair_load(mscc_field(team, peer, MSCC_SAYS_SEND)) : none;
    const mscc_pair recv =
        form.addresses ? mscc_pair_load(mscc_field(team, peer, MSCC_SAYS_RECV)) : none;
    const mscc_pair factor =
        form.factor ? mscc_pair_load(mscc_field(team, peer, MSCC_SAYS_FACTOR)) : none;
    const mscc_packet start = to_starts
                                  ? mscc_load_relaxed(mscc_field(team, peer, MSCC_SAYS_STARTED))
                                  : mscc_pack(0, team->flag);
    const mscc_pair kind = mscc_pair_load_acquire(mscc_field(team, peer, MSCC_SAYS_KIND));
    const mscc_greeting nothing = {false, 0, 0};
    if (!mscc_pair_has(kind, team->flag)) return nothing;
    const uint64_t expected = mscc_count_for(call, form.per_pair, call->route[peer].recv_bytes);
    const bool counts_differ =
        mscc_pair_has(count, team->flag) & (mscc_pair_data(count) != expected);
    const bool kinds_differ = (uint32_t)kind.low != call->signature.kind;
    if (MSCC_RARELY(kinds_differ | counts_differ)) {
        mscc_report_mismatch(*team, peer);
        team->failed = true;
    }
    uint32_t lacks = mscc_pair_lacks(count, team->flag);
    if (form.addresses) {
        lacks |= mscc_note(team, peer, MSCC_SAYS_SEND, send);
        lacks |= mscc_note(team, peer, MSCC_SAYS_RECV, recv);
    }
    if (form.factor) lacks |= mscc_note(team, peer, MSCC_SAYS_FACTOR, factor);
    const uint64_t said = mscc_pair_data(kind);
    const uint32_t obstacles = (said & MSCC_OFFERS ? 0u : MSCC_UNMAPPED) +
                               ((send.low | recv.low) % MSCC_VECTOR == 0 ? 0u : MSCC_UNALIGNED) +
                               (mscc_flag_of(start) == team->flag ? 0u : MSCC_UNSTARTED);
    const mscc_greeting greeting = {lacks == 0, (uint32_t)(said >> MSCC_BALANCE_AT << 1),
                                    obstacles};
    return greeting;
}

/* Waits for all greetings. The verdict and the notes reach the other lanes with the next mscc_sync.
 * Returns the obstacles that this lane has heard of. `to_starts` is for a kernel that may invite:
 * it listens for mscc_announce_start too, which usually comes within a look or two. */
MSCC_FN uint32_t mscc_hear_obstacles(mscc_team *team, mscc_form form, bool to_starts) {
    if (!mscc_is_greeter()) return 0;
    to_starts &= mscc_lanes() > 1;
    uint32_t spare_looks = 2;
    mscc_patience patience = mscc_new_patience();
    uint32_t missing, balances, obstacles;
    do {
        missing = balances = obstacles = 0;
        MSCC_FOR_PEERS (peer, team) {
            const mscc_greeting greeting = mscc_listen(team, form, to_starts, peer);
            missing |= (uint32_t)!greeting.whole << peer;
            balances += greeting.balance;
            obstacles += greeting.obstacles;
        }
    } while (!team->failed && (missing != 0 ? mscc_keep_waiting(team, &patience, missing)
                                            : obstacles >= MSCC_UNSTARTED && spare_looks-- != 0));
    /* For our own greeting and first packets. No rank can go on before all have greeted, and by now
     * those stores have drained, which a notice has to wait for. */
    mscc_notify(team->call, mscc_everyone(team->call));
    if (form.per_pair && MSCC_RARELY(mscc_sum_over_peers(balances) != 0)) {
        mscc_await_verdict(*team);
        team->failed = true;
    }
    return obstacles;
}

MSCC_FN void mscc_hear(mscc_team *team, mscc_form form) {
    mscc_hear_obstacles(team, form, false);
}

/* Lets the next kernel start if all teams of all ranks are running, as the greeters' `obstacles`
 * tell: the call then needs no more room on any GPU. */
MSCC_FN void mscc_invite(const mscc_team *team, uint32_t obstacles) {
    if (!mscc_is_greeter()) return;
    const uint32_t against = mscc_sum_over_peers(obstacles / MSCC_UNSTARTED + team->failed);
    if ((against == 0) & team->call->overlaps) mscc_invite_successor();
}

MSCC_FN void mscc_hear_and_invite(mscc_team *team, mscc_form form) {
    mscc_invite(team, mscc_hear_obstacles(team, form, true));
}

/* For the greeters. */
MSCC_FN void mscc_exchange_signals(mscc_team *team, uint32_t peers, uint32_t step, bool wrote) {
    const mscc_call *call = team->call;
    MSCC_FOR_PEERS (peer, team) {
        if (!(peers >> peer & 1)) continue;
        mscc_packet *signal = &mscc_half_of(team, peer)->signal[team->index][call->rank];
        if (wrote) {
            mscc_store_release(signal, mscc_pack(step, team->flag));
        } else {
            mscc_store_after_reads(signal, mscc_pack(step, team->flag));
        }
    }
    mscc_notify(call, peers);
    const mscc_packet *signals = mscc_own_half(team)->signal[team->index];
    mscc_patience patience = mscc_new_patience();
    uint32_t missing;
    do {
        missing = 0;
        MSCC_FOR_PEERS (peer, team) {
            if (!(peers >> peer & 1)) continue;
            const mscc_packet signal = mscc_load_acquire(&signals[peer]);
            if (mscc_flag_of(signal) != team->flag || (uint32_t)signal < step) {
                missing |= 1u << peer;
            } else if (MSCC_RARELY((uint32_t)signal == MSCC_POISON)) {
                mscc_report(call, mscc_number(team), MSCC_FAULT_POISONED, peer);
                team->failed = true;
                return;
            }
        }
    } while (missing != 0 && mscc_keep_waiting(team, &patience, missing));
}

/* Meets the same team of each rank in `peers`, for the `step`th time in this call, from 1. After
 * the next mscc_sync each knows that the other has finished its reads, and sees what it `wrote`, if
 * that is for peers: this sync orders all lanes before the signals, each signal pairs with a peer's
 * acquire, and the next sync extends those to all lanes. */
MSCC_FN void mscc_meet(mscc_team *team, uint32_t peers, uint32_t step, bool wrote) {
    if (mscc_sync(team) && mscc_is_greeter())
        mscc_exchange_signals(team, peers & ~mscc_self(team->call), step, wrote);
}
