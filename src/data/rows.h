// A rank's packed rows: in memory while they fit the limit, and otherwise in a file, cut into blocks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "data/layout.h"
#include "data/storage.h"

namespace roundel::data {

/// Whether rows spill, and where blocks end, depend only on the rows and the limit, never on how they
/// arrived.
class PackedRows {
 public:
  struct Block {
    std::uint64_t offset = 0;
    std::size_t bytes = 0;
    std::size_t rows = 0;
  };
  using OpenFile = std::function<std::unique_ptr<SpillFile>()>;

  /// `open_file` is called at most once, here or in commit().
  PackedRows(Layout layout, std::size_t expected_rows, std::size_t memory_limit, OpenFile open_file);

  /// Room for whole rows, which count once they are committed.
  std::byte* room(std::size_t bytes);
  void commit(std::size_t bytes);

  /// Call after the last commit. From then on any number of threads may read.
  void finish();

  const Layout& layout() const { return layout_; }
  bool is_finished() const { return is_finished_; }
  std::size_t count() const { return count_; }

  /// The memory that these rows take, or would take, with what an epoch needs to shuffle them.
  std::size_t cost() const { return cost_of(bytes_, count_); }
  std::size_t cost_of(std::size_t bytes, std::size_t rows) const;

  // In memory.
  const std::byte* data() const { return pages_.data(); }
  const std::vector<std::uint64_t>& starts() const { return starts_; }  // Only of rows that vary in size.

  // Spilled.
  const SpillFile* file() const { return file_.get(); }
  const std::vector<Block>& blocks() const { return blocks_; }
  std::size_t window_cost() const { return window_cost_; }

 private:
  void add_to_blocks(const std::byte* rows, std::size_t bytes);
  void spill();
  void flush();

  Layout layout_;
  std::size_t memory_limit_;
  std::size_t window_cost_;
  std::size_t block_cost_;
  OpenFile open_file_;

  Pages pages_;
  std::size_t held_ = 0;  // Bytes in pages_.
  std::size_t bytes_ = 0;
  std::size_t count_ = 0;
  std::vector<std::uint64_t> starts_;
  std::unique_ptr<SpillFile> file_;
  std::vector<Block> blocks_;
  bool is_finished_ = false;
};

}  // namespace roundel::data
