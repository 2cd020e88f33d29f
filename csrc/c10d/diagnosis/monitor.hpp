// Threads for what torch's tools want to hear of in the background: that a call has ended, and that
// a group has failed. They exist only while there is such work.
#pragma once

#include <functional>

namespace mscc {

// Calls `poll` every few milliseconds, until it returns true or throws. It may take the GIL.
void monitor(std::function<bool()> poll);

// Runs it on a thread of its own, or not at all if none can be started. It may take the GIL.
void runInBackground(std::function<void()> task);

// Without the GIL, before the interpreter goes down. Waits for tasks, and gives each poll one more
// turn.
void stopMonitoring();

}  // namespace mscc
