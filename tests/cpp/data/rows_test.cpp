// Packing, passing over and gathering rows, in memory and spilled.
#include "data/rows.h"

#include <fcntl.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <numeric>

#include "data/arrays.h"
#include "data/cursor.h"
#include "data/gather.h"
#include "data/pack.h"

namespace roundel::data {
namespace {

using Ids = std::vector<std::int64_t>;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr std::size_t kNoLimit = std::size_t{1} << 40;

std::shared_ptr<PackedRows> packed(std::vector<Output> outputs, std::vector<TestArray> arrays,
                                   std::size_t limit = kNoLimit, PackedRows::OpenFile open = file_in_memory) {
  auto rows = std::make_shared<PackedRows>(Layout(std::move(outputs)), 0, limit, std::move(open));
  std::vector<Column> columns;
  columns.reserve(arrays.size());
  for (TestArray& array : arrays) columns.push_back(array.column());
  pack(columns, *rows);
  rows->finish();
  return rows;
}

/// The first output of the cursor's next rows.
template <typename T>
std::vector<T> take(const PackedRows& rows, Cursor& cursor, std::size_t count) {
  std::vector<T> values(count * rows.layout().output_bytes(0) / sizeof(T));
  std::vector<std::byte*> arrays(rows.layout().outputs().size());
  arrays[0] = reinterpret_cast<std::byte*>(values.data());
  gather(rows.layout(), cursor.next(count), arrays);
  return values;
}

template <typename T>
std::vector<T> all_of(const std::shared_ptr<PackedRows>& rows) {
  Cursor cursor(rows, {}, 0);
  return take<T>(*rows, cursor, rows->count());
}

Ids count_to(std::size_t count) {
  Ids ids(count);
  std::iota(ids.begin(), ids.end(), 0);
  return ids;
}

TEST(Rows, LayColumnsSideBySideInOneTypeAndFillNulls) {
  const auto rows = packed({{DType::kFloat32, {4}, {{.fill = 7.0}, {}, {.dims = {2}, .fill = 8.0}}}},
                           {with_null(integers({1, 2}), 1),
                            {"b", 2, {{}, {std::byte{0b10}}}},
                            with_null(fixed_lists(2, doubles({0, 0, 0.5, 1.5})), 0)});
  EXPECT_THAT(all_of<float>(rows), ElementsAre(1, 0, 8, 8, 7, 1, 0.5, 1.5));
}

TEST(Rows, AreCopiedWholeAtEveryWidth) {
  for (int width = 1; width < 140; ++width) {
    std::vector<std::uint8_t> bytes(static_cast<std::size_t>(width) * 41);
    std::iota(bytes.begin(), bytes.end(), 1);
    const auto rows =
        packed({{DType::kUInt8, {width}, {{{width}}}}}, {fixed_lists(width, numbers("C", bytes))});
    EXPECT_EQ(all_of<std::uint8_t>(rows), bytes) << width;
  }
}

TEST(Rows, GiveTheSameVectorsWhetherKeptSparseOrNot) {
  for (const bool sparse : {true, false}) {
    const auto rows =
        packed({{DType::kFloat32, {4}, {{}, {{3}, sparse}}}}, {integers({5, 6}), two_vectors(1)});
    EXPECT_THAT(all_of<float>(rows), ElementsAre(5, 1, 2, 3, 6, 0, 9, 0));
  }
}

TEST(Rows, PadRaggedListsAndGiveTheirLengths) {
  const auto rows = packed({{DType::kInt64, {kRagged}, {{{kRagged}}}, std::int64_t{-1}}},
                           {lists({0, 2, 2, 3}, integers({1, 2, 3}))});
  Cursor cursor(rows, {}, 0);
  const RowList list = cursor.next(3);
  const Output& output = rows->layout().outputs()[0];
  const Shape shape = padded_shape(output, list);
  ASSERT_THAT(shape, ElementsAre(3, 2));
  Ids values(6);
  Ids lengths(3);
  const std::array to{reinterpret_cast<std::byte*>(lengths.data())};
  gather_ragged(output, list, shape, reinterpret_cast<std::byte*>(values.data()), to);
  EXPECT_THAT(values, ElementsAre(1, 2, -1, -1, 3, -1));
  EXPECT_THAT(lengths, ElementsAre(2, 0, 1));
}

TEST(Rows, RefuseWhatDoesNotFitTheLayout) {
  const auto refused = [](const char* text) { return ThrowsMessage<std::invalid_argument>(HasSubstr(text)); };
  EXPECT_THAT([] { packed({{DType::kInt64, {2}, {{{2}}}}}, {lists({0, 2, 3}, integers({1, 2, 3}))}); },
              refused("a list has 1 values where the others have 2"));
  EXPECT_THAT([] { packed({{DType::kInt64, {2}, {{}, {}}}}, {integers({1}), integers({1, 2})}); },
              refused("differ in length"));
  EXPECT_THAT([] { Layout({{DType::kInt64, {3}, {{{2}}}}}); }, refused("does not fit"));
  EXPECT_THAT([] { Layout({{DType::kInt64, {1 << 28}, {{{1 << 28}}}}}); }, refused("the limit is"));
}

TEST(Rows, NameAFileThatIsFull) {
  const auto full = [] { return std::make_unique<SpillFile>(open("/dev/full", O_WRONLY), "the full file"); };
  EXPECT_THAT([&] { packed({{DType::kInt64, {}, {{}}}}, {integers(count_to(100))}, 64, full); },
              ThrowsMessage<SpillError>(HasSubstr("cannot write the full file: No space left")));
}

class Pass : public testing::TestWithParam<std::size_t> {
 protected:
  static constexpr std::size_t kRows = 5000;

  /// Each row is its number, and a list whose length varies if `ragged`.
  static std::shared_ptr<PackedRows> numbered(bool ragged) {
    const Output ids{DType::kInt64, {}, {{}}};
    if (!ragged) return packed({ids}, {integers(count_to(kRows))}, GetParam());
    std::vector<std::int32_t> offsets{0};
    for (std::size_t row = 0; row < kRows; ++row)
      offsets.push_back(offsets.back() + static_cast<int>(row % 4));
    return packed({ids, {DType::kInt64, {kRagged}, {{{kRagged}}}}},
                  {integers(count_to(kRows)), lists(offsets, integers(Ids(2 * kRows)))}, GetParam());
  }

  static Ids pass(const std::shared_ptr<PackedRows>& rows, std::optional<std::uint64_t> seed,
                  std::size_t batch_size, std::size_t skip = 0) {
    Cursor cursor(rows, seed, skip);
    Ids ids;
    while (skip + ids.size() < kRows) {
      const Ids batch = take<std::int64_t>(*rows, cursor, std::min(batch_size, kRows - skip - ids.size()));
      ids.insert(ids.end(), batch.begin(), batch.end());
    }
    EXPECT_THROW(cursor.next(1), std::out_of_range);
    return ids;
  }
};

TEST_P(Pass, HasEveryRowOnceWhateverTheBatchSizeOrTheStart) {
  for (const bool ragged : {false, true}) {
    const auto rows = numbered(ragged);
    EXPECT_EQ(rows->file() != nullptr, GetParam() != kNoLimit);
    EXPECT_EQ(pass(rows, {}, 7), count_to(kRows));

    Ids shuffled = pass(rows, 1, 7);
    EXPECT_NE(shuffled, pass(rows, 2, 7));
    EXPECT_EQ(shuffled, pass(rows, 1, 3000));
    EXPECT_EQ(Ids(shuffled.begin() + 1234, shuffled.end()), pass(rows, 1, 7, 1234));
    std::ranges::sort(shuffled);
    EXPECT_EQ(shuffled, count_to(kRows));
  }
}

INSTANTIATE_TEST_SUITE_P(Limits, Pass, testing::Values(kNoLimit, 20000, 1000));

}  // namespace
}  // namespace roundel::data
