// The C++ type behind each DType, and access to elements that may be misaligned.
#pragma once

#include <complex>
#include <cstring>
#include <limits>
#include <stdexcept>
#include <type_traits>

#include "base/half.h"
#include "roundel/dtype.h"

namespace roundel::collective {

struct Float16 {
  std::uint16_t bits;
  static Float16 from(float value) { return {float_to_float16(value)}; }
  float wide() const { return float16_to_float(bits); }
};

struct BFloat16 {
  std::uint16_t bits;
  static BFloat16 from(float value) { return {float_to_bfloat16(value)}; }
  float wide() const { return bfloat16_to_float(bits); }
};

/// Any byte is a valid Bool, which is not so for bool.
enum class Bool : std::uint8_t {};

template <typename T>
concept Half = std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16>;
template <typename T>
concept Complex = std::is_same_v<T, std::complex<float>> || std::is_same_v<T, std::complex<double>>;

constexpr bool is_half(DType dtype) { return dtype == DType::kFloat16 || dtype == DType::kBFloat16; }
constexpr bool is_complex(DType dtype) { return dtype == DType::kComplex64 || dtype == DType::kComplex128; }
/// Integers and booleans.
constexpr bool is_whole(DType dtype) { return dtype < DType::kFloat16; }

template <typename T>
[[gnu::always_inline]] inline T load(const std::byte* data, std::size_t index) {
  T value;
  std::memcpy(&value, data + index * sizeof(T), sizeof(T));
  return value;
}

template <typename T>
[[gnu::always_inline]] inline void store(std::byte* data, std::size_t index, T value) {
  std::memcpy(data + index * sizeof(T), &value, sizeof(T));
}

/// Calls `visitor.operator()<T>()` with the dtype's C++ type.
template <typename Visitor>
auto visit(DType dtype, Visitor visitor) {
  switch (dtype) {
      // clang-format off
    case DType::kBool: return visitor.template operator()<Bool>();
    case DType::kInt8: return visitor.template operator()<std::int8_t>();
    case DType::kInt16: return visitor.template operator()<std::int16_t>();
    case DType::kInt32: return visitor.template operator()<std::int32_t>();
    case DType::kInt64: return visitor.template operator()<std::int64_t>();
    case DType::kUInt8: return visitor.template operator()<std::uint8_t>();
    case DType::kUInt16: return visitor.template operator()<std::uint16_t>();
    case DType::kUInt32: return visitor.template operator()<std::uint32_t>();
    case DType::kUInt64: return visitor.template operator()<std::uint64_t>();
    case DType::kFloat16: return visitor.template operator()<Float16>();
    case DType::kBFloat16: return visitor.template operator()<BFloat16>();
    case DType::kFloat32: return visitor.template operator()<float>();
    case DType::kFloat64: return visitor.template operator()<double>();
    case DType::kComplex64: return visitor.template operator()<std::complex<float>>();
    case DType::kComplex128: return visitor.template operator()<std::complex<double>>();
      // clang-format on
  }
  throw std::invalid_argument("unknown dtype");
}

/// Truncates toward zero, and stops at the type's limits.
template <typename T>
T saturate(double value) {
  using Limits = std::numeric_limits<T>;
  if (value >= static_cast<double>(Limits::max())) return Limits::max();
  return value > static_cast<double>(Limits::min()) ? static_cast<T>(value) : Limits::min();
}

}  // namespace roundel::collective
