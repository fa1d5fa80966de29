// One pass over packed rows, in order or shuffled.
//
// Rows are visited a window at a time. Rows in memory are a single window, so their shuffle is uniform.
// Spilled rows are shuffled by blocks and then within each window, and a thread reads the next window
// meanwhile.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <future>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "data/rows.h"

namespace roundel::data {

using RowList = std::span<const std::byte* const>;

class Cursor {
 public:
  /// Shuffles if there is a seed, and starts after the first `skip` rows of the pass.
  Cursor(std::shared_ptr<const PackedRows> rows, std::optional<std::uint64_t> seed, std::size_t skip);
  ~Cursor();

  /// The next `count` rows, valid until the next call.
  RowList next(std::size_t count);

  /// In place of next(): where those rows stood when they were packed, counted from 0.
  std::vector<std::size_t> next_numbers(std::size_t count);

  /// Whether next(count) can return without waiting for the disk or for a shuffle.
  bool is_ready(std::size_t count) const { return count <= window_->rows - position_; }

  /// Starts to bring the next few rows into the cache.
  void prefetch() const;

 private:
  struct Window {
    Pages data;
    Pages order;
    std::vector<std::uint64_t> own_starts;
    const std::byte* base = nullptr;
    const std::uint64_t* starts = nullptr;
    std::size_t rows = 0;
  };
  struct Span {
    std::size_t first_block;
    std::size_t blocks;
    std::size_t bytes;
    std::size_t rows;
  };

  std::size_t place_at(std::size_t position) const;
  const std::byte* row_at(std::size_t position) const;
  void plan_windows();
  void read_ahead();
  void read(std::size_t index, Window& window) const;
  void shuffle(std::size_t index, Window& window) const;
  void advance();

  std::shared_ptr<const PackedRows> rows_;
  std::optional<std::uint64_t> seed_;
  std::size_t skip_;
  std::vector<std::uint32_t> block_order_;
  std::vector<Span> spans_;
  std::size_t next_span_ = 0;

  std::array<Window, 2> windows_;
  Window* window_ = windows_.data();
  std::size_t position_ = 0;
  std::vector<const std::byte*> batch_;
  std::vector<std::byte> carried_;  // The rows of a batch that came from earlier windows.

  std::atomic<bool> cancelled_ = false;
  std::future<void> reading_;  // Last, so that it is waited for before anything it uses goes.
};

/// Asks for the cache lines of a row's first `bytes`. The hardware finds the rest of a long row by itself.
inline void prefetch_row(const std::byte* row, std::size_t bytes) {
  bytes = bytes < 256 ? bytes : 256;
  for (std::size_t at = 0; at < bytes; at += 64) __builtin_prefetch(row + at);
  __builtin_prefetch(row + bytes - 1);
}

/// How many rows ahead of the one being copied are on their way.
inline constexpr std::size_t kPrefetchRows = 32;

}  // namespace roundel::data
