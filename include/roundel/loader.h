// Shuffled batches from the numeric columns of an Arrow stream.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "roundel/arrow_abi.h"

namespace roundel {

class Group;

struct LoaderOptions {
  /// The most rows in a batch on one rank.
  std::int64_t batch_size = 32;
  /// With a seed, each epoch has its own order. Without one, rows come as they arrived.
  std::optional<std::uint64_t> seed;
  /// Take only full batches, as many as the rank with the fewest rows has.
  bool drop_last = false;
  /// Stands in for nulls, which are otherwise an error.
  std::optional<float> fill_null;

  /// Past this many bytes the rows go to a file without a name.
  std::size_t memory_limit = std::numeric_limits<std::size_t>::max();
  /// Where that file is. Empty means the temporary folder.
  std::string spill_folder;

  /// With a group, construction is collective and all ranks take the same steps. Each keeps its own rows.
  Group* group = nullptr;
};

struct Batch {
  /// Zero only on a rank that has fewer rows than an epoch has steps.
  std::int64_t rows = 0;
  /// The rows of this step on all ranks. A rank's gradient has the weight rows / total_rows.
  std::int64_t total_rows = 0;
  /// For each output, a row-major matrix of `rows` by Loader::width().
  std::vector<std::vector<float>> outputs;
};

/// One pass over a loader's rows. It may outlive the loader, and is for one thread at a time.
class Epoch {
 public:
  Epoch(Epoch&&) noexcept;
  Epoch& operator=(Epoch&&) noexcept;
  ~Epoch();

  /// Fills `batch`, reusing its memory. False once every step has been taken.
  bool next(Batch& batch);

 private:
  friend class Loader;
  struct State;
  explicit Epoch(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

/// Immutable, and so thread-safe.
class Loader {
 public:
  /// Reads `stream`, a stream of record batches, to its end, and releases it whatever happens.
  ///
  /// Each of `outputs` names columns to lay side by side: numbers, booleans, or fixed-size lists of them.
  /// Throws std::invalid_argument for a missing column, a null, bad Arrow data, zero steps, or a value that
  /// float cannot hold; std::system_error if the stream or the disk fails; and std::runtime_error if any of
  /// these happened on another rank.
  Loader(ArrowArrayStream* stream, const std::vector<std::vector<std::string>>& outputs,
         const LoaderOptions& options = {});

  /// On this rank, and on all.
  std::int64_t rows() const;
  std::int64_t total_rows() const;
  /// The batches in an epoch, which is the same on every rank.
  std::int64_t steps() const;
  /// The values in one row of an output.
  std::int64_t width(std::size_t output) const;

  /// Every row exactly once, in an order that the seed, `number` and the rank decide.
  Epoch epoch(std::uint64_t number) const;

 private:
  friend class Epoch;
  struct Contents;

  std::shared_ptr<const Contents> contents_;
};

}  // namespace roundel
