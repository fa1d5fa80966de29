// Means and deviations of columns, from sums that are exact and so do not depend on the order of the rows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace roundel::data {

/// A whole number of any size: the sum of `digits[i] * 2^(64 * (first + i))`. No digit ever has to carry.
struct ExactSum {
  __extension__ using Digit = __int128;
  __extension__ using Magnitude = unsigned __int128;

  std::size_t first = 0;
  std::vector<Digit> digits;

  /// Adds or subtracts `magnitude * 2^shift`.
  void add(Magnitude magnitude, std::size_t shift, bool is_negative);
};

/// Every double is a whole number of units of 2^-kUnitBits.
inline constexpr int kUnitBits = 1074;

/// The values at one position of a row.
struct Moments {
  std::int64_t count = 0;
  ExactSum sum;      // In units.
  ExactSum squares;  // In units squared.
};

// These take rows laid end to end, each with as many values as the other arguments have entries. NaN stands
// for a missing value. They throw std::invalid_argument if the sizes disagree.

/// Also throws if a value is infinite.
void add_rows(std::span<const double> rows, std::span<Moments> moments);
void fill_missing(std::span<double> rows, std::span<const double> fills);
void standardize(std::span<double> rows, std::span<const double> means, std::span<const double> scales);

}  // namespace roundel::data
