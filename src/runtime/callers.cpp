#include "runtime/callers.h"

#include <atomic>
#include <chrono>
#include <optional>
#include <tuple>
#include <utility>

#include "net/fd.h"
#include "roundel/error.h"

namespace roundel::runtime {
namespace {

using Clock = std::chrono::steady_clock;

std::atomic<unsigned> callers = 0;
std::atomic<bool> timing = false;
std::atomic<Clock::rep> ticks_in_calls = 0;

struct Caller {
  Caller() { ++callers; }
  ~Caller() { stop_counting(); }
  void stop_counting() { callers -= static_cast<unsigned>(std::exchange(counted, false)); }
  bool counted = true;
  bool inside = false;
  std::optional<Clock::time_point> entered;
};

thread_local Caller caller;
thread_local bool offloading = false;
thread_local bool in_background = false;

}  // namespace

CallScope::CallScope(unsigned forks, Errand errand) {
  if (forks != net::fork_count()) throw Error("a forked child cannot use its parent's group");
  if (offloading && errand == Errand::kLetter) return;
  if (offloading || caller.inside)
    throw Error("a collective was called from within another, perhaps by a signal handler");
  caller.inside = outermost_ = true;
  if (timing.load(std::memory_order_relaxed) && !in_background) caller.entered = Clock::now();
}

CallScope::~CallScope() {
  if (!outermost_) return;
  caller.inside = false;
  if (caller.entered) ticks_in_calls += (Clock::now() - *caller.entered).count();
  caller.entered.reset();
}

double seconds_in_calls() {
  timing = true;
  return std::chrono::duration<double>(Clock::duration(ticks_in_calls)).count();
}

OffloadScope::OffloadScope() { offloading = true; }
OffloadScope::~OffloadScope() { offloading = false; }

void mark_background_thread() { in_background = true; }
bool is_background_thread() { return in_background; }

void mark_helper_thread() { caller.stop_counting(); }

void note_caller() { std::ignore = caller.inside; }

unsigned caller_count() { return callers; }

}  // namespace roundel::runtime
