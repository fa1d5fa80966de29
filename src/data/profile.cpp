#include "data/profile.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace roundel::data {
namespace {

template <typename T>
class IntegerScan {
 public:
  void add(const void* data, Range range) {
    Value low = 0;
    Value high = 0;
    for (std::int64_t i = range.begin; i < range.end; ++i) {
      low = std::min(low, read_value<T>(data, i));
      high = std::max(high, read_value<T>(data, i));
    }
    low_ = std::min(low_, low);
    high_ = std::max(high_, high);
    if (std::max(absolute(low), absolute(high)) <= odd_) return;
    for (std::int64_t i = range.begin; i < range.end; ++i) {
      const Value value = read_value<T>(data, i);
      const std::uint64_t odd = absolute(value) >> (std::countr_zero(absolute(value)) & 63);
      if (odd <= odd_) continue;
      odd_ = odd | (std::bit_floor(odd) - 1);  // Only a value with more bits is harder.
      hardest_ = value;
    }
  }

  void report(Profile& profile) const {
    profile.lowest = Wide{low_};
    profile.highest = Wide{high_};
    profile.hardest = Wide{hardest_};
  }

 private:
  using Value = decltype(read_value<T>(nullptr, 0));
  using Wide = std::conditional_t<std::is_signed_v<Value>, std::int64_t, std::uint64_t>;

  static std::uint64_t absolute(Wide value) {
    const auto bits = static_cast<std::uint64_t>(value);
    return value > 0 ? bits : 0 - bits;
  }

  Value low_ = 0;
  Value high_ = 0;
  Value hardest_ = 0;
  std::uint64_t odd_ = 255;  // Every float type holds eight bits.
};

template <typename T>
class FloatScan {
 public:
  void add(const void* data, Range range) {
    // The bits of non-negative floats order as the floats do, and comparisons of integers vectorise.
    constexpr auto kInfinity = std::bit_cast<Bits>(std::numeric_limits<Value>::infinity());
    const auto bits_at = [&](std::int64_t i) {
      return std::bit_cast<Bits>(read_value<T>(data, i)) & std::numeric_limits<Bits>::max();
    };
    Bits largest = largest_;
    for (std::int64_t i = range.begin; i < range.end; ++i) largest = std::max(largest, bits_at(i));
    if (largest >= kInfinity) {  // Rare, so it takes a second look.
      largest = largest_;
      Bits infinite = 0;
      Bits nan = 0;
      for (std::int64_t i = range.begin; i < range.end; ++i) {
        const Bits bits = bits_at(i);
        largest = std::max(largest, bits & -static_cast<Bits>(bits < kInfinity));
        infinite |= static_cast<Bits>(bits == kInfinity);
        nan |= static_cast<Bits>(bits > kInfinity);
      }
      infinite_ = infinite_ || infinite != 0;
      nan_ = nan_ || nan != 0;
    }
    largest_ = largest;
    for (std::int64_t i = range.begin; i < range.end && !fraction_; ++i) {
      const double value = read_value<T>(data, i);
      const bool whole = std::abs(value) < 0x1p53
                             ? static_cast<double>(static_cast<std::int64_t>(value)) == value
                             : std::isfinite(value);
      if (!whole) fraction_ = value;
      low_ = std::min(low_, value);
      high_ = std::max(high_, value);
    }
  }

  void report(Profile& profile) const {
    profile.magnitude = std::bit_cast<Value>(largest_);
    profile.fraction = fraction_;
    profile.infinite = infinite_;
    profile.nan = nan_;
    if (fraction_) return;
    profile.lowest = low_;
    profile.highest = high_;
  }

 private:
  using Value = decltype(read_value<T>(nullptr, 0));
  using Bits = std::conditional_t<sizeof(Value) == 4, std::int32_t, std::int64_t>;

  Bits largest_ = 0;
  double low_ = 0;
  double high_ = 0;
  std::optional<double> fraction_;
  bool infinite_ = false;
  bool nan_ = false;
};

void widen(Profile::Extent& extent, std::int64_t length) {
  extent.shortest = std::min(extent.shortest, length);
  extent.longest = std::max(extent.longest, length);
}

/// Visits the entries of a level that no null hides.
template <typename Scan>
void walk(const Column& column, std::size_t depth, Range range, Scan& scan, Profile& profile) {
  if (depth == column.levels.size()) {
    const Values& values = column.values;
    profile.stored += range.size();
    profile.nulls += values.validity.for_each_run(range, [&](Range run) {
      scan.add(values.data, {values.offset + run.begin, values.offset + run.end});
    });
    return;
  }
  const Level& level = column.levels[depth];
  const Validity& validity = column.vectors ? column.vectors->validity : level.validity;
  const std::int64_t nulls = validity.for_each_run(range, [&](Range run) {
    for (std::int64_t i = run.begin; i < run.end; ++i) {
      widen(profile.lengths[depth], column.vectors ? column.vector_size(i) : level.items(i).size());
    }
    walk(column, depth + 1, level.items(run), scan, profile);
  });
  profile.nulls += nulls;
}

}  // namespace

Profile profile_of(const Column& column) {
  Profile profile;
  profile.lengths.resize(column.levels.size());
  with_type(column.values.dtype, [&]<typename T>(T) {
    std::conditional_t<std::is_integral_v<T>, IntegerScan<T>, FloatScan<T>> scan;
    walk(column, 0, {0, column.rows}, scan, profile);
    scan.report(profile);
  });
  return profile;
}

}  // namespace roundel::data
