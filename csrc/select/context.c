#include "select/context.h"

#include "base/system.h"

size_t mscc_lay_out_scratch(mscc_select_context *context, size_t ll_slot_bytes,
                            size_t staging_bytes) {
    const size_t world = (size_t)context->topology.world;
    const bool may_start_early =
        context->grid.most == 1 || mscc_is_all_via_host(&context->topology);
    const size_t early_sets = may_start_early ? 2 : 0; /* see staged.h */
    const size_t sets = early_sets + 2 * (size_t)context->grid.most;
    const size_t packet_slot = ll_slot_bytes / world / MSCC_GRAIN * MSCC_GRAIN;
    const size_t ll_slots = world * 2 * packet_slot, half = sizeof(mscc_ll_buffer) + 2 * ll_slots;
    const size_t unpacked_at = MSCC_DOORBELL_BYTES + 2 * half;
    const size_t early_at = mscc_round_up(unpacked_at + ll_slots, 4096);
    const size_t room = staging_bytes / (sets * world),
                 unit = room >= MSCC_ROUND ? MSCC_ROUND : MSCC_GRAIN;
    const size_t staging_slot = MSCC_MAX_OF(room / unit * unit, (size_t)MSCC_GRAIN);
    const size_t staging_at = early_at + early_sets * world * staging_slot;
    context->layout = (mscc_layout){.ll_buffer_bytes = (uint32_t)half,
                                    .packet_slot = (uint32_t)packet_slot,
                                    .unpacked_at = (uint32_t)unpacked_at,
                                    .staging_at = (uint32_t)staging_at,
                                    .staging_slot = (uint32_t)staging_slot};
    return early_at + sets * world * staging_slot;
}
