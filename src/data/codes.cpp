#include "data/codes.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace roundel::data {
namespace {

/// Calls `visit` with each row that is not null, and the bytes of its value.
template <typename Visit>
void for_each_key(const Column& column, const Visit& visit) {
  const bool is_text = column.holds_strings && column.levels.size() == 1;
  if (!is_text && (!column.levels.empty() || column.values.dtype != DType::kInt64)) {
    throw std::invalid_argument("a vocabulary takes a flat column of strings or of int64");
  }
  const Validity& validity = is_text ? column.levels[0].validity : column.values.validity;
  const auto* bytes = static_cast<const char*>(column.values.data);
  const std::int64_t size = is_text ? 1 : sizeof(std::int64_t);
  for (std::int64_t row = 0; row < column.rows; ++row) {
    if (validity.is_null(row)) continue;
    const Range items = is_text ? column.levels[0].items(row) : Range{row, row + 1};
    visit(row, std::string_view(bytes + (column.values.offset + items.begin) * size,
                                static_cast<std::size_t>(items.size() * size)));
  }
}

}  // namespace

Codes::Codes(const Column& values) {
  codes_.reserve(static_cast<std::size_t>(values.rows));
  for_each_key(values, [&](std::int64_t row, std::string_view key) { codes_.emplace(key, row + 1); });
}

void Codes::look_up(const Column& column, std::span<std::int64_t> codes) const {
  if (std::cmp_not_equal(codes.size(), column.rows)) throw std::invalid_argument("each row needs a code");
  std::ranges::fill(codes, 0);
  for_each_key(column, [&](std::int64_t row, std::string_view key) {
    const auto found = codes_.find(key);
    if (found != codes_.end()) codes[static_cast<std::size_t>(row)] = found->second;
  });
}

}  // namespace roundel::data
