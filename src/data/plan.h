// Which rows move between ranks, and how many each batch takes. Every rank computes the same plans by itself.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace roundel::data {

struct Transfer {
  int from = 0;
  int to = 0;
  std::int64_t rows = 0;

  bool operator==(const Transfer&) const = default;
};

/// Moves the fewest rows that leave `counts` at most one apart. Sorted by sender, and by receiver too.
std::vector<Transfer> plan_balance(std::span<const std::int64_t> counts);

/// The sizes of one rank's batches in an epoch.
class BatchPlan {
 public:
  /// `counts` are the rows of every rank, and `balanced` says that balancing made them so.
  BatchPlan(std::span<const std::int64_t> counts, int rank, std::int64_t batch_size, bool balanced,
            bool drop_last);

  /// The same on every rank.
  std::int64_t steps() const { return steps_; }

  /// The rows in all batches before `step`, which is at most steps().
  std::int64_t rows_before(std::int64_t step) const;
  std::int64_t rows_at(std::int64_t step) const { return rows_before(step + 1) - rows_before(step); }

 private:
  std::int64_t rows_ = 0;
  std::int64_t batch_size_;
  std::int64_t steps_ = 0;
  bool fills_in_order_ = false;
};

}  // namespace roundel::data
