#include "comm/report.h"

#include <inttypes.h>
#include <unistd.h>

#include "comm/fault_state.h"
#include "comm/remote_status.h"

static const char *comma(bool *is_first) {
    const bool was_first = *is_first;
    *is_first = false;
    return was_first ? "" : ", ";
}

static void say_field(mscc_text *text, const char *key, const char *value) {
    mscc_say(text, "\"%s\": ", key);
    mscc_say_quoted(text, value);
    mscc_say(text, ", ");
}

static const char *truth(bool value) {
    return value ? "true" : "false";
}

static uint64_t load(const uint64_t *counter) {
    return __atomic_load_n(counter, __ATOMIC_RELAXED);
}

static uint64_t waited_for(const mscc_comm *comm, int peer) {
    const mscc_member *member = &comm->members[peer];
    uint64_t nanoseconds = (uint64_t)member->waited;
    for (int engine = 0; engine < MSCC_ENGINES; engine++) {
        const mscc_tallies *tallies = comm->tallies[engine];
        const uint64_t *over_net = comm->net_waited[engine];
        if (tallies && member->local_rank >= 0)
            nanoseconds += load(&tallies->waited[member->local_rank]);
        if (over_net) nanoseconds += load(&over_net[peer]);
    }
    return nanoseconds;
}

/* Whole numbers only, since the program's locale may have a decimal comma. */
static void say_figures(mscc_text *text, const mscc_comm *comm) {
    const mscc_tallies *gpu = comm->tallies[MSCC_CUDA];
    mscc_say(text, "\"calls\": %" PRIu64 ", \"bytes\": %" PRIu64 ", \"waited_ns\": {",
             comm->calls + (gpu ? load(&gpu->replayed_calls) : 0),
             comm->bytes + (gpu ? load(&gpu->replayed_bytes) : 0));
    bool is_first = true;
    for (int peer = 0; peer < comm->size; peer++) {
        const uint64_t nanoseconds = peer == comm->rank ? 0 : waited_for(comm, peer);
        if (nanoseconds == 0) continue;
        mscc_say(text, "%s\"%d\": %" PRIu64, comma(&is_first), comm->members[peer].global_rank,
                 nanoseconds);
    }
    mscc_say(text, "}, ");
}

static void say_wait(mscc_text *text, const mscc_comm *comm, const mscc_open_wait *wait) {
    mscc_say(text, "{");
    say_field(text, "call", mscc_say_call(MSCC_TEXT(512), comm, wait->call));
    mscc_say(text, "\"ns\": %" PRId64 ", \"for\": [", wait->seen_at - wait->since);
    bool is_first = true;
    MSCC_FOR_LISTED (peer, wait->call.absent) {
        mscc_say(text, "%s{\"rank\": %d, \"process\": \"%016" PRIx64 "\", \"gpu_is_behind\": %s}",
                 comma(&is_first), comm->members[*peer].global_rank, mscc_process_of(comm, *peer),
                 truth(mscc_gpu_is_behind(comm, *peer, &wait->call)));
    }
    mscc_say(text, "]}");
}

static void say_group(mscc_text *text, const mscc_comm *comm) {
    mscc_say(text, "{\"id\": \"%016" PRIx64 "\", ", comm->hash);
    say_field(text, "name", *comm->full_name ? comm->full_name : comm->name);
    say_field(text, "description", comm->description);
    say_field(text, "error", comm->status == MSCC_OK ? "" : comm->faults->error);
    mscc_say(text,
             "\"rank\": %d, \"size\": %d, \"in_job\": %s, \"suspended\": %s, \"in_call\": %s, ",
             mscc_own_global_rank(comm), comm->size, truth(mscc_is_in_job(comm)),
             truth(comm->suspended), truth(comm->in_host_call));
    say_figures(text, comm);
    mscc_say(text, "\"waits\": [");
    bool is_first = true;
    MSCC_FOR_WAITS (wait, comm) {
        if (comm->status != MSCC_OK) break;
        mscc_say(text, "%s", comma(&is_first));
        say_wait(text, comm, wait);
    }
    mscc_say(text, "]}");
}

void mscc_say_report(mscc_text *text) {
    char host[256] = "";
    gethostname(host, sizeof host - 1);
    mscc_say(text, "{\"process\": \"%016" PRIx64 "\", \"pid\": %d, ", mscc_own_process(),
             (int)getpid());
    say_field(text, "host", host);
    mscc_entry last;
    if (mscc_flight_recorder_read(mscc_own_flight_recorder(), &last, 1) == 1) {
        say_field(text, "last_call", mscc_say_entry(MSCC_TEXT(512), &last));
        mscc_say(text, "\"last_call_ns\": %" PRId64 ", ", mscc_now() - last.at);
    }
    mscc_say(text, "\"groups\": [");
    bool is_first = true;
    for (const mscc_comm *comm = mscc_comms; comm; comm = comm->next) {
        mscc_say(text, "%s", comma(&is_first));
        say_group(text, comm);
    }
    mscc_say(text, "]}");
}

/* The bytes of an INQUIRY that come before its subject. */
static void say_credentials(mscc_text *text, const mscc_address *address) {
    mscc_message message = {.version = MSCC_PROTOCOL_VERSION, .kind = MSCC_INQUIRY};
    memcpy(message.inquiry.hello.secret, address->secret, sizeof address->secret);
    char hex[2 * offsetof(mscc_message, inquiry.subject) + 1] = "";
    for (size_t i = 0; i + 1 < sizeof hex; i++)
        hex[i] =
            "0123456789abcdef"[((const unsigned char *)&message)[i / 2] >> (i % 2 ? 0 : 4) & 15];
    say_field(text, "credentials", hex);
}

static void say_member(mscc_text *text, const mscc_comm *comm, int rank,
                       const mscc_address *address) {
    mscc_say(text, "{");
    if (comm->remote && address->endpoint.port != 0) {
        say_field(text, "address", mscc_service_spell(address, (char[MSCC_ENDPOINT_TEXT]){""}));
        say_credentials(text, address);
    }
    mscc_say(text, "\"rank\": %d, \"process\": \"%016" PRIx64 "\"}",
             comm->members[rank].global_rank, address->process);
}

void mscc_say_members(mscc_text *text) {
    bool is_first_group = true;
    mscc_say(text, "{");
    for (const mscc_comm *comm = mscc_comms; comm; comm = comm->next) {
        mscc_say(text, "%s\"%016" PRIx64 "\": [", comma(&is_first_group), comm->hash);
        bool is_first = true;
        for (int rank = 0; rank < comm->size; rank++) {
            const mscc_address *address = mscc_service_address_of(comm, rank);
            if (!address) continue;
            mscc_say(text, "%s", comma(&is_first));
            say_member(text, comm, rank, address);
        }
        mscc_say(text, "]");
    }
    mscc_say(text, "}");
}
