// Ctrl-C while a graph waits in a collective.
//
// Python runs its handlers on the main thread, which is then inside the framework. So a handler in front of
// Python's own wakes a thread, which ends the wait. Python raises KeyboardInterrupt once the graph has
// failed.
#pragma once

#include <cstdint>

namespace roundel::bindings {

/// Needs the GIL. `give_up` is called without it, and only if Python's handler would raise KeyboardInterrupt.
void watch_graph_interrupts(void (*give_up)());

/// Returns the number that ends it.
std::uint64_t begin_graph_wait();
void end_graph_wait(std::uint64_t number);

}  // namespace roundel::bindings
