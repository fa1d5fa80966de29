#include "roundel/loader.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cerrno>
#include <future>
#include <numeric>
#include <system_error>

#include "data/arrays.h"
#include "roundel/group.h"

namespace roundel::data {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;
using Floats = std::vector<float>;

/// A stream of one record batch, whose columns are named a, b and so on.
class TestStream {
 public:
  explicit TestStream(std::vector<TestArray> columns)
      : batch{"+s", columns[0].length, {{}}, std::move(columns)} {
    char name = 'a';
    for (TestArray& column : batch.children) column.name = name++;
  }

  ArrowArrayStream* open() {
    stream_ = {[](ArrowArrayStream* self, ArrowSchema* out) {
                 *out = of(self).batch.exported().schema;
                 return 0;
               },
               [](ArrowArrayStream* self, ArrowArray* out) {
                 *out = std::exchange(of(self).batch.array, {});
                 return out->release == nullptr ? of(self).error : 0;
               },
               [](ArrowArrayStream*) { return "the network went away"; },
               [](ArrowArrayStream* self) {
                 ++of(self).releases;
                 self->release = nullptr;
               },
               this};
    return &stream_;
  }

  TestArray batch;
  int error = 0;
  int releases = 0;

 private:
  static TestStream& of(ArrowArrayStream* stream) { return *static_cast<TestStream*>(stream->private_data); }

  ArrowArrayStream stream_{};
};

TestStream numbered(std::int64_t first, std::size_t count) {
  std::vector<std::int64_t> ids(count);
  std::iota(ids.begin(), ids.end(), first);
  return TestStream({integers(ids)});
}

Floats first_output(Epoch epoch) {
  Floats values;
  for (Batch batch; epoch.next(batch);)
    values.insert(values.end(), batch.outputs[0].begin(), batch.outputs[0].end());
  return values;
}

TEST(Loader, LaysTheColumnsOfASlicedBatchSideBySide) {
  TestStream stream({with_null(integers({0, 1, 2}), 2),
                     fixed_lists(2, doubles({0, 0, 0.5, 1.5, 2.5, 3.5})),
                     {"unsupported", 3}});
  stream.batch.offset = 1;
  stream.batch.length = 2;
  const Loader loader(stream.open(), {{"b", "a"}, {"a"}}, {.fill_null = -1});
  Batch batch;
  ASSERT_TRUE(loader.epoch(0).next(batch));
  EXPECT_THAT(batch.outputs, ElementsAre(Floats{0.5, 1.5, 1, 2.5, 3.5, -1}, Floats{1, -1}));
  EXPECT_EQ(loader.width(0), 3);
  EXPECT_EQ(stream.releases, 1);
}

TEST(Loader, ShufflesEachEpochInMemoryAndSpilled) {
  const Floats in_order = first_output(Loader(numbered(0, 1000).open(), {{"a"}}).epoch(0));
  for (const std::size_t limit : {1000000, 500}) {
    const Loader loader(numbered(0, 1000).open(), {{"a"}}, {.seed = 1, .memory_limit = limit});
    Floats shuffled = first_output(loader.epoch(0));
    EXPECT_EQ(shuffled, first_output(loader.epoch(0)));
    EXPECT_NE(shuffled, first_output(loader.epoch(1)));
    std::ranges::sort(shuffled);
    EXPECT_EQ(shuffled, in_order);
  }
}

TEST(Loader, NamesBadInputAndStillReleasesTheStream) {
  const auto expect_refused = [](TestArray column, const char* name, const char* message) {
    TestStream stream({std::move(column)});
    EXPECT_THAT([&] { Loader(stream.open(), {{name}}); },
                ThrowsMessage<std::invalid_argument>(HasSubstr(message)));
    EXPECT_EQ(stream.releases, 1);
  };
  expect_refused(integers({1}), "z", "there is no column 'z'");
  expect_refused(integers({}), "a", "zero rows");
  expect_refused(with_null(integers({1}), 0), "a", "column 'a': it has nulls");
  expect_refused(integers({(1 << 24) + 1}), "a", "cannot hold the integer 16777217");
  expect_refused(doubles({1e300}), "a", "too large for float");
  expect_refused(lists({0, 1}, integers({1})), "a", "column 'a' has Arrow's format '+l'");

  TestStream broken = numbered(0, 1);
  broken.error = EIO;
  EXPECT_THAT([&] { Loader(broken.open(), {{"a"}}); },
              ThrowsMessage<std::system_error>(HasSubstr("went away")));
}

TEST(Loader, GivesUnevenRanksTheSameStepsAndFailsOnAll) {
  std::promise<std::string> address;
  const std::shared_future<std::string> shared = address.get_future();
  const auto run = [&](int rank) {
    Group group({.rank = rank,
                 .size = 2,
                 .secret = "the secret of a test",
                 .share_address = [&](const std::string& own) {
                   if (rank == 0) address.set_value(own);
                   return shared.get();
                 }});
    EXPECT_THAT([&] { Loader(numbered(0, 1).open(), {{rank == 0 ? "a" : "z"}}, {.group = &group}); },
                ThrowsMessage<std::exception>(HasSubstr(rank == 0 ? "rank 1 could not" : "no column 'z'")));

    const Loader loader(numbered(0, rank == 0 ? 10 : 2).open(), {{"a"}}, {.batch_size = 4, .group = &group});
    std::vector<std::pair<std::int64_t, std::int64_t>> sizes;
    Epoch epoch = loader.epoch(0);
    for (Batch batch; epoch.next(batch);) sizes.emplace_back(batch.rows, batch.total_rows);
    return sizes;
  };
  auto second = std::async(std::launch::async, run, 1);
  using testing::Pair;
  EXPECT_THAT(run(0), ElementsAre(Pair(4, 5), Pair(3, 4), Pair(3, 3)));
  EXPECT_THAT(second.get(), ElementsAre(Pair(1, 5), Pair(1, 4), Pair(0, 3)));
}

}  // namespace
}  // namespace roundel::data
