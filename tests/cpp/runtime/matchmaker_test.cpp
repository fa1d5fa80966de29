#include "runtime/matchmaker.h"

#include <gmock/gmock.h>

#include "runtime/watchdog.h"

namespace roundel::runtime {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

Signature named(const char* name, Kind kind = Kind::kAllreduce) { return Signature::of({kind, name}, 0); }

TEST(Matchmaker, OrdersWhatAllHaveOfferedAndResumesWhenNothingIsLeft) {
  Matchmaker matchmaker(5, {1, 3});
  EXPECT_THAT(matchmaker.hear(1, {5, 1, {named("a"), named("b")}}), IsEmpty());
  const Order first = matchmaker.hear(3, {5, 1, {named("b")}}).at(0);
  EXPECT_EQ(first.signature.key.name, "b");
  EXPECT_FALSE(first.resume);
  EXPECT_THAT(matchmaker.stalls().at(0).missing, ElementsAre(3));
  EXPECT_TRUE(matchmaker.hear(3, {5, 1, {named("a")}}).at(0).resume);

  EXPECT_THAT(matchmaker.hear(1, {5, 1, {named("sent before the order to resume came")}}), IsEmpty());
  EXPECT_THAT(matchmaker.stalls(), IsEmpty());
}

TEST(Matchmaker, PendingRequestsRunBeforeAJoinEnds) {
  Matchmaker matchmaker(5, {0, 1});
  matchmaker.hear(1, {5, 1, {named("a"), named("", Kind::kJoin)}});
  const std::vector<Order> orders = matchmaker.hear(0, {5, 1, {named("", Kind::kJoin)}});
  ASSERT_EQ(orders.size(), 2);
  EXPECT_EQ(orders[0].type, Order::kRun);
  EXPECT_FALSE(orders[0].all_present);
  EXPECT_EQ(orders[1].type, Order::kRelease);
  EXPECT_EQ(orders[1].last_joined, 0);
}

class WatchdogTest : public testing::Test {
 protected:
  // Both ranks report the same thing twice, this far apart.
  std::optional<Deadlock> after(int seconds, const Status& first, const Status& second) {
    Watchdog watchdog(2, Seconds{60});
    for (const int time : {100, 100 + seconds}) {
      watchdog.hear(0, first, Watchdog::Time(std::chrono::seconds(time)));
      watchdog.hear(1, second, Watchdog::Time(std::chrono::seconds(time)));
    }
    return watchdog.deadlock({{1, Matchmaker(1, {0, 1})}, {2, Matchmaker(2, {0, 1})}});
  }

  static Status in_round(std::uint64_t channel, std::uint64_t rounds = 0) {
    Status status{{{1}, {2}}, {channel == 1 ? "x" : "y"}};
    status.sets[channel - 1] = {channel, rounds, "barrier"};
    return status;
  }
};

TEST_F(WatchdogTest, WaitsInDifferentSetsAreADeadlockOnceSettled) {
  EXPECT_FALSE(after(2, in_round(1), in_round(2)));
  const Deadlock deadlock = after(3, in_round(1), in_round(2)).value();
  EXPECT_THAT(deadlock.message, testing::EndsWith("rank 0 waits for x; rank 1 waits for y"));
  EXPECT_FALSE(deadlock.recoverable);
}

TEST_F(WatchdogTest, ALongRoundOrABusyRankIsNone) {
  EXPECT_FALSE(after(1000, in_round(1), in_round(1)));
  EXPECT_FALSE(after(1000, in_round(1), {{{1}, {2}}}));
  Status ahead = in_round(2);
  ahead.sets[0].rounds = 1;
  EXPECT_FALSE(after(1000, in_round(1), ahead));
}

TEST_F(WatchdogTest, OtherThreadsAndLettersInTransitGetMoreTime) {
  Status threaded = in_round(2);
  threaded.other_threads = true;
  Status sender = in_round(2);
  sender.letters_sent = 1;
  for (const Status& status : {threaded, sender}) {
    EXPECT_FALSE(after(59, in_round(1), status));
    EXPECT_TRUE(after(60, in_round(1), status));
  }
}

}  // namespace
}  // namespace roundel::runtime
