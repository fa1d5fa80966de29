#include "runtime/callers.h"

#include <atomic>
#include <tuple>

#include "net/fd.h"
#include "roundel/error.h"

namespace roundel::runtime {
namespace {

std::atomic<unsigned> callers = 0;

struct Caller {
  Caller() { ++callers; }
  ~Caller() { --callers; }
  bool inside = false;
};

thread_local Caller caller;

}  // namespace

CallScope::CallScope(unsigned forks) {
  if (forks != net::fork_count()) throw Error("a forked child cannot use its parent's group");
  if (caller.inside) throw Error("a collective was called from within another, perhaps by a signal handler");
  caller.inside = true;
}

CallScope::~CallScope() { caller.inside = false; }

void note_caller() { std::ignore = caller.inside; }

unsigned caller_count() { return callers; }

}  // namespace roundel::runtime
