// Element-wise loops, compiled for several instruction sets and chosen at run time.
// Pointers need no alignment, and an output may be one of the inputs.
#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "roundel/request.h"

namespace roundel::collective {

/// kBaseline is SSE2 on x86-64 and NEON on Arm, which every such processor has.
enum class Isa : std::uint8_t { kBaseline, kAvx2, kAvx512 };

/// Those that this processor runs, the best last.
const std::vector<Isa>& supported_isas();
std::string_view name_of(Isa isa);

/// out = op(a, b) * factor. Integers and booleans ignore the factor.
using CombineKernel = void (*)(std::byte* out, const std::byte* a, const std::byte* b, std::size_t count,
                               double factor);
/// out = both = (a + both) * factor, in one pass.
using EchoKernel = void (*)(std::byte* out, const std::byte* a, std::byte* both, std::size_t count,
                            double factor);
/// Moves `size` bytes from `place` to `out` and from `next` to `place`, in one pass. None may overlap.
using TradeKernel = void (*)(std::byte* out, std::byte* place, const std::byte* next, std::size_t size);
using ConvertKernel = void (*)(std::byte* out, const std::byte* in, std::size_t count);

/// For Sum, Min, Max and Product on every type but the half types. Null where the type has no such op.
CombineKernel combine_kernel(DType dtype, ReduceOp op, Isa isa = supported_isas().back());
/// For the Sum of real floats, which is what gradients need, unless float16 has no instructions. Else null.
EchoKernel echo_kernel(DType dtype, ReduceOp op, Isa isa = supported_isas().back());
TradeKernel trade_kernel(Isa isa = supported_isas().back());
/// From a half type to float32, and back.
ConvertKernel widen_kernel(DType half, Isa isa = supported_isas().back());
ConvertKernel narrow_kernel(DType half, Isa isa = supported_isas().back());

}  // namespace roundel::collective
