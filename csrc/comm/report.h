/* What a process says of itself in JSON, for stats() and `python -m torch_mscc status`. Both are
 * under the service lock. */
#pragma once

#include "base/text.h"

/* Its communicators' progress and waits. docs/status.md has the format. */
void mscc_say_report(mscc_text *text);

/* By the id of each group, how to ask its ranks' processes. That holds their secrets. */
void mscc_say_members(mscc_text *text);
