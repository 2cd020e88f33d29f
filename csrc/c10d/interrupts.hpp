// Lets Ctrl-C end a wait for a peer. Python runs its handlers only between bytecodes, so a thread
// that is waiting in libmscc, or for a kernel that is, would never get to them.
#pragma once

namespace mscc {

// With the GIL. Has SIGINT call mscc_interrupt whenever it is going to raise KeyboardInterrupt. A
// program that has set a handler of its own has no wait interrupted.
void watchInterrupts();

// Without the GIL, before the interpreter goes down.
void stopWatchingInterrupts();

}  // namespace mscc
