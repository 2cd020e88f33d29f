/* What every collective does, whatever its algorithm:
 *
 *   mscc_enter   learn the call's number
 *   mscc_greet   team 0 tells every rank the call's signature, and where its buffers are mapped
 *   mscc_hear    every team checks all greetings
 *   mscc_meet    a team meets its peers' teams of the same number, as often as the algorithm needs
 *   mscc_leave   count the call, or give up in a way that peers notice
 *
 * Why two halves are enough: a rank writes to a half again two calls later. By then it has heard
 * the call in between from every rank, and a rank greets only when its previous call is over. */
#pragma once

#include "kernels/arithmetic.h"
#include "kernels/wait.h"

#define MSCC_POISON 0xffffffffu  /* no signature's kind, and no step */
#define MSCC_OFFERS (1ull << 32) /* beside the kind: all of this rank's ranges are mapped */
#define MSCC_BALANCE_AT 33       /* and above that, what fits of mscc_call.balance */

MSCC_FN mscc_half *mscc_half_of(const mscc_team *team, uint32_t rank) {
    return (mscc_half *)(team->notes->arena[rank] + team->half_at);
}

/* The teams' shares add up to MSCC_TICKET, so a counter's quotient changes with the last of them,
 * and all teams of a call read the same number whatever the size of the grid. */
MSCC_FN uint64_t mscc_ticket_share(const mscc_team *team) {
    return team->index == 0 ? MSCC_TICKET + 1u - team->call->teams : 1;
}

/* Copies a mapping that the service thread has confirmed since we last looked. */
MSCC_COLD bool mscc_learn_mapping(const mscc_call *call, uint32_t ref, uint32_t peer) {
    const mscc_mapping *confirmed = &call->control->mappings[ref % MSCC_CACHE_SLOTS][peer];
    mscc_mapping *known = &call->state->mappings[ref % MSCC_CACHE_SLOTS][peer];
    if (mscc_load_acquire(&confirmed->ref) != ref) return false;
    mscc_store_relaxed(&known->shift, mscc_load_relaxed(&confirmed->shift));
    mscc_store_relaxed(&known->ref, ref);
    return true;
}

/* Notes the addresses at which `peer` finds the ranges that it needs of us. False if it has not
 * mapped one of them. */
MSCC_FN bool mscc_prepare_offer(mscc_team *team, uint32_t peer) {
    const mscc_call *call = team->call;
    const mscc_route *route = &call->route[peer];
    bool mapped = true;
    for (uint32_t side = 0; side < 2; side++) {
        const uint32_t needed = side == 0                     ? call->bulk_sends
                                : call->pattern == MSCC_RELAY ? call->bulk_recvs
                                                              : 0;
        const uint32_t ref = side == 0 ? route->send_ref : route->recv_ref;
        uint64_t address = side == 0 ? (uint64_t)route->send : (uint64_t)route->recv;
        if ((needed & ~mscc_self(call)) >> peer & 1) {
            const mscc_mapping *known = &call->state->mappings[ref % MSCC_CACHE_SLOTS][peer];
            mapped &= ref != 0 && (known->ref == ref || mscc_learn_mapping(call, ref, peer));
            address += known->shift;
        }
        team->notes->offer[side][peer] = address;
    }
    return mapped;
}

MSCC_FN void mscc_take_ticket(mscc_team *team) {
    const mscc_call *call = team->call;
    const uint64_t left = mscc_load_relaxed(&call->state->left),
                   failed = mscc_load_relaxed(&call->state->failed);
    const uint64_t number = mscc_add(&call->state->entered, mscc_ticket_share(team)) / MSCC_TICKET;
    team->notes->number = number;
    team->failed = failed != 0 || left / MSCC_TICKET != number;
    if (!team->failed) return;
    mscc_report(call, number, failed ? MSCC_FAULT_ABORTED : MSCC_FAULT_OVERLAP, call->rank,
                call->signature, call->signature);
}

/* False if the communicator has already failed. If `offering`, sets `*offers` in team 0 to whether
 * all peers map this call's buffers. No other team looks, so a mapping that is confirmed in
 * mid-launch cannot split the teams: all go by team 0's greeting. */
MSCC_FN bool mscc_enter(mscc_team *team, bool offering, bool *offers) {
    const mscc_call *call = team->call;
    bool unmapped = false;
    offering = offering && team->index == 0;
    if (mscc_lane() == mscc_lanes() - 1) mscc_take_ticket(team);
    MSCC_FOR_PEERS (peer, call) {
        team->notes->arena[peer] = (uint64_t)call->route[peer].arena;
        if (offering) unmapped |= !mscc_prepare_offer(team, peer);
    }
    *offers = offering && !mscc_any(unmapped);
    const bool healthy = mscc_sync(team);
    const uint64_t number = team->notes->number;
    team->flag = (uint32_t)(number % MSCC_FLAG_PERIOD) + 1;
    team->half_at = MSCC_DOORBELL_BYTES + (uint32_t)(number % 2) * call->layout.half_bytes;
    return healthy;
}

/* Whether this call's greetings have `field`. */
MSCC_FN bool mscc_says(const mscc_call *call, uint32_t field) {
    if (field == MSCC_SAYS_FACTOR) return call->reduction == MSCC_PREMUL_SUM;
    return field <= MSCC_SAYS_COUNT || (field < MSCC_SAYS && call->may_map);
}

MSCC_FN uint64_t mscc_count_for(const mscc_call *call, uint64_t route_bytes) {
    return call->per_pair ? route_bytes / call->per_pair : call->signature.count;
}

MSCC_FN uint64_t mscc_greeting_field(const mscc_team *team, uint32_t peer, uint32_t field,
                                     bool offers) {
    const mscc_call *call = team->call;
    if (field == MSCC_SAYS_KIND) {
        return call->signature.kind | (offers ? MSCC_OFFERS : 0) |
               (uint64_t)call->balance << MSCC_BALANCE_AT;
    }
    if (field == MSCC_SAYS_COUNT) return mscc_count_for(call, call->route[peer].send_bytes);
    if (field != MSCC_SAYS_FACTOR) return team->notes->offer[field - MSCC_SAYS_SEND][peer];
    const double factor =
        call->factor_at ? mscc_read_factor(call->dtype, call->factor_at) : call->factor;
    uint64_t bits;
    memcpy(&bits, &factor, sizeof bits);
    return bits;
}

/* Greetings are the work of the last lanes, which small messages leave idle. */
#define MSCC_FOR_GREETINGS(i, call, fields)           \
    for (uint32_t i = mscc_lanes() - 1 - mscc_lane(); \
         (i) < MSCC_MAX_RANKS * (fields) && (i) < (call)->world * (fields); (i) += mscc_lanes())

MSCC_FN void mscc_greet(mscc_team *team, bool offers) {
    const mscc_call *call = team->call;
    if (team->index != 0) return;
    MSCC_FOR_GREETINGS (i, call, MSCC_GREETING_FIELDS) {
        const uint32_t peer = i / MSCC_GREETING_FIELDS, field = i % MSCC_GREETING_FIELDS;
        if (!mscc_says(call, field)) continue;
        mscc_pair_store_on_entry(
            mscc_half_of(team, peer)->greeting[call->rank][field],
            mscc_pair_of(mscc_greeting_field(team, peer, field, offers), team->flag));
    }
}

MSCC_FN mscc_pair mscc_poll_field(const mscc_team *team, uint32_t peer, uint32_t field) {
    return mscc_pair_load_acquire(mscc_half_of(team, team->call->rank)->greeting[peer][field]);
}

/* Waits for the peer's whole signature, so that the message can show both sides. */
MSCC_COLD void mscc_report_mismatch(mscc_team team, uint32_t peer) {
    const mscc_call *call = team.call;
    mscc_patience patience = mscc_new_patience();
    mscc_pair kind, count;
    bool poisoned, whole;
    do {
        kind = mscc_poll_field(&team, peer, MSCC_SAYS_KIND);
        count = mscc_poll_field(&team, peer, MSCC_SAYS_COUNT);
        poisoned = kind.low == mscc_pack(MSCC_POISON, team.flag);
        whole = poisoned || (mscc_pair_has(kind, team.flag) && mscc_pair_has(count, team.flag));
    } while (!whole && mscc_keep_waiting(&team, &patience, 1u << peer));
    const mscc_signature ours = {mscc_count_for(call, call->route[peer].recv_bytes),
                                 call->signature.kind};
    const mscc_signature theirs = {mscc_pair_data(count), (uint32_t)kind.low};
    if (!whole) return;
    mscc_report(call, team.notes->number, poisoned ? MSCC_FAULT_POISONED : MSCC_FAULT_MISMATCH,
                peer, ours, theirs);
}

MSCC_FN bool mscc_agrees(const mscc_call *call, uint32_t peer, uint32_t field, uint64_t said) {
    if (field == MSCC_SAYS_KIND) return (uint32_t)said == call->signature.kind;
    return field != MSCC_SAYS_COUNT || said == mscc_count_for(call, call->route[peer].recv_bytes);
}

/* Waits for all greetings and checks their signatures. The verdict and the notes reach the other
 * lanes with the next mscc_sync. True, on some lane, if a rank's buffers are not all mapped. */
MSCC_FN bool mscc_hear(mscc_team *team) {
    const mscc_call *call = team->call;
    mscc_patience patience = mscc_new_patience();
    bool unmapped = false;
    uint32_t missing;
    do {
        missing = 0;
        MSCC_FOR_GREETINGS (i, call, MSCC_GREETING_FIELDS) {
            const uint32_t peer = i / MSCC_GREETING_FIELDS, field = i % MSCC_GREETING_FIELDS;
            if (!mscc_says(call, field)) continue;
            const mscc_pair pair = mscc_poll_field(team, peer, field);
            const uint64_t said = mscc_pair_data(pair);
            if (!mscc_pair_has(pair, team->flag)) {
                missing |= 1u << peer;
            } else if (mscc_agrees(call, peer, field, said)) {
                team->notes->heard[field][peer] = said;
                unmapped |= field == MSCC_SAYS_KIND && !(said & MSCC_OFFERS);
            } else {
                mscc_report_mismatch(*team, peer);
                team->failed = true;
            }
        }
    } while (mscc_keep_waiting(team, &patience, missing));
    return unmapped;
}

/* In the packet families a greeting without a factor is the bare signature. A small call's time
 * goes into fetching instructions, so that case has its own few, with no branch by field. */
MSCC_FN bool mscc_is_brief(const mscc_team *team) {
    return team->summing >= 0 || team->call->reduction != MSCC_PREMUL_SUM;
}

MSCC_FN mscc_pair mscc_brief_field(const mscc_team *team, uint32_t field) {
    const mscc_signature *signature = &team->call->signature;
    return mscc_pair_of(field == MSCC_SAYS_KIND ? signature->kind : signature->count, team->flag);
}

MSCC_FN void mscc_greet_for_packets(mscc_team *team) {
    if (!mscc_is_brief(team)) {
        mscc_greet(team, false);
    } else if (team->index == 0) {
        MSCC_FOR_GREETINGS (i, team->call, 2u) {
            mscc_pair_store_on_entry(mscc_half_of(team, i / 2)->greeting[team->call->rank][i % 2],
                                     mscc_brief_field(team, i % 2));
        }
    }
}

MSCC_FN void mscc_hear_for_packets(mscc_team *team) {
    if (!mscc_is_brief(team)) {
        mscc_hear(team);
        return;
    }
    mscc_patience patience = mscc_new_patience();
    uint32_t missing;
    do {
        missing = 0;
        MSCC_FOR_GREETINGS (i, team->call, 2u) {
            const mscc_pair ours = mscc_brief_field(team, i % 2);
            const mscc_pair theirs = mscc_poll_field(team, i / 2, i % 2);
            if (theirs.low == ours.low && theirs.high == ours.high) continue;
            if (mscc_pair_has(theirs, team->flag)) {
                mscc_report_mismatch(*team, i / 2);
                team->failed = true;
            }
            missing |= 1u << i / 2;
        }
    } while (mscc_keep_waiting(team, &patience, missing));
}

/* Follows mscc_hear and a sync. Only the receiver of a pair sees that their sizes differ. The
 * others see that the balances do not add up, and wait for its verdict instead of returning a
 * result. */
MSCC_COLD bool mscc_check_balance(mscc_team team) {
    const mscc_call *call = team.call;
    uint64_t sum = 0;
    for (uint32_t peer = 0; peer < call->world; peer++) {
        sum += team.notes->heard[MSCC_SAYS_KIND][peer] >> MSCC_BALANCE_AT << MSCC_BALANCE_AT;
    }
    mscc_patience patience = mscc_new_patience();
    while (sum != 0 && mscc_lane() == 0 &&
           mscc_keep_waiting(&team, &patience, mscc_everyone(call))) {
        continue;
    }
    return sum == 0;
}

/* Meets the same team of each rank in `peers`, for the `step`th time in this call, from 1.
 * Afterwards each sees what the other did before: the first sync orders all lanes before the
 * releases, each release pairs with a peer's acquire, and the last sync extends those to all. */
MSCC_FN bool mscc_meet(mscc_team *team, uint32_t peers, uint32_t step) {
    const mscc_call *call = team->call;
    peers &= ~mscc_self(call);
    if (!mscc_sync(team)) return false;
    MSCC_FOR_PEERS (peer, call) {
        if (!(peers >> peer & 1)) continue;
        mscc_store_release(&mscc_half_of(team, peer)->signal[team->index][call->rank],
                           mscc_pack(step, team->flag));
    }
    mscc_notify(call, peers);
    const mscc_packet *signals = mscc_half_of(team, call->rank)->signal[team->index];
    mscc_patience patience = mscc_new_patience();
    uint32_t missing;
    do {
        missing = 0;
        MSCC_FOR_PEERS (peer, call) {
            if (!(peers >> peer & 1)) continue;
            const mscc_packet signal = mscc_load_acquire(&signals[peer]);
            if (mscc_flag_of(signal) != team->flag || (uint32_t)signal < step) {
                missing |= 1u << peer;
            } else if ((uint32_t)signal == MSCC_POISON) {
                mscc_report(call, team->notes->number, MSCC_FAULT_POISONED, peer, call->signature,
                            call->signature);
                team->failed = true;
            }
        }
    } while (mscc_keep_waiting(team, &patience, missing));
    return mscc_sync(team);
}

/* A peer that is in a direct relay with us writes to our output until its team signals, or gives up
 * in turn. The memory may be reused once we leave, so we wait for that, but only for so long: the
 * peer may be dead. */
MSCC_FN void mscc_outwait_writer(const mscc_team *team, uint32_t peer) {
    enum { MOST_LOOKS = 1024 };
    const mscc_call *call = team->call;
    const mscc_pair kind = mscc_poll_field(team, peer, MSCC_SAYS_KIND);
    const mscc_pair count = mscc_poll_field(team, peer, MSCC_SAYS_COUNT);
    if (!mscc_pair_has(kind, team->flag) || !mscc_pair_has(count, team->flag) ||
        mscc_pair_data(kind) != (call->signature.kind | MSCC_OFFERS) ||
        mscc_pair_data(count) != call->signature.count) {
        return;
    }
    const mscc_packet *signal = &mscc_half_of(team, call->rank)->signal[team->index][peer];
    mscc_patience patience = mscc_new_patience();
    for (uint32_t looks = 0;
         looks < MOST_LOOKS && mscc_flag_of(mscc_load_acquire(signal)) != team->flag;) {
        looks += mscc_pause(call->route[call->rank].arena, &patience);
    }
}

/* Poisons this rank's greeting and this team's signal first. A late peer then never starts on our
 * buffers, and one that has started cannot take what it reads from now on for a result. */
MSCC_COLD void mscc_give_up(mscc_team team) {
    const mscc_call *call = team.call;
    MSCC_FOR_PEERS (peer, call) {
        if (peer == call->rank) continue;
        mscc_half *half = mscc_half_of(&team, peer);
        mscc_pair_store(half->greeting[call->rank][MSCC_SAYS_KIND],
                        mscc_pair_of(MSCC_POISON, team.flag));
        mscc_store_relaxed(&half->signal[team.index][call->rank],
                           mscc_pack(MSCC_POISON, team.flag));
        mscc_fence();
    }
    mscc_notify(call, mscc_everyone(call));
    MSCC_FOR_LANES (peer, call->may_map && call->pattern == MSCC_RELAY ? call->world : 0u) {
        if (peer != call->rank) mscc_outwait_writer(&team, peer);
    }
    mscc_sync(&team);
    for (uint32_t peer = 0; call->nan != 0 && peer < call->world; peer++) {
        const mscc_route *route = &call->route[peer];
        if (call->pattern == MSCC_REDUCE && peer != call->rank) continue; /* all the same range */
        const uint32_t tile = call->bulk_recvs >> peer & 1 ? call->tile : call->packet_tile;
        for (uint64_t at = (uint64_t)team.index * tile; at < route->recv_bytes;
             at += (uint64_t)call->teams * tile) {
            mscc_fill(route->recv + at, call->nan, mscc_clip(route->recv_bytes, at, tile));
        }
    }
}

/* The last team to leave wipes this call's half, so that no flag lives until it is used again.
 * Everything that peers put there has been awaited, and they come back only two calls later. */
MSCC_COLD void mscc_leave_and_wipe(mscc_team team) {
    const mscc_call *call = team.call;
    const uint64_t share = mscc_ticket_share(&team);
    const bool last = mscc_lane() == 0 &&
                      (mscc_add_ordered(&call->state->left, share) + share) % MSCC_TICKET == 0;
    if (!mscc_any(last)) return;
    mscc_packet *packets = (mscc_packet *)mscc_half_of(&team, call->rank);
    MSCC_FOR_LANES (i, call->layout.half_bytes / sizeof(mscc_packet)) {
        mscc_store_relaxed(&packets[i], 0);
    }
    mscc_fence();
}

MSCC_FN void mscc_leave(mscc_team *team, mscc_path path) {
    const mscc_call *call = team->call;
    if (!mscc_sync(team)) {
        mscc_give_up(*team);
    } else if (mscc_lane() == 0 && team->index == 0 && call->counted) {
        mscc_add(&call->state->calls[path], 1);
    }
    if (team->flag >= MSCC_FLAG_PERIOD - 1 && !team->failed) {
        mscc_leave_and_wipe(*team);
    } else if (mscc_lane() == 0) {
        mscc_add(&call->state->left, mscc_ticket_share(team));
    }
}
