// Collectives that a framework's graph makes, on its own threads and without Python.
#pragma once

#include <exception>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "roundel/group.h"

namespace roundel::bindings {

/// A call without its tensors, as `roundel._graphs.calls` has written it into a graph.
struct GraphCall {
  /// Throws std::invalid_argument if the text is not one.
  explicit GraphCall(std::string_view text);

  Request request;
  int set_id = 0;
  bool is_weighted = false;  // Whether it takes the weight that an estimator has set for this step.
  bool is_ordered = false;   // Whether the framework keeps it in its place among the others.
};

/// Starts the call in the process set that has its id now. `done` is called once, whatever fails.
void start_graph_call(GraphCall call, ProcessSet::Completion done);

/// Whether another `site` of the same `run` of a program has had this name, so that the ranks could pair them
/// crosswise.
bool is_second_use(const std::string& name, std::int64_t run, const void* site);

inline std::size_t bytes_in(DType dtype, std::span<const std::int64_t> shape) {
  std::size_t bytes = size_of(dtype);
  for (const std::int64_t length : shape) bytes *= static_cast<std::size_t>(length);
  return bytes;
}

/// The order is that of `roundel._graphs.calls.Place`.
enum class Place : std::uint8_t { kRank, kLocalRank, kLocalSize, kSize, kIncluded, kIndex, kWeight };
int place_now(Place what, int set_id);

/// An error in the terms of Abseil's status, which both frameworks use.
struct GraphError {
  explicit GraphError(const std::exception_ptr& thrown);

  int code = 0;
  std::string message;
};

}  // namespace roundel::bindings
