#include "roundel/group.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <future>
#include <latch>
#include <numeric>
#include <random>

#include "base/text.h"
#include "net/connection.h"
#include "net/dial.h"
#include "net/health.h"
#include "net/rendezvous.h"
#include "net/switchboard.h"
#include "ranks.h"
#include "runtime/protocol.h"

namespace roundel::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

// The parameter says whether the ranks use TCP.
class GroupTest : public testing::TestWithParam<bool> {};

TEST_P(GroupTest, StartedRequestsCompleteOnceInWhateverOrderTheyCome) {
  on_ranks(3, GetParam(), [](Group& group) {
    std::minstd_rand random(group.rank() + 1);
    std::vector<int> names{0, 1, 2, 3};
    for (int round = 0; round < 60; ++round) {
      round % 3 == 0 ? std::ranges::sort(names) : std::ranges::shuffle(names, random);
      std::vector<std::vector<float>> values(names.size());
      std::vector<std::promise<bool>> failed(names.size());
      std::vector<std::future<bool>> ends(names.size());
      for (const int name : names) {
        ends[name] = failed[name].get_future();
        values[name].assign(name == 3 ? 1 + group.rank() : 1 + name * 5000, static_cast<float>(round));
        const auto done = [promise = std::make_shared<std::promise<bool>>(std::move(failed[name]))](
                              const Result&, const std::exception_ptr& error) {
          promise->set_value(error != nullptr);
        };
        group.world().start(sum_of(values[name], concat(name)), done, /*may_wait=*/round % 2 == 0);
      }
      for (const int name : names) {
        ASSERT_EQ(ends[name].get(), name == 3);  // Whose shapes disagree.
        ASSERT_TRUE(name == 3 || std::ranges::count(values[name], 3 * round) == 1 + name * 5000);
      }
    }
  });
}

TEST_P(GroupTest, RequestsInRandomOrdersMatchByName) {
  on_ranks(3, GetParam(), [](Group& group) {
    EXPECT_EQ(group.transport((group.rank() + 1) % 3),
              GetParam() ? Transport::kTcp : Transport::kSharedMemory);
    std::minstd_rand random(group.rank() + 1);
    std::vector<int> names{0, 1, 2, 3};
    for (int round = 0; round < 100; ++round) {
      if (round % 3 == 0) std::ranges::shuffle(names, random);
      if (round % 3 == 2) std::ranges::sort(names);
      std::vector<std::vector<float>> values(names.size());
      std::vector<Handle> handles;
      for (const int name : names) {
        values[name].assign(1 + name * 5000, static_cast<float>(name + round));
        handles.push_back(group.world().submit(sum_of(values[name], concat(name))));
        if (random() % 8 == 0) std::this_thread::sleep_for(std::chrono::microseconds(200));
      }
      std::ranges::shuffle(handles, random);
      for (Handle& handle : handles) handle.wait();
      for (const int name : names)
        ASSERT_EQ(std::ranges::count(values[name], 3 * (name + round)), 1 + name * 5000);
    }
  });
}

TEST_P(GroupTest, WeightsMayDifferAndMixedGroupsArePacked) {
  on_ranks(3, GetParam(), [](Group& group) {
    std::vector<std::vector<float>> floats{{1}, std::vector<float>(100'000, 1), std::vector<float>(9000, 1)};
    floats.resize(40, std::vector<float>(4000, 1));
    std::vector<double> doubles{1, 1};
    Request request{.kind = Kind::kAllreduce, .weight = static_cast<double>(group.rank())};
    for (std::vector<float>& values : floats) request.tensors.push_back(in_place(DType::kFloat32, values));
    request.tensors.insert(request.tensors.begin() + 5, in_place(DType::kFloat64, doubles));
    group.world().run(std::move(request));
    EXPECT_THAT(floats, Each(Each(3)));
    EXPECT_THAT(doubles, Each(3));
  });
}

TEST_P(GroupTest, APairReducesSizesThatEndAnywhereInAPiece) {
  on_ranks(2, GetParam(), [](Group& group) {
    const auto check = [&]<typename T>(DType dtype, std::size_t count, bool is_in_place) {
      std::vector<T> input(count);
      for (std::size_t i = 0; i < count; ++i) input[i] = static_cast<T>(i % 61 * (group.rank() == 0 ? 1 : 3));
      const std::vector<T> before = input;
      std::vector<T> output(count + 1, 7);
      T* const result = is_in_place ? input.data() : output.data();
      group.world().run({.kind = Kind::kAllreduce,
                         .tensors = {{dtype, {std::ssize(input)}, input.data(), result}},
                         .op = ReduceOp::kAverage});
      for (std::size_t i = 0; i < count; ++i) ASSERT_EQ(result[i], i % 61 * 2) << i << " of " << count;
      EXPECT_TRUE(is_in_place || input == before);
      EXPECT_EQ(output.back(), 7);
    };
    for (const std::size_t kibibytes : {16, 128, 256, 384, 600}) {
      for (const int more : {-1, 0, 1, 33}) {
        const std::size_t bytes = kibibytes << 10;
        check.operator()<float>(DType::kFloat32, bytes / 4 + more, more != 1);
        check.operator()<double>(DType::kFloat64, bytes / 8 + more, more == 1);
        check.operator()<std::int16_t>(DType::kInt16, bytes / 8 + more, more == 0);
      }
    }
  });
}

TEST_P(GroupTest, TheRosterPassesThroughSeveralRanksThoughTheFirstLeaveAtOnce) {
  constexpr int kSize = net::kRosterFanOut * net::kRosterFanOut + 2;
  on_ranks(kSize, GetParam(), [](Group& group) {
    EXPECT_EQ(group.transport((group.rank() + 1) % kSize),
              GetParam() ? Transport::kTcp : Transport::kSharedMemory);
  });
}

// It says hello and keeps beating, but nobody listens at the address that it gives.
void play_unreachable_rank(const Options& options) {
  net::Health health;
  net::Uplink uplink(health, options.timeout);
  const std::string hub = options.share_address("");
  uplink.start(net::dial({hub, options.secret, {net::kControlChannel, options.rank}, options.start_timeout}),
               {[](net::Topic, net::Reader&) {}, [] {},
                [] { return net::encode(net::Topic::kHeartbeat, runtime::Status{}); }});
  uplink.send(net::encode(net::Topic::kHello, net::Hello{options.size, {"127.0.0.1:1"}, "another machine"}));
  while (!health.troubled()) net::nap({});
}

TEST(Rendezvous, AllNameTheRankThatTheRosterCannotReach) {
  with_options(net::kRosterFanOut + 1, [](Options options) {
    options.timeout = Seconds{2};
    if (options.rank == net::kRosterFanOut) return play_unreachable_rank(options);
    try {
      Group(options).world().run({.kind = Kind::kBarrier});
      ADD_FAILURE() << "rank " << options.rank << " passed the barrier";
    } catch (const Error& error) {
      EXPECT_EQ(error.rank(), net::kRosterFanOut) << error.what();
    }
  });
}

TEST_P(GroupTest, ALargeBroadcastFlowsDownAChain) {
  on_ranks(4, GetParam(), [](Group& group) {
    std::vector<std::int32_t> values(400'003);
    if (group.rank() == 2) std::iota(values.begin(), values.end(), 0);
    group.world().run({.kind = Kind::kBroadcast, .tensors = {in_place(DType::kInt32, values)}, .root = 2});
    for (std::size_t i = 0; i < values.size(); ++i) ASSERT_EQ(values[i], i);
  });
}

TEST_P(GroupTest, LettersArriveByTagAndInOrderWithoutAWaitingReceiver) {
  on_ranks(3, GetParam(), [](Group& group) {
    ProcessSet world = group.world();
    const int next = (group.rank() + 1) % 3;
    const int previous = (group.rank() + 2) % 3;
    const std::vector<std::byte> large(3'000'000, std::byte{7});
    world.send(next, 1, large);
    world.send(next, 1, {});
    world.send(next, -2, std::span(large).first(5));
    world.send(group.rank(), 3, std::span(large).first(1));
    Receipt first = world.receive(previous, 1);
    Receipt second = world.receive(previous, 1);
    const Letter from_anyone = world.receive(std::nullopt, -2).wait();
    EXPECT_EQ(from_anyone.source, previous);
    EXPECT_EQ(from_anyone.size, 5);
    EXPECT_EQ(second.wait().size, 0);
    const Letter letter = first.wait();
    EXPECT_TRUE(std::ranges::equal(std::span(letter.data.get(), letter.size), large));
    EXPECT_EQ(world.receive(group.rank(), 3).wait().size, 1);
  });
}

TEST_P(GroupTest, ALetterOutlivesItsSenderButNoMoreAreAwaited) {
  on_ranks(2, GetParam(), [](Group& group) {
    if (group.rank() == 1) return group.world().send(0, 0, {});
    EXPECT_THAT([&] { group.world().receive(1, 9).wait(); },
                ThrowsMessage<Error>(HasSubstr("rank 1 has shut down")));
    EXPECT_EQ(group.world().receive(1, 0).wait().source, 1);
    EXPECT_FALSE(group.failure());
  });
}

INSTANTIATE_TEST_SUITE_P(Both, GroupTest, testing::Bool());

TEST(Group, FortyNineRanksAverageOnesToOne) {
  on_ranks(49, false, [](Group& group) {
    std::vector<std::int64_t> values{1, (1LL << 55) + 1};
    group.world().run({Kind::kAllreduce, "", {in_place(DType::kInt64, values)}, ReduceOp::kAverage});
    EXPECT_THAT(values, ElementsAre(1, (1LL << 55) + 1));
  });
}

TEST(Group, AnOffloadMovesTheDataOnlyWhileNobodyHasJoined) {
  on_ranks(2, false, [](Group& group) {
    std::vector<float> staged{5};
    const auto reduce = [&] {
      Request request{Kind::kAllreduce, "", {{DType::kFloat32, {1}}}};
      request.offload = [&](std::vector<Tensor>& tensors, bool all_present, const auto& /*splits*/) {
        if (!all_present) tensors.front() = in_place(DType::kFloat32, staged);
        return all_present;
      };
      request.postscale = 2;
      group.world().run(std::move(request));
      return staged.front();
    };
    EXPECT_EQ(reduce(), 5);
    if (group.rank() == 1) {
      EXPECT_EQ(reduce(), 10);
    }
    EXPECT_EQ(group.world().run({Kind::kJoin}).last_joined, 1);
  });
}

TEST(Group, ReceivesThatWaitOnEachOtherFail) {
  with_options(2, [](Options options) {
    options.timeout =
        Seconds{4};  // Each rank sees the other's thread as one of its own, and waits this long.
    Group group(std::move(options));
    EXPECT_THAT([&] { group.world().receive(1 - group.rank(), 4).wait(); },
                ThrowsMessage<Error>(HasSubstr("rank 0 waits for a message with tag 4 from rank 1")));
  });
}

TEST(Group, RanksThatDisagreeOnItsSizeDoNotFormIt) {
  with_options(2, [](Options options) {
    options.size += options.rank;
    EXPECT_THAT([&] { const Group group(options); }, ThrowsMessage<Error>(HasSubstr("disagree on the size")));
  });
}

TEST(Group, RefusesMisuse) {
  EXPECT_THROW(Group({.rank = 1}), std::invalid_argument);
  EXPECT_THROW(Group({.size = 2}), std::invalid_argument);
  Group group({});
  EXPECT_THROW(group.open({0, 0}), std::invalid_argument);
  EXPECT_THROW(group.open({0, 1}), std::invalid_argument);
  EXPECT_THROW(group.close(group.world()), std::invalid_argument);
  EXPECT_THROW(group.world().run({Kind::kAllreduce, "", {{DType::kFloat32, {1}}}}), std::invalid_argument);
  Handle handle = group.world().submit({Kind::kBarrier});
  handle.wait();
  EXPECT_THROW(handle.wait(), std::invalid_argument);
  ProcessSet world = group.world();
  group.shutdown();
  EXPECT_THROW(world.run({Kind::kBarrier}), Error);
}

// The later departures travel together, and still reach a rank that waits for one of them.
TEST(Group, ManyRanksLeaveInFewMessages) {
  constexpr int kRanks = 40;
  std::latch ready(kRanks);
  std::latch gone(kRanks - 1);
  std::uint64_t before = 0;
  on_ranks(kRanks, false, [&](Group& group) {
    group.world().run({});
    if (group.rank() == 0) before = net::messages_sent();
    ready.arrive_and_wait();
    if (group.rank() != 0) {
      group.shutdown();
      return gone.count_down();
    }
    gone.wait();
    for (int rank = 1; rank < kRanks; ++rank) {
      try {
        group.world().receive(rank, 0).wait();
        ADD_FAILURE() << "a letter came";
      } catch (const Error& error) {
        EXPECT_EQ(error.what(), net::left(rank).message);
      }
    }
  });
  EXPECT_LT(net::messages_sent() - before, kRanks * kRanks / 3);
}

TEST(Group, SharesAreReducedAndGatheredInPlace) {
  for (const int size : {1, 2, 3, 5}) {
    on_ranks(size, false, [&](Group& group) {
      std::vector<float> values(200'003, static_cast<float>(group.rank() + 1));
      std::vector<float> small(3, 1);
      Request request{.kind = Kind::kAllreduce,
                      .tensors = {in_place(DType::kFloat32, values), in_place(DType::kFloat32, small)},
                      .divided = 1};
      group.world().run(request);
      request.kind = Kind::kBroadcast;
      group.world().run(request);
      const int sum = size * (size + 1) / 2;
      EXPECT_EQ(std::ranges::count(values, static_cast<float>(sum)), std::ssize(values));
      EXPECT_EQ(small, std::vector<float>(3, static_cast<float>(size)));
    });
  }
}

}  // namespace
}  // namespace roundel::test
