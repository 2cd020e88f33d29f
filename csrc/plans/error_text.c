#include "plans/error_text.h"

#include <string.h>

static void say_choice(mscc_text *text, const char *choices, int position) {
    while (position-- > 0) choices = strchr(choices, '|') + 1;
    mscc_say(text, "%.*s", (int)strcspn(choices, "|"), choices);
}

const char *mscc_say_step(mscc_text *text, const mscc_schedule *schedule, const mscc_step *step) {
    const mscc_json *source = mscc_json_member(step->origin, "at");
    mscc_say(text, "step %d of ", step->number);
    if (schedule->teams > 1) mscc_say(text, "team %d of ", step->team);
    mscc_say(text, "rank %d (a ", step->rank);
    say_choice(text, MSCC_VERBS, step->verb);
    if (source && source->text) return mscc_say(text, ", at %.200s)", source->text);
    return mscc_say(text, ", in line %u)", step->origin->line);
}

const char *mscc_say_chunk(mscc_text *text, mscc_chunk chunk) {
    say_choice(text, MSCC_BUFFERS, chunk.buffer);
    return mscc_say(text, "[%d] of rank %d", chunk.index, chunk.rank);
}

const char *mscc_say_node_sizes(mscc_text *text, const mscc_node_sizes *sizes) {
    for (int node = 0; node < sizes->nodes; node++)
        mscc_say(text, "%s%d", node == 0 ? "" : "+", sizes->of[node]);
    return text->at;
}
