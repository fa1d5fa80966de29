#include "collective/whole_average.h"

#include "base/bytes.h"
#include "collective/element.h"
#include "collective/reduction.h"

namespace roundel::collective {
namespace {

__extension__ using Sum = __int128;

constexpr std::int64_t kPartBase = std::int64_t{1} << 32;

}  // namespace

bool averages_whole_numbers(DType dtype, ReduceOp op) {
  return op == ReduceOp::kAverage && is_whole(dtype) && dtype != DType::kBool;
}

std::vector<std::int64_t> split_into_parts(DType dtype, const std::byte* in, std::size_t count,
                                           double factor) {
  Scratch scratch;
  std::byte* const scaled = scratch.reserve(count * size_of(dtype));
  scale(dtype, scaled, in, count, factor);
  std::vector<std::int64_t> parts(count * parts_in(dtype));
  visit(dtype, [&]<typename T>() {
    if constexpr (std::is_integral_v<T>) {
      for (std::size_t i = 0; i < count; ++i) {
        const Sum value = load<T>(scaled, i);  // NOLINT(bugprone-signed-char-misuse): int8 is a number here.
        if constexpr (sizeof(T) == 8) {
          parts[2 * i] = static_cast<std::int64_t>(value / kPartBase);
          parts[2 * i + 1] = static_cast<std::int64_t>(value % kPartBase);
        } else {
          parts[i] = static_cast<std::int64_t>(value);
        }
      }
    }
  });
  return parts;
}

void average_from_parts(DType dtype, std::byte* out, const std::vector<std::int64_t>& sums, double factor,
                        int members) {
  visit(dtype, [&]<typename T>() {
    if constexpr (std::is_integral_v<T>) {
      for (std::size_t i = 0; i < sums.size() / parts_in(dtype); ++i) {
        const Sum sum = sizeof(T) == 8 ? Sum{sums[2 * i]} * kPartBase + sums[2 * i + 1] : sums[i];
        store(out, i,
              factor == 1 ? static_cast<T>(sum / members)
                          : saturate<T>(static_cast<double>(sum) * factor / members));
      }
    }
  });
}

}  // namespace roundel::collective
