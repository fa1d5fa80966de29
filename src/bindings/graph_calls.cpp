#include "bindings/graph_calls.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <charconv>
#include <mutex>
#include <utility>

#include "base/refuse.h"
#include "base/text.h"
#include "bindings/areas.h"
#include "bindings/graph_interrupts.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace roundel::bindings {
namespace {

constexpr int kUnknown = 2;
constexpr int kInvalidArgument = 3;
constexpr int kFailedPrecondition = 9;

// What Python last published.
struct Job {
  std::map<int, std::vector<int>> members;  // Empty before init().
  std::map<int, ProcessSet> sets;           // Those that this rank may call.
  std::map<int, std::string> refusals;      // Why it may not call some of its own.
  int rank = 0;
  std::vector<int> shown;  // By Place, up to kSize: what the program is told.
};

std::mutex mutex;
Job& job() {
  static auto* const instance = new Job;  // A framework's threads may outlive this library's destructors.
  return *instance;
}
std::atomic<double> weight = 1;

const std::vector<int>& members_of(int set_id) {
  if (job().members.empty()) throw Error("Roundel has not been initialized; call init() first");
  const auto found = job().members.find(set_id);
  if (found == job().members.end()) refuse("the process set with id ", set_id, " is not registered");
  return found->second;
}

ProcessSet set_with(int set_id) {
  const std::lock_guard lock(mutex);
  if (const auto found = job().sets.find(set_id); found != job().sets.end()) return found->second;
  members_of(set_id);
  if (job().refusals.contains(set_id)) refuse(job().refusals[set_id]);
  refuse("rank ", job().rank, " is not a member of the process set with id ", set_id);
}

template <typename T>
T take(std::string_view& text) {
  T value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  text.remove_prefix(end - text.data());
  if (error != std::errc() || !text.starts_with(' '))
    refuse("a graph has a call that is not one of Roundel's");
  text.remove_prefix(1);
  return value;
}

void publish(std::map<int, std::vector<int>> members, std::map<int, ProcessSet> sets,
             std::map<int, std::string> refusals, int rank, std::vector<int> shown) {
  Job other{std::move(members), std::move(sets), std::move(refusals), rank, std::move(shown)};
  const std::lock_guard lock(mutex);
  std::swap(job(), other);
}

void give_up() {
  std::unique_lock lock(mutex);
  std::map<int, ProcessSet> sets = job().sets;
  lock.unlock();
  if (!sets.empty()) sets.begin()->second.give_up("it was interrupted by a signal");
}

}  // namespace

GraphCall::GraphCall(std::string_view text) {
  request.kind = static_cast<Kind>(take<std::uint8_t>(text));
  request.op = static_cast<ReduceOp>(take<std::uint8_t>(text));
  request.prescale = take<double>(text);
  request.postscale = take<double>(text);
  request.root = take<int>(text);
  set_id = take<int>(text);
  is_weighted = take<int>(text) != 0;
  is_ordered = take<int>(text) != 0;
  request.name = text;
}

void start_graph_call(GraphCall call, ProcessSet::Completion done) {
  const ProcessSet::Completion counted = [done = std::move(done), wait = begin_graph_wait()](
                                             Result result, const std::exception_ptr& error) {
    end_graph_wait(wait);
    done(std::move(result), error);
  };
  try {
    if (call.is_weighted) call.request.weight = weight;
    // Ranks may come to the calls of different sets in different orders, so only one set may hold a thread.
    set_with(call.set_id).start(std::move(call.request), counted, /*may_wait=*/call.set_id == 0);
  } catch (const std::exception&) {
    counted({}, std::current_exception());
  }
}

bool is_second_use(const std::string& name, std::int64_t run, const void* site) {
  static auto* const latest = new std::map<std::string, std::pair<std::int64_t, const void*>>;
  const std::lock_guard lock(mutex);
  const auto before = std::exchange((*latest)[name], {run, site});
  return before.second != nullptr && before.first == run && before.second != site;
}

int place_now(Place what, int set_id) {
  if (what == Place::kWeight) return std::bit_cast<int>(static_cast<float>(weight));
  const std::lock_guard lock(mutex);
  if (what == Place::kIncluded && job().members.empty()) return set_id == 0 ? 1 : -1;
  const std::vector<int>& members = members_of(set_id);
  const auto mine = std::ranges::find(members, job().rank);
  if (what == Place::kIncluded) return mine != members.end() ? 1 : 0;
  if (what == Place::kIndex) return static_cast<int>(mine - members.begin());
  if (what == Place::kSize && set_id != 0) return static_cast<int>(members.size());
  return job().shown.at(static_cast<std::size_t>(what));
}

// Only text passes through a framework, so `roundel._errors` reads the kind of error from its start.
GraphError::GraphError(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    code = error.rank() ? kUnknown : kFailedPrecondition;
    message = concat("roundel[", error.rank() ? concat(*error.rank()) : "", "]:: ", error.what());
  } catch (const std::exception& error) {
    code = kInvalidArgument;
    message = concat("roundel:: ", error.what());
  }
}

void bind_graphs(nb::module_& module) {
  module.def("publish_to_graphs", publish, "members"_a, "sets"_a, "refusals"_a, "rank"_a, "shown"_a);
  module.def("set_graph_weight", [](double value) { weight = value; });
  module.def("watch_graph_interrupts", [] { watch_graph_interrupts(give_up); });
  bind_tensorflow(module);
  bind_xla(module);
}

}  // namespace roundel::bindings
