#include "data/cast.h"

#include <algorithm>
#include <cstring>
#include <limits>

namespace roundel::data {
namespace {

template <typename To, typename From>
To convert(From value) {
  if constexpr (std::is_same_v<To, Float16>) {
    return {float_to_float16(static_cast<float>(value))};
  } else if constexpr (std::is_same_v<To, BFloat16>) {
    return {float_to_bfloat16(static_cast<float>(value))};
  } else if constexpr (std::is_same_v<To, bool>) {
    return value != 0;
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    // What lies under a null can be anything, and converting a float that is out of range is undefined.
    constexpr auto kLow = static_cast<From>(std::numeric_limits<To>::min());
    constexpr To kHalf = std::numeric_limits<To>::max() / 2 + 1;
    return value >= kLow && value < static_cast<From>(kHalf) * 2 ? static_cast<To>(value) : To{};
  } else {
    return static_cast<To>(value);  // NOLINT(bugprone-signed-char-misuse): int8 is a number here.
  }
}

template <typename To, typename From>
void cast_range(const void* data, Range range, std::byte* to, std::size_t stride) {
  if (stride == sizeof(To)) {  // A constant stride lets the compiler vectorise.
    for (std::int64_t i = range.begin; i < range.end; ++i, to += sizeof(To)) {
      store(to, convert<To>(read_value<From>(data, i)));
    }
  } else {
    for (std::int64_t i = range.begin; i < range.end; ++i, to += stride) {
      store(to, convert<To>(read_value<From>(data, i)));
    }
  }
}

}  // namespace

Element::Element(Scalar value, DType dtype) : size_(size_of(dtype)) {
  with_type(dtype, [&]<typename To>(To) {
    std::visit([&](auto number) { store(bytes_.data(), convert<To>(number)); }, value);
  });
}

void Element::fill(std::byte* to, std::size_t count) const {
  if (count == 0) return;
  if (load<std::uint64_t>(bytes_.data()) == 0) {
    std::memset(to, 0, count * size_);
    return;
  }
  std::memcpy(to, bytes_.data(), size_);
  for (std::size_t done = 1; done < count; done *= 2) {
    std::memcpy(to + done * size_, to, std::min(done, count - done) * size_);
  }
}

Caster::Caster(const Values& values, DType to, Scalar fill)
    : values_(values), filler_(fill, to), kernel_(with_type(to, [&]<typename To>(To) {
        return with_type(values.dtype, []<typename From>(From) -> Kernel { return cast_range<To, From>; });
      })) {}

void Caster::write(Range range, std::byte* to, std::size_t stride) const {
  kernel_(values_.data, {values_.offset + range.begin, values_.offset + range.end}, to, stride);
  if (values_.validity.bits == nullptr) return;
  for (std::int64_t i = range.begin; i < range.end; ++i, to += stride) {
    if (values_.validity.is_null(i)) filler_.fill(to, 1);
  }
}

}  // namespace roundel::data
