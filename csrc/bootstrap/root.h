/* The bootstrap root, through which a new communicator's ranks exchange their peer info. It is the
 * service thread of the process that opened the bootstrap: it checks that the ranks agree, and
 * sorts them into nodes. With several nodes, ranks then look up their remote peers, and the
 * bootstrap ends when all have said which nets they can use. All under the service lock. */
#pragma once

#include "control/service.h"

/* `of_child` has rank 0's members, if the group is made from a parent. Otherwise it is NULL. */
mscc_status mscc_bootstrap_open(uint64_t id, const mscc_membership *of_child);

/* For rank 0, when it begins an attempt and if that fails. Late joins of a failed one are refused,
 * and leave the next alone. */
void mscc_bootstrap_note_attempt(uint64_t id, const mscc_membership *members, bool has_failed);

/* A JOIN, a LOOK_UP or a READY. */
void mscc_bootstrap_on_message(mscc_link *link, const mscc_message *message);
/* False if this process is not the root of that bootstrap. The root itself gives no link. */
bool mscc_bootstrap_on_cancel(const mscc_link *link, const mscc_message *message);
void mscc_bootstrap_on_lost_link(const mscc_link *link);
void mscc_bootstrap_tick(void);
void mscc_bootstrap_on_fork(void);
