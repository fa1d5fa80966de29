// The program's threads that have called into a group.
#pragma once

namespace roundel::runtime {

/// Marks the calling thread as inside a call. A signal handler can run during a wait, and must not start
/// another, so a nested call throws roundel::Error. So does a call in a forked child of a group's process.
class CallScope {
 public:
  /// `forks` is net::fork_count() as it was when the group was made.
  explicit CallScope(unsigned forks);
  ~CallScope();
  CallScope(const CallScope&) = delete;
  CallScope& operator=(const CallScope&) = delete;
};

/// Counts this thread among the callers, as a CallScope does.
void note_caller();
/// How many callers are alive.
unsigned caller_count();

}  // namespace roundel::runtime
