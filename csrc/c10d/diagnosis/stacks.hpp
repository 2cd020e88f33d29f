// Prints the Python stacks of a rank that has held up a call until it timed out.
#pragma once

namespace mscc {

// With the GIL.
void prepareStackDumps();

// On a thread that is not Python's. It prints even if another never lets go of the GIL.
void dumpStacks();

}  // namespace mscc
