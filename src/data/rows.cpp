#include "data/rows.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace roundel::data {
namespace {

constexpr std::size_t kKiB = 1024;
constexpr std::size_t kMiB = kKiB * kKiB;
constexpr std::size_t kMaxRowsInMemory = std::numeric_limits<std::uint32_t>::max();

/// One window is in use while the next is read. The rest of the limit is for batches and for the source.
std::size_t window_cost_for(std::size_t memory_limit) { return std::min(memory_limit / 3, 1024 * kMiB); }

/// Many blocks to a window mix better, and large ones read faster.
std::size_t block_cost_for(std::size_t window) {
  return std::clamp(window / 256, std::min(window / 16, 64 * kKiB), kMiB);
}

}  // namespace

PackedRows::PackedRows(Layout layout, std::size_t expected_rows, std::size_t memory_limit, OpenFile open_file)
    : layout_(std::move(layout)),
      memory_limit_(memory_limit),
      window_cost_(window_cost_for(memory_limit)),
      block_cost_(block_cost_for(window_cost_)),
      open_file_(std::move(open_file)) {
  if (expected_rows > memory_limit_ / cost_of(layout_.fixed_bytes(), 1)) {
    spill();
  } else {
    pages_.reserve(expected_rows * layout_.fixed_bytes());
  }
}

std::size_t PackedRows::cost_of(std::size_t bytes, std::size_t rows) const {
  return bytes + rows * (sizeof(std::uint32_t) + (layout_.is_variable() ? sizeof(std::uint64_t) : 0));
}

std::byte* PackedRows::room(std::size_t bytes) {
  pages_.reserve(held_ + bytes);
  return pages_.data() + held_;
}

void PackedRows::commit(std::size_t bytes) {
  const std::byte* rows = pages_.data() + held_;
  if (layout_.is_variable()) {
    for (std::size_t at = 0; at < bytes; at += load<Count>(rows + at), ++count_) {
      if (!file_) starts_.push_back(bytes_ + at);
    }
  } else {
    count_ += bytes / layout_.fixed_bytes();
  }
  held_ += bytes;
  bytes_ += bytes;
  if (file_) {
    add_to_blocks(rows, bytes);
    if (held_ >= kMiB) flush();
  } else if (cost() > memory_limit_ || count_ > kMaxRowsInMemory) {
    spill();
  }
}

void PackedRows::finish() {
  if (file_) {
    flush();
    pages_.release();
  }
  open_file_ = nullptr;
  is_finished_ = true;
}

void PackedRows::add_to_blocks(const std::byte* rows, std::size_t bytes) {
  for (std::size_t at = 0; at < bytes;) {
    if (blocks_.empty()) {
      blocks_.emplace_back();
    } else if (const Block last = blocks_.back(); cost_of(last.bytes, last.rows) >= block_cost_) {
      blocks_.push_back({last.offset + last.bytes});
    }
    const std::size_t size = layout_.size_of_row(rows + at);
    blocks_.back().bytes += size;
    blocks_.back().rows += 1;
    at += size;
  }
}

void PackedRows::spill() {
  file_ = open_file_();
  add_to_blocks(pages_.data(), held_);
  flush();
  pages_.release();
  starts_ = std::vector<std::uint64_t>();
}

void PackedRows::flush() {
  file_->append({pages_.data(), held_});
  held_ = 0;
}

}  // namespace roundel::data
