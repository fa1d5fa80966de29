#include "data/plan.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <map>
#include <numeric>

#include "data/shuffle.h"

namespace roundel::data {
namespace {

using Counts = std::vector<std::int64_t>;
using testing::ElementsAre;

template <typename Visit>
void for_small_counts(const Visit& visit) {
  for (std::int64_t code = 0; code < 1728; ++code) visit(Counts{code % 12, code / 12 % 12, code / 144});
}

Counts sizes_of(const BatchPlan& plan) {
  Counts sizes;
  for (std::int64_t step = 0; step < plan.steps(); ++step) sizes.push_back(plan.rows_at(step));
  return sizes;
}

std::int64_t sum_of(const Counts& counts) {
  return std::accumulate(counts.begin(), counts.end(), std::int64_t{0});
}

TEST(Balance, MovesTheFewestRowsThatEvenTheRanksOut) {
  for_small_counts([](Counts counts) {
    // The least is had by giving the largest targets to the largest ranks.
    Counts sorted = counts;
    std::ranges::sort(sorted);
    std::int64_t least = 0;
    for (std::int64_t i = 0; i < 3; ++i)
      least += std::max<std::int64_t>(sorted[i] - (sum_of(counts) + i) / 3, 0);

    for (const Transfer& transfer : plan_balance(counts)) {
      counts[transfer.from] -= transfer.rows;
      counts[transfer.to] += transfer.rows;
      least -= transfer.rows;
    }
    EXPECT_LE(std::ranges::max(counts) - std::ranges::min(counts), 1);
    EXPECT_EQ(least, 0);
  });
}

TEST(BatchPlan, TakesEveryRowInTheSameStepsOnEveryRank) {
  for_small_counts([](const Counts& counts) {
    for (const std::int64_t batch_size : {1, 2, 3, 5}) {
      for (const bool balanced : {true, false}) {
        const Counts sizes = sizes_of({counts, 1, batch_size, balanced, false});
        ASSERT_EQ(std::ssize(sizes), (std::ranges::max(counts) + batch_size - 1) / batch_size);
        if (sizes.empty()) continue;
        const auto [smallest, largest] = std::ranges::minmax(sizes);
        EXPECT_EQ(sum_of(sizes), counts[1]);
        EXPECT_LE(largest, batch_size);
        EXPECT_GE(smallest, std::min<std::int64_t>(counts[1] / std::ssize(sizes), 2));
        EXPECT_TRUE(largest - smallest <= 1 || (balanced && counts[1] >= 2 * std::ssize(sizes)));
      }
    }
  });
}

TEST(BatchPlan, FillsInOrderButLeavesTwoRowsForLaterBatches) {
  EXPECT_THAT(sizes_of({Counts{17, 16}, 0, 8, true, false}), ElementsAre(8, 7, 2));
  EXPECT_THAT(sizes_of({Counts{17, 16}, 1, 8, true, false}), ElementsAre(8, 6, 2));
  EXPECT_THAT(sizes_of({Counts{17, 16}, 1, 8, false, false}), ElementsAre(6, 5, 5));
  EXPECT_THAT(sizes_of({Counts{30, 17}, 0, 8, false, true}), ElementsAre(8, 8));
}

TEST(Shuffle, GivesEveryOrderEquallyOften) {
  std::map<std::array<std::uint32_t, 4>, int> seen;
  for (std::uint64_t stream = 0; stream < 24000; ++stream) {
    std::array<std::uint32_t, 4> order{};
    permute(order, derive_seed(1, stream));
    ++seen[order];
  }
  EXPECT_EQ(seen.size(), 24);
  for (const auto& [order, count] : seen) EXPECT_NEAR(count, 1000, 150);
}

}  // namespace
}  // namespace roundel::data
