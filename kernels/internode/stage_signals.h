/* What a chunk waits for at a stage of a pipeline, and whom it tells when it has passed.
 *
 * Within the node a sender signals each chunk that it has pushed, and the receiver each slot that
 * it has emptied. These are packets of the call's LL buffer. Every one is awaited (see finish.h).
 *
 * Between nodes there are no credits. Each chunk has a message to and from every member of a level,
 * if only an empty one, and a rank starts chunk c only once c - in_flight has left its pipeline.
 * The peer had started that one, and so was done with c - 2 * in_flight, whose slot c takes. */
#pragma once

#include "kernels/internode/rail_peers.h"
#include "kernels/internode/stage_work.h"
#include "kernels/protocol/port.h"

/* ---- Within the node ------------------------------------------------------------------------- */

typedef enum mscc_node_signal { MSCC_PUSHED, MSCC_EMPTIED } mscc_node_signal;

/* The last rows, since a team that gives up poisons the one with its own number. */
MSCC_FN uint32_t mscc_signal_row(mscc_side side, mscc_node_signal signal) {
    return MSCC_MAX_TEAMS - 1 - (2 * side + signal);
}

/* Those of `ranks`, among this lane's, that have not signalled `count` chunks yet. */
MSCC_FN uint32_t mscc_poll_node(const mscc_team *team, uint32_t row, uint32_t ranks,
                                uint32_t count) {
    uint32_t missing = 0;
    MSCC_FOR_PEERS (peer, team) {
        if (!(ranks >> peer & 1)) continue;
        const mscc_packet said =
            mscc_load_acquire(&mscc_ll_buffer_from(team, peer)->signal[row][peer]);
        missing |= (uint32_t)(mscc_flag_of(said) != team->flag || (uint32_t)said < count) << peer;
    }
    return missing;
}

MSCC_FN void mscc_signal_node(const mscc_team *team, uint32_t row, uint32_t ranks, uint32_t count) {
    if (ranks == 0) return;
    MSCC_FOR_PEERS (peer, team) {
        if (!(ranks >> peer & 1)) continue;
        mscc_store_release(&mscc_ll_buffer_of(team, peer)->signal[row][team->call->rank],
                           mscc_pack(count, team->flag));
    }
    mscc_notify(team->call, ranks);
}

/* ---- Between nodes --------------------------------------------------------------------------- */

/* The first of two: 1 + the number of the peer's latest chunk, and of our latest that has left. */
MSCC_FN uint64_t mscc_rail_word(uint32_t peer, bool up) {
    return MSCC_RAIL_WORDS_AT + 4 * peer + 2 * up;
}

MSCC_FN uint64_t mscc_header_offset(mscc_pipeline_step step, uint32_t peer, bool incoming) {
    const uint64_t index = (mscc_slot_index(step) * MSCC_MOST_RAIL_PEERS + peer) * 2 + incoming;
    return index * sizeof(mscc_ll16);
}

MSCC_FN mscc_partners mscc_members_of(const mscc_pipeline *pipeline,
                                      const mscc_pipeline_stage *stage) {
    const mscc_partners partners = {&pipeline->call, &pipeline->net,
                                    &pipeline->geometry.peer_rank[stage->first_peer]};
    return partners;
}

/* The members, among this lane's, whose message has yet to come. Ours must also have left if it is
 * about to be overwritten, or is the last: a rank may exit after its call. */
MSCC_FN uint32_t mscc_poll_level(mscc_team *team, mscc_pipeline_step step) {
    const mscc_net_access *net = &step.pipeline->net;
    const bool flushes = step.stage->overwrites || step.chunk + 1 == step.pipeline->schedule.chunks;
    uint32_t missing = 0;
    MSCC_FOR_ENTRIES (member, step.stage->peers) {
        const uint32_t peer = step.stage->first_peer + member;
        const uint64_t *words = &net->words[mscc_rail_word(peer, step.stage->up)];
        const bool has_come = mscc_load_acquire(&words[0]) > step.number;
        const bool is_over = has_come && (!flushes || mscc_load_acquire(&words[1]) > step.number);
        missing |= (uint32_t)!is_over << member;
        if (!has_come || step.chunk != 0) continue;
        team->failed |= !mscc_check_partner(mscc_members_of(step.pipeline, step.stage), member,
                                            net->slots + mscc_header_offset(step, peer, true),
                                            team->call->signature.count);
    }
    return missing;
}

/* A peer that has made another call waits for a message on the way down. So a call that begins on
 * the way up signals its header as one. */
MSCC_FN mscc_port_request mscc_write_header(mscc_pipeline_step step, uint32_t peer) {
    const mscc_pipeline *pipeline = step.pipeline;
    const uint32_t theirs = pipeline->geometry.their_index[peer];
    const mscc_port_request request = {
        pipeline->geometry.peer_rank[peer],
        MSCC_NET_STAGING_REGION,
        mscc_header_offset(step, peer, false),
        mscc_header_offset(step, theirs, true),
        sizeof(mscc_ll16),
        step.stage->up ? mscc_rail_word(theirs, false) : MSCC_NO_SIGNAL,
        MSCC_NO_SIGNAL,
        step.number + 1};
    const mscc_ll16 header = {pipeline->call.signature.count, pipeline->call.signature.kind};
    mscc_ll16_store((mscc_packet *)(pipeline->net.slots + request.from), header);
    return request;
}

MSCC_FN mscc_port_request mscc_message_for(mscc_pipeline_step step, uint32_t peer) {
    const mscc_pipeline_geometry *geometry = &step.pipeline->geometry;
    const bool up = step.stage->up;
    const mscc_rail_message *message = &step.pipeline->schedule.message[up][peer];
    const mscc_port_request request = {geometry->peer_rank[peer],
                                       MSCC_NET_STAGING_REGION,
                                       mscc_slot_offset(step) + message->from,
                                       mscc_slot_offset(step) + message->to,
                                       message->bytes,
                                       mscc_rail_word(geometry->their_index[peer], up),
                                       mscc_rail_word(peer, up) + 1,
                                       step.number + 1};
    return request;
}

/* `step` is the exchange. Its peers are the last of those that get a header. */
MSCC_FN void mscc_post_level(mscc_pipeline_step step) {
    const mscc_proxy_port *port = &step.pipeline->net.port;
    const uint32_t end = step.stage->first_peer + step.stage->peers;
    const uint32_t headers = step.chunk == 0 ? step.stage->headers : 0;
    MSCC_FOR_LANES (i, headers != 0 ? headers : step.stage->peers) {
        const uint32_t peer = end - 1 - i;
        if (headers == 0) {
            mscc_port_post(port, mscc_message_for(step, peer));
        } else if (i < step.stage->peers) {
            mscc_port_post_both(port, mscc_write_header(step, peer), mscc_message_for(step, peer));
        } else {
            mscc_port_post(port, mscc_write_header(step, peer));
        }
    }
    mscc_port_nudge(port);
}

/* ---- Any stage ------------------------------------------------------------------------------- */

MSCC_FN mscc_side mscc_side_of(const mscc_pipeline_stage *stage) {
    return stage->kind <= MSCC_TAKE_INPUT ? MSCC_INPUT_SIDE : MSCC_OUTPUT_SIDE;
}

/* For the control warp: a mask of the local ranks, or of the level's members, among this lane's,
 * that the step is still waiting for. */
MSCC_FN uint32_t mscc_poll_step(mscc_team *team, mscc_pipeline_step step) {
    if (step.stage->kind == MSCC_EXCHANGE) return mscc_poll_level(team, step);
    if (step.stage->kind == MSCC_REDUCE_PART) return 0;
    const mscc_side side = mscc_side_of(step.stage);
    const mscc_node_exchange *exchange = &step.pipeline->schedule.exchange[side];
    if (!mscc_pushes(step.stage))
        return mscc_poll_node(team, mscc_signal_row(side, MSCC_PUSHED), exchange->sources,
                              step.chunk + 1);
    if (step.chunk < MSCC_NODE_SLOTS) return 0;
    return mscc_poll_node(team, mscc_signal_row(side, MSCC_EMPTIED), exchange->targets,
                          step.chunk + 1 - MSCC_NODE_SLOTS);
}

/* For the last team through a step. */
MSCC_FN void mscc_signal_step(const mscc_team *team, mscc_pipeline_step step) {
    const mscc_pipeline_stage *stage = step.stage;
    const mscc_pipeline_schedule *schedule = &step.pipeline->schedule;
    const mscc_side side = mscc_side_of(stage);
    const bool takes = stage->kind == MSCC_TAKE_INPUT || stage->kind == MSCC_TAKE_RESULT;
    if (mscc_pushes(stage)) {
        mscc_signal_node(team, mscc_signal_row(side, MSCC_PUSHED), schedule->exchange[side].targets,
                         step.chunk + 1);
    } else if (takes && step.chunk + MSCC_NODE_SLOTS < schedule->chunks) {
        mscc_signal_node(team, mscc_signal_row(side, MSCC_EMPTIED),
                         schedule->exchange[side].sources, step.chunk + 1);
    }
    if (stage->kind == MSCC_TAKE_RESULT || (++step.stage)->kind != MSCC_EXCHANGE) return;
    mscc_post_level(step);
}
