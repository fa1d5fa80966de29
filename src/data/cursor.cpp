#include "data/cursor.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "data/shuffle.h"

namespace roundel::data {
namespace {

// Rows in order gain nothing from a large window, and the first batch waits for it.
constexpr std::size_t kOrderedWindowCost = std::size_t{8} << 20;
constexpr std::size_t kBlocksInFlight = 16;

}  // namespace

Cursor::Cursor(std::shared_ptr<const PackedRows> rows, std::optional<std::uint64_t> seed, std::size_t skip)
    : rows_(std::move(rows)), seed_(seed), skip_(skip) {
  if (!rows_->is_finished()) throw std::logic_error("these rows are still being packed");
  if (rows_->file() != nullptr) {
    plan_windows();
  } else {
    spans_.push_back({0, 0, 0, rows_->count()});
  }
  while (next_span_ < spans_.size() && skip_ >= spans_[next_span_].rows) skip_ -= spans_[next_span_++].rows;
}

Cursor::~Cursor() { cancelled_ = true; }

void Cursor::plan_windows() {
  block_order_.resize(rows_->blocks().size());
  std::size_t limit = rows_->window_cost();
  if (seed_) {
    permute(block_order_, derive_seed(*seed_, 0));
  } else {
    std::iota(block_order_.begin(), block_order_.end(), 0U);
    limit = std::min(limit, kOrderedWindowCost);
  }
  for (std::size_t i = 0; i < block_order_.size(); ++i) {
    const PackedRows::Block& block = rows_->blocks()[block_order_[i]];
    if (spans_.empty() ||
        rows_->cost_of(spans_.back().bytes + block.bytes, spans_.back().rows + block.rows) > limit) {
      spans_.push_back({i, 0, 0, 0});
    }
    spans_.back().blocks += 1;
    spans_.back().bytes += block.bytes;
    spans_.back().rows += block.rows;
  }
}

void Cursor::read(std::size_t index, Window& window) const {
  const Span& span = spans_[index];
  const auto block_at = [&](std::size_t i) { return rows_->blocks()[block_order_[span.first_block + i]]; };
  window.data.reserve(span.bytes);
  std::byte* to = window.data.data();
  for (std::size_t i = 0, expected = 0; i < span.blocks; to += block_at(i++).bytes) {
    if (cancelled_) return;
    for (; expected < std::min(span.blocks, i + kBlocksInFlight); ++expected) {
      rows_->file()->expect(block_at(expected).offset, block_at(expected).bytes);
    }
    rows_->file()->read(block_at(i).offset, {to, block_at(i).bytes});
  }
  window.base = window.data.data();
  if (rows_->layout().is_variable()) {
    window.own_starts.resize(span.rows);
    std::uint64_t at = 0;
    for (std::uint64_t& start : window.own_starts) {
      start = std::exchange(at, at + load<Count>(window.base + at));
    }
    window.starts = window.own_starts.data();
  }
  shuffle(index, window);
}

void Cursor::shuffle(std::size_t index, Window& window) const {
  window.rows = spans_[index].rows;
  if (!seed_) return;
  window.order.reserve(window.rows * sizeof(std::uint32_t));
  permute({reinterpret_cast<std::uint32_t*>(window.order.data()), window.rows},
          derive_seed(*seed_, index + 1));
}

void Cursor::read_ahead() {
  reading_ = std::async(std::launch::async,
                        [this, index = next_span_] { read(index, windows_[index % windows_.size()]); });
}

void Cursor::advance() {
  if (next_span_ == spans_.size()) throw std::out_of_range("a batch asks for more rows than there are");
  Window& next = windows_[next_span_ % windows_.size()];
  if (rows_->file() == nullptr) {
    next.base = rows_->data();
    next.starts = rows_->layout().is_variable() ? rows_->starts().data() : nullptr;
    shuffle(next_span_, next);
  } else if (reading_.valid()) {
    reading_.get();
  } else {
    read(next_span_, next);
  }
  window_ = &next;
  position_ = std::exchange(skip_, 0);
  if (++next_span_ < spans_.size()) read_ahead();
}

std::size_t Cursor::place_at(std::size_t position) const {
  return seed_ ? load<std::uint32_t>(window_->order.data(), static_cast<std::int64_t>(position)) : position;
}

const std::byte* Cursor::row_at(std::size_t position) const {
  const std::size_t row = place_at(position);
  return window_->base +
         (window_->starts != nullptr ? window_->starts[row] : row * rows_->layout().fixed_bytes());
}

RowList Cursor::next(std::size_t count) {
  batch_.resize(count);
  carried_.clear();
  std::size_t done = 0;
  // A window is overwritten as soon as it is left, so a batch that runs past its end takes a copy of the
  // rest.
  while (!is_ready(count - done)) {
    for (; position_ < window_->rows; ++position_, ++done) {
      const std::byte* row = row_at(position_);
      carried_.insert(carried_.end(), row, row + rows_->layout().size_of_row(row));
    }
    advance();
  }
  const std::byte* carried = carried_.data();
  for (std::size_t i = 0; i < done; carried += rows_->layout().size_of_row(carried)) batch_[i++] = carried;
  for (std::size_t i = done; i < count; ++i) batch_[i] = row_at(position_ + i - done);
  position_ += count - done;
  return batch_;
}

std::vector<std::size_t> Cursor::next_numbers(std::size_t count) {
  std::vector<std::size_t> firsts{0};  // Of each block.
  for (const PackedRows::Block& block : rows_->blocks()) firsts.push_back(firsts.back() + block.rows);
  std::vector<std::size_t> numbers(count);
  for (std::size_t& number : numbers) {
    while (!is_ready(1)) advance();
    number = place_at(position_++);
    if (rows_->file() == nullptr) continue;
    const std::uint32_t* block = &block_order_[spans_[next_span_ - 1].first_block];
    for (; number >= rows_->blocks()[*block].rows; ++block) number -= rows_->blocks()[*block].rows;
    number += firsts[*block];
  }
  return numbers;
}

void Cursor::prefetch() const {
  const std::size_t end = std::min(window_->rows, position_ + kPrefetchRows);
  for (std::size_t at = position_; at < end; ++at) prefetch_row(row_at(at), rows_->layout().fixed_bytes());
}

}  // namespace roundel::data
