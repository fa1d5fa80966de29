// The average of whole numbers, whose sum need not fit their own type. They travel as int64 parts, to be
// summed: one for each narrow number, and two of 32 bits for each wide one.
#pragma once

#include <cstdint>
#include <vector>

#include "roundel/request.h"

namespace roundel::collective {

bool averages_whole_numbers(DType dtype, ReduceOp op);

/// The parts of each number after multiplying it by `factor` in its own type.
std::vector<std::int64_t> split_into_parts(DType dtype, const std::byte* in, std::size_t count,
                                           double factor);
constexpr std::size_t parts_in(DType dtype) { return size_of(dtype) == 8 ? 2 : 1; }

/// Writes factor * sum / members, truncated toward zero.
void average_from_parts(DType dtype, std::byte* out, const std::vector<std::int64_t>& sums, double factor,
                        int members);

}  // namespace roundel::collective
