// Converting Arrow's values to the element type of a batch.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <type_traits>
#include <variant>

#include "base/half.h"
#include "data/column.h"

namespace roundel::data {

struct Float16 {
  std::uint16_t bits;
};
struct BFloat16 {
  std::uint16_t bits;
};

/// Calls `visit` with a value of the C++ type that holds `dtype`.
template <typename Visit>
auto with_type(DType dtype, const Visit& visit) {
  // clang-format off
  switch (dtype) {
    case DType::kBool: return visit(bool{});
    case DType::kInt8: return visit(std::int8_t{});
    case DType::kInt16: return visit(std::int16_t{});
    case DType::kInt32: return visit(std::int32_t{});
    case DType::kInt64: return visit(std::int64_t{});
    case DType::kUInt8: return visit(std::uint8_t{});
    case DType::kUInt16: return visit(std::uint16_t{});
    case DType::kUInt32: return visit(std::uint32_t{});
    case DType::kUInt64: return visit(std::uint64_t{});
    case DType::kFloat16: return visit(Float16{});
    case DType::kBFloat16: return visit(BFloat16{});
    case DType::kFloat32: return visit(float{});
    case DType::kFloat64: return visit(double{});
    default: throw std::invalid_argument("a batch cannot hold complex numbers");
  }
  // clang-format on
}

/// Entry `index` of an Arrow buffer of T, as a type that C++ can compute with.
template <typename T>
auto read_value(const void* data, std::int64_t index) {
  if constexpr (std::is_same_v<T, bool>) {
    return static_cast<std::uint8_t>(load_bit(data, index));
  } else if constexpr (std::is_same_v<T, Float16>) {
    return float16_to_float(load<std::uint16_t>(data, index));
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return bfloat16_to_float(load<std::uint16_t>(data, index));
  } else {
    return load<T>(data, index);
  }
}

using Scalar = std::variant<std::int64_t, std::uint64_t, double>;

/// One value in its final type, such as what stands in for nulls.
class Element {
 public:
  Element(Scalar value, DType dtype);

  std::size_t size() const { return size_; }
  void fill(std::byte* to, std::size_t count) const;

 private:
  std::array<std::byte, 8> bytes_{};
  std::size_t size_;
};

/// Converts values to one type. Whether they fit has been settled before, from the column's profile.
class Caster {
 public:
  Caster(const Values& values, DType to, Scalar fill);

  const Element& filler() const { return filler_; }
  std::size_t element_size() const { return filler_.size(); }

  /// Writes the values in `range`, `stride` bytes apart, with the filler in place of nulls.
  void write(Range range, std::byte* to, std::size_t stride) const;
  void write(Range range, std::byte* to) const { write(range, to, element_size()); }

 private:
  using Kernel = void (*)(const void* data, Range range, std::byte* to, std::size_t stride);

  Values values_;
  Element filler_;
  Kernel kernel_;
};

}  // namespace roundel::data
