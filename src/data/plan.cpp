#include "data/plan.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

namespace roundel::data {

std::vector<Transfer> plan_balance(std::span<const std::int64_t> counts) {
  if (counts.empty()) return {};
  const std::int64_t total = std::accumulate(counts.begin(), counts.end(), std::int64_t{0});
  const std::int64_t share = total / std::ssize(counts);
  std::int64_t spare = total % std::ssize(counts);

  // The rows that do not divide stay with ranks that have them already, as far as there are such ranks.
  std::vector<std::int64_t> surplus;
  for (const std::int64_t count : counts) surplus.push_back(count - share);
  for (const bool has_more : {true, false}) {
    for (std::size_t rank = 0; rank < counts.size() && spare > 0; ++rank) {
      if ((counts[rank] > share) != has_more) continue;
      --surplus[rank];
      --spare;
    }
  }

  std::vector<Transfer> transfers;
  std::size_t to = 0;
  for (std::size_t from = 0; from < counts.size(); ++from) {
    while (surplus[from] > 0) {
      while (surplus[to] >= 0) ++to;
      const std::int64_t rows = std::min(surplus[from], -surplus[to]);
      transfers.push_back({static_cast<int>(from), static_cast<int>(to), rows});
      surplus[from] -= rows;
      surplus[to] += rows;
    }
  }
  return transfers;
}

BatchPlan::BatchPlan(std::span<const std::int64_t> counts, int rank, std::int64_t batch_size, bool balanced,
                     bool drop_last)
    : batch_size_(batch_size) {
  if (batch_size < 1 || rank < 0 || rank >= std::ssize(counts)) {
    throw std::invalid_argument("a batch plan needs a positive batch size and a rank that exists");
  }
  const auto [smallest, largest] = std::ranges::minmax(counts);
  steps_ = largest / batch_size + (largest % batch_size != 0 ? 1 : 0);
  rows_ = counts[static_cast<std::size_t>(rank)];
  if (drop_last) {
    steps_ = smallest / batch_size;
    rows_ = steps_ * batch_size;
  }
  fills_in_order_ = balanced && rows_ >= 2 * steps_;
}

std::int64_t BatchPlan::rows_before(std::int64_t step) const {
  if (step >= steps_) return rows_;
  // Batch norm needs two rows, so a batch is full only if that leaves two for each later one.
  if (fills_in_order_) return std::min(step * batch_size_, rows_ - 2 * (steps_ - step));
  return step * (rows_ / steps_) + std::min(step, rows_ % steps_);
}

}  // namespace roundel::data
