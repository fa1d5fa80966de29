#include <gmock/gmock.h>

#include <array>
#include <cmath>
#include <limits>
#include <stdexcept>
#include <vector>

#include "data/codes.h"
#include "data/moments.h"

namespace roundel::data {
namespace {

using testing::ElementsAre;

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

long double value_of(const ExactSum& sum, int unit_bits) {
  long double total = 0;
  for (std::size_t i = sum.digits.size(); i-- > 0;) {
    total += std::ldexp(static_cast<long double>(sum.digits[i]),
                        static_cast<int>(64 * (sum.first + i)) - unit_bits);
  }
  return total;
}

TEST(Moments, AreExactForValuesOfAnySize) {
  const std::vector<double> rows = {1e300, -3, 0.25, kNan, -1e300, 5e-324, 0, 4};
  std::array<Moments, 2> moments;
  add_rows(rows, moments);
  EXPECT_EQ(moments[0].count, 4);
  EXPECT_EQ(value_of(moments[0].sum, kUnitBits), 0.25);
  EXPECT_EQ(moments[1].count, 3);
  EXPECT_EQ(value_of(moments[1].squares, 2 * kUnitBits), 25);
  EXPECT_THROW(add_rows(std::span(rows).first(3), moments), std::invalid_argument);
}

TEST(Moments, FillAndStandardizeByPosition) {
  std::vector<double> rows = {kNan, 10, 5, kNan};
  fill_missing(rows, std::vector<double>{1, 30});
  standardize(rows, std::vector<double>{3, 20}, std::vector<double>{2, 5});
  EXPECT_THAT(rows, ElementsAre(-1, -2, 1, 2));
}

TEST(Codes, GiveZeroForNullsAndStrangers) {
  const std::array<std::int64_t, 4> values = {7, -1, 9, 7};
  Column column;
  column.rows = 2;
  column.values = {.dtype = DType::kInt64, .data = values.data()};
  const Codes codes(column);
  const std::uint8_t valid = 0b0111;
  column.rows = 4;
  column.values.validity.bits = &valid;
  std::vector<std::int64_t> found(4, 99);
  codes.look_up(column, found);
  EXPECT_THAT(found, ElementsAre(1, 2, 0, 0));
  column.values.dtype = DType::kInt32;
  EXPECT_THROW(codes.look_up(column, found), std::invalid_argument);
}

}  // namespace
}  // namespace roundel::data
