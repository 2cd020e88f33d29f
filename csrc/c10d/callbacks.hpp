// The threads that complete futures, and so run users' callbacks. Those may wait for any other
// call, so they cannot run on the threads that make calls progress.
#pragma once

#include <functional>

namespace mscc {

// Tasks run one at a time and in order, unless one takes so long that it may be waiting for a later
// one, which is warned of. An `urgent` task starts at once.
void runCallback(std::function<void()> task, bool urgent);

bool onCallbackThread();

// Returns when no task is left.
void awaitCallbacks();

}  // namespace mscc
