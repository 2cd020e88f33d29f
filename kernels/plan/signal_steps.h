/* A plan's signals and waits, and its puts to other nodes. The control warp does them all.
 *
 * A signal is a count of those so far in this call, from one team to one other. The memory ordering
 * is that of mscc_peer_barrier. Between nodes the proxy writes the count after the puts that were
 * posted before it. Such a call follows a barrier, so its last team can clear the counts for the
 * next. */
#pragma once

#include "kernels/internode/rail_peers.h"
#include "kernels/plan/operands.h"
#include "kernels/protocol/port.h"

MSCC_FN uint32_t mscc_count_of(uint32_t word, uint32_t pass) {
    return pass * MSCC_BYTE_OF(word, 4) + MSCC_BYTE_OF(word, 3);
}

MSCC_FN void mscc_post_puts(const mscc_run_of_plan *run, const mscc_operand *from, uint32_t count) {
    const mscc_plan_port *net = &run->plan->net;
    MSCC_FOR_ENTRIES (i, count) {
        const mscc_operand *to = &from[count + i];
        const mscc_port_request request = {
            net->partner[MSCC_HIGH_OF(to->word)],
            MSCC_NET_STAGING_REGION,
            (uint64_t)(mscc_range_at(run, &from[i]) - net->access.slots),
            (uint64_t)mscc_range_at(run, to),
            mscc_range_bytes(run, to),
            MSCC_NO_SIGNAL,
            MSCC_NO_SIGNAL,
            0};
        if (request.bytes != 0) mscc_port_post(&net->access.port, request);
    }
}

MSCC_FN void mscc_signal_net(const mscc_run_of_plan *run, const mscc_operand *signal) {
    const mscc_plan_port *net = &run->plan->net;
    const uint32_t row = run->copy * run->plan->pairs + MSCC_BYTE_OF(signal->word, 2);
    const mscc_port_request request = {net->partner[MSCC_HIGH_OF(signal->word)],
                                       MSCC_NET_STAGING_REGION,
                                       0,
                                       0,
                                       0,
                                       mscc_net_word(run->plan, row, net->own),
                                       signal->at + MSCC_WORDS_OF_PLANS,
                                       mscc_count_of(signal->word, run->pass)};
    mscc_port_post(&net->access.port, request);
}

MSCC_FN void mscc_send_signals(const mscc_team *team, const mscc_run_of_plan *run,
                               const mscc_operand *signals, uint32_t count, bool reaches_net) {
    MSCC_FOR_ENTRIES (i, count) {
        if (reaches_net && MSCC_KIND_OF(signals[i].word) == MSCC_A_NET_SIGNAL) {
            mscc_signal_net(run, &signals[i]);
        } else {
            mscc_store_release((uint64_t *)(signals[i].at + team->ll_buffer_at),
                               mscc_pack(mscc_count_of(signals[i].word, run->pass), team->flag));
        }
    }
    mscc_notify(team->call, mscc_everyone(team->call));
    if (reaches_net) mscc_port_nudge(&run->plan->net.access.port);
}

MSCC_FN void mscc_await_local_peer(mscc_team *team, mscc_operand wait, uint32_t count) {
    const uint32_t peer = MSCC_HIGH_OF(wait.word);
    mscc_spin spin = mscc_new_spin();
    mscc_packet signal;
    while (signal = mscc_load_acquire((const uint64_t *)(wait.at + team->ll_buffer_at)),
           mscc_flag_of(signal) != team->flag || (uint32_t)signal < count) {
        if (!mscc_keep_waiting(team, &spin, 1u << peer)) return;
    }
    if (MSCC_USUALLY((uint32_t)signal != MSCC_POISON)) return;
    mscc_report(team->call, mscc_number(team), MSCC_FAULT_POISONED, peer);
    team->failed = true;
}

MSCC_FN void mscc_await_word(mscc_team *team, const mscc_plan_port *net, uint64_t word,
                             uint32_t member, uint32_t count) {
    const mscc_partners partners = {team->call, &net->access, net->partner};
    const mscc_proxy_port *port = &net->access.port;
    mscc_spin spin = mscc_new_spin();
    while (!team->failed && mscc_load_acquire(&net->access.words[word]) < count) {
        if (!mscc_port_pause(port, &port->fifo->doorbell, &spin)) continue;
        spin.gone = mscc_look_for_partners(partners, mscc_number(team), 1u << member, spin.gone);
        team->failed = spin.gone == MSCC_GIVE_UP;
    }
}

MSCC_FN void mscc_await_signals(mscc_team *team, const mscc_run_of_plan *run,
                                const mscc_operand *waits, uint32_t count, bool reaches_net) {
    MSCC_FOR_ENTRIES (i, count) {
        const uint32_t word = waits[i].word, wanted = mscc_count_of(word, run->pass);
        if (reaches_net && MSCC_KIND_OF(word) == MSCC_A_NET_WAIT) {
            mscc_await_word(team, &run->plan->net, waits[i].at, MSCC_HIGH_OF(word), wanted);
        } else if (!team->failed) {
            mscc_await_local_peer(team, waits[i], wanted);
        }
    }
}

/* After the last pass. A rank may exit after its last call, so its signals must have left. */
MSCC_FN void mscc_close_port(mscc_team *team, const mscc_run_of_plan *run) {
    const mscc_plan_call *plan = run->plan;
    const mscc_plan_port *net = &plan->net;
    MSCC_FOR_ENTRIES (i, mscc_in_control_warp() ? run->length : 0) {
        const mscc_operand signal = run->table[i];
        if (MSCC_KIND_OF(signal.word) != MSCC_A_NET_SIGNAL) continue;
        mscc_await_word(team, net, signal.at + MSCC_WORDS_OF_PLANS, MSCC_HIGH_OF(signal.word),
                        mscc_count_of(signal.word, run->pass - 1));
    }
    if (!mscc_sync(team) || !mscc_is_last_through(&net->access.state->plan_teams, plan->call.teams))
        return;
    MSCC_FOR_LANES (i,
                    (uint32_t)plan->call.teams / plan->bytecode.teams * plan->pairs * plan->ranks) {
        mscc_store_relaxed(&net->access.words[MSCC_PLAN_WORDS_AT + i], 0);
        mscc_store_relaxed(&net->access.words[MSCC_PLAN_WORDS_AT + MSCC_WORDS_OF_PLANS + i], 0);
    }
}
