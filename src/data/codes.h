// The codes of a vocabulary.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>

#include "data/column.h"

namespace roundel::data {

/// Columns are flat, and hold strings or int64. Any other throws std::invalid_argument.
class Codes {
 public:
  /// A value's code is its place in `values`, counted from 1.
  explicit Codes(const Column& values);

  /// Writes each row's code, or 0 if it is null or unknown.
  void look_up(const Column& column, std::span<std::int64_t> codes) const;

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  std::unordered_map<std::string, std::int64_t, Hash, std::equal_to<>> codes_;
};

}  // namespace roundel::data
