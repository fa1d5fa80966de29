// What a column holds. Ranks exchange this once, and can then choose shapes and refuse casts alike, and
// alone.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "data/cast.h"
#include "data/column.h"

namespace roundel::data {

struct Profile {
  struct Extent {
    std::int64_t shortest = std::numeric_limits<std::int64_t>::max();
    std::int64_t longest = -1;  // Negative until a list has been seen.
  };

  std::int64_t nulls = 0;
  std::vector<Extent> lengths;  // For each level of lists.
  std::int64_t stored = 0;      // Values present, which for sparse vectors is fewer than their size.

  // The range, widened to include zero. For floats it holds only while all are whole.
  Scalar lowest = std::int64_t{0};
  Scalar highest = std::int64_t{0};
  Scalar hardest = std::int64_t{0};  // The integer that takes the most significant bits, if any takes over 8.
  double magnitude = 0;              // The largest absolute value among finite floats.
  std::optional<double> fraction;    // A float that is not a whole number.
  bool infinite = false;             // Whether a float is.
  bool nan = false;
};

Profile profile_of(const Column& column);

}  // namespace roundel::data
