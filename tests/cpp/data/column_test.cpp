#include "data/column.h"

#include <gmock/gmock.h>

#include <cmath>
#include <stdexcept>

#include "data/arrays.h"
#include "data/profile.h"

namespace roundel::data {
namespace {

void expect_refused(TestArray array, const char* message) {
  EXPECT_THAT([&] { array.column(); },
              testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr(message)));
}

TEST(Column, RefusesOffsetsThatLeaveTheValues) {
  expect_refused(lists({0, 2, 1}, integers({1, 2})), "offset 2 is 1, after 2");
  expect_refused(lists({-1, 1}, integers({1, 2})), "offset 0 is -1");
  expect_refused(lists({0, 3}, integers({1, 2})), "an offset of 3 points past an array of 2 entries");
  TestArray shifted = fixed_lists(2, integers({1, 2}));
  shifted.offset = 1;
  expect_refused(shifted, "points past");
}

TEST(Column, RefusesAMalformedArray) {
  expect_refused({"l", 1, {{}}}, "has 1 buffers, not 2");
  expect_refused({"l", 1, {{}, {}}}, "lacks buffer 1");
  expect_refused({"l", -1, {{}, {}}}, "length -1");
  expect_refused({"d:9,2", 0, {{}, {}}}, "format 'd:9,2' cannot be read");
  expect_refused({"+w:x", 0, {{}}, {integers({})}}, "format '+w:x'");
  expect_refused(two_vectors(3), "a sparse vector of size 3 has index 3");
  expect_refused(two_vectors(-1), "has index -1");

  TestArray released = integers({1});
  released.exported().array.release = nullptr;
  EXPECT_THROW(import_column(released.schema, released.array), std::invalid_argument);
}

TEST(Column, LimitsNesting) {
  TestArray array = integers({1});
  for (int depth = 0; depth < kMaxNesting; ++depth) array = fixed_lists(1, array);
  EXPECT_EQ(array.column().levels.size(), kMaxNesting);
  expect_refused(fixed_lists(1, array), "nested more than 16 deep");
}

TEST(Profile, IgnoresWhatLiesUnderNullsAndOutsideASlice) {
  TestArray array =
      with_null(lists({0, 1, 3, 8, 9}, with_null(integers({-99, -5, 77, 1, 1, 999, 1, 1, 300}), 2)), 2);
  array.offset = 1;
  array.length = 3;
  const Profile profile = profile_of(array.column());
  EXPECT_EQ(profile.nulls, 2);
  EXPECT_EQ(profile.lowest, Scalar{std::int64_t{-5}});
  EXPECT_EQ(profile.highest, Scalar{std::int64_t{300}});
  EXPECT_EQ(profile.lengths[0].shortest, 1);
  EXPECT_EQ(profile.lengths[0].longest, 2);
}

TEST(Profile, FindsTheIntegerWithTheMostSignificantBits) {
  const std::int64_t hard = -((1 << 24) + 1);
  EXPECT_EQ(profile_of(integers({std::int64_t{1} << 60, hard, 1001}).column()).hardest, Scalar{hard});
}

TEST(Profile, FindsFractionsAndTheLargestFiniteFloat) {
  EXPECT_FALSE(profile_of(doubles({1, -4, 1e300}).column()).fraction);
  const Profile profile = profile_of(doubles({0.5, -8, INFINITY, NAN}).column());
  EXPECT_EQ(profile.fraction, 0.5);
  EXPECT_EQ(profile.magnitude, 8);
}

}  // namespace
}  // namespace roundel::data
