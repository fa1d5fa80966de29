// The program's threads that have called into a group.
#pragma once

#include <cstdint>

namespace roundel::runtime {

enum class Errand : std::uint8_t { kCollective, kLetter };

/// Marks the calling thread as inside a call. A signal handler can run during a wait, and must not start
/// another, so a nested call throws roundel::Error. So does a call in a forked child of a group's process.
class CallScope {
 public:
  /// `forks` is net::fork_count() as it was when the group was made.
  explicit CallScope(unsigned forks, Errand errand = Errand::kCollective);
  ~CallScope();
  CallScope(const CallScope&) = delete;
  CallScope& operator=(const CallScope&) = delete;

 private:
  bool outermost_ = false;
};

/// Lets the calling thread use letters during a round, which is how an offload sets up its own transport.
class OffloadScope {
 public:
  OffloadScope();
  ~OffloadScope();
  OffloadScope(const OffloadScope&) = delete;
  OffloadScope& operator=(const OffloadScope&) = delete;
};

/// Declares that the program goes on while this thread waits, so that its waits are no sign of a deadlock.
void mark_background_thread();
bool is_background_thread();

/// Declares that this thread makes calls only on behalf of another, so it will not make a missing one itself.
void mark_helper_thread();

/// The seconds that the program's own threads have spent in calls. The clock starts when it is first read, so
/// that it costs other programs nothing.
double seconds_in_calls();

/// Counts this thread among the callers, as a CallScope does.
void note_caller();
/// How many callers are alive.
unsigned caller_count();

}  // namespace roundel::runtime
