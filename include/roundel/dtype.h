// Element types.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace roundel {

enum class DType : std::uint8_t {
  kBool,  // One byte, 0 or 1.
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex64,
  kComplex128,
};

inline constexpr std::size_t kDTypeCount = 15;

/// Bytes in one element.
constexpr std::size_t size_of(DType dtype) {
  constexpr std::uint8_t kSizes[kDTypeCount] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8, 8, 16};
  return kSizes[static_cast<std::size_t>(dtype)];
}

/// The name that NumPy and torch give the type, such as "float32".
std::string_view name_of(DType dtype);

}  // namespace roundel
