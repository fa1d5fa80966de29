#include "data/moments.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <stdexcept>

namespace roundel::data {
namespace {

constexpr std::size_t kDigitBits = 64;
constexpr std::size_t kFractionBits = 52;

/// Calls `visit` with each value and its position in its row.
template <typename Value, typename Visit>
void for_each_value(std::span<Value> rows, std::size_t width, const Visit& visit) {
  if (rows.empty()) return;
  if (width == 0 || rows.size() % width != 0) throw std::invalid_argument("the rows have another width");
  for (std::size_t start = 0; start < rows.size(); start += width) {
    for (std::size_t position = 0; position < width; ++position) visit(rows[start + position], position);
  }
}

}  // namespace

void ExactSum::add(Magnitude magnitude, std::size_t shift, bool is_negative) {
  const std::size_t place = shift / kDigitBits;
  if (digits.empty()) first = place;
  if (place < first) {
    digits.insert(digits.begin(), first - place, 0);
    first = place;
  }
  if (digits.size() < place - first + 3) digits.resize(place - first + 3);

  const auto low = [](Magnitude value) { return Magnitude{static_cast<std::uint64_t>(value)}; };
  const Magnitude below = low(magnitude) << (shift % kDigitBits);
  const Magnitude above = (magnitude >> kDigitBits) << (shift % kDigitBits);
  std::size_t index = place - first;
  for (const Magnitude part : {low(below), (below >> kDigitBits) + low(above), above >> kDigitBits}) {
    digits[index++] += is_negative ? -static_cast<Digit>(part) : static_cast<Digit>(part);
  }
}

void add_rows(std::span<const double> rows, std::span<Moments> moments) {
  for_each_value(rows, moments.size(), [&](double value, std::size_t position) {
    if (std::isnan(value)) return;
    if (std::isinf(value)) throw std::invalid_argument("a value is infinite");
    Moments& own = moments[position];
    ++own.count;
    if (value == 0) return;
    const auto bits = std::bit_cast<std::uint64_t>(std::abs(value));
    const std::size_t shift = std::max<std::size_t>(bits >> kFractionBits, 1) - 1;
    const ExactSum::Magnitude mantissa = bits - (shift << kFractionBits);  // With its leading one, if normal.
    own.sum.add(mantissa, shift, value < 0);
    own.squares.add(mantissa * mantissa, 2 * shift, false);
  });
}

void fill_missing(std::span<double> rows, std::span<const double> fills) {
  for_each_value(rows, fills.size(), [&](double& value, std::size_t position) {
    if (std::isnan(value)) value = fills[position];
  });
}

void standardize(std::span<double> rows, std::span<const double> means, std::span<const double> scales) {
  if (means.size() != scales.size()) throw std::invalid_argument("each mean needs a scale");
  for_each_value(rows, means.size(), [&](double& value, std::size_t position) {
    value = (value - means[position]) / scales[position];
  });
}

}  // namespace roundel::data
