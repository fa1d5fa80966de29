#include "collective/kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "collective/element.h"

namespace roundel::collective {
namespace {

// Min and Max pass a NaN on, as NumPy and torch do. Integers wrap round.
template <ReduceOp kOp, typename T>
[[gnu::always_inline]] inline T apply(T a, T b) {
  if constexpr (std::is_same_v<T, Bool>) {
    const int votes = int{a != Bool{}} + int{b != Bool{}};
    return static_cast<Bool>(kOp == ReduceOp::kSum || kOp == ReduceOp::kMax ? votes != 0 : votes == 2);
  } else if constexpr (kOp == ReduceOp::kMin) {
    return a < b || a != a ? a : b;  // NOLINT(misc-redundant-expression)
  } else if constexpr (kOp == ReduceOp::kMax) {
    return a > b || a != a ? a : b;  // NOLINT(misc-redundant-expression)
  } else if constexpr (std::is_integral_v<T>) {
    using Unsigned = std::conditional_t<sizeof(T) == 8, std::uint64_t, std::uint32_t>;
    const auto x = static_cast<Unsigned>(static_cast<std::make_unsigned_t<T>>(a));
    const auto y = static_cast<Unsigned>(static_cast<std::make_unsigned_t<T>>(b));
    return static_cast<T>(kOp == ReduceOp::kSum ? x + y : x * y);
  } else {
    return kOp == ReduceOp::kSum ? a + b : a * b;
  }
}

template <ReduceOp kOp, typename T>
struct Combine {
  [[gnu::always_inline]] static void run(std::byte* out, const std::byte* a, const std::byte* b,
                                         std::size_t count, double factor) {
#pragma omp simd
    for (std::size_t i = 0; i < count; ++i) {
      T value = apply<kOp>(load<T>(a, i), load<T>(b, i));
      if constexpr (std::is_floating_point_v<T>) value *= static_cast<T>(factor);
      if constexpr (Complex<T>) value *= static_cast<typename T::value_type>(factor);
      store(out, i, value);
    }
  }
};

// A complex sum is the sum of twice as many reals.
template <Complex T>
struct Combine<ReduceOp::kSum, T> {
  [[gnu::always_inline]] static void run(std::byte* out, const std::byte* a, const std::byte* b,
                                         std::size_t count, double factor) {
    Combine<ReduceOp::kSum, typename T::value_type>::run(out, a, b, 2 * count, factor);
  }
};

template <typename T>
struct Echo {
  [[gnu::always_inline]] static void run(std::byte* out, const std::byte* a, std::byte* both,
                                         std::size_t count, double factor) {
#pragma omp simd
    for (std::size_t i = 0; i < count; ++i) {
      const T value = (load<T>(a, i) + load<T>(both, i)) * static_cast<T>(factor);
      store(out, i, value);
      store(both, i, value);
    }
  }
};

// The tray's lines are in the peer's cache. A loop with so much work for each would fetch too few at once.
constexpr std::size_t kAhead = 2048;

template <Half T>
void echo_halves(std::byte* out, const std::byte* a, std::byte* both, std::size_t count, float factor) {
  for (std::size_t i = 0; i < count; ++i) {
    const T value = T::from((load<T>(a, i).wide() + load<T>(both, i).wide()) * factor);
    store(out, i, value);
    store(both, i, value);
  }
}

// Two values share a 32-bit lane, so nothing is shuffled. The processors' own instruction for narrowing would
// flush subnormals. A NaN that comes of two such values has no low bits, so rounding cannot spoil it.
template <>
struct Echo<BFloat16> {
  [[gnu::always_inline]] static std::uint32_t sum(std::uint32_t a, std::uint32_t b, float factor) {
    const auto bits =
        std::bit_cast<std::uint32_t>((std::bit_cast<float>(a) + std::bit_cast<float>(b)) * factor);
    return bits + 0x7fffU + ((bits >> 16) & 1U);
  }

  [[gnu::always_inline]] static void run(std::byte* out, const std::byte* a, std::byte* both,
                                         std::size_t count, double factor) {
    constexpr std::uint32_t kHigh = 0xffff0000U;
    const auto by = static_cast<float>(factor);
    for (; count >= 32; count -= 32, out += 64, a += 64, both += 64) {
      __builtin_prefetch(both + kAhead);
#pragma omp simd
      for (std::size_t i = 0; i < 16; ++i) {
        const auto x = load<std::uint32_t>(a, i);
        const auto y = load<std::uint32_t>(both, i);
        const std::uint32_t pair = (sum(x & kHigh, y & kHigh, by) & kHigh) | sum(x << 16, y << 16, by) >> 16;
        store(out, i, pair);
        store(both, i, pair);
      }
    }
    echo_halves<BFloat16>(out, a, both, count, by);
  }
};

struct Trade {
  [[gnu::always_inline]] static void run(std::byte* out, std::byte* place, const std::byte* next,
                                         std::size_t size) {
    // A plain loop over bytes would be compiled into two passes of memcpy.
    using Chunk [[gnu::vector_size(32), gnu::aligned(1), gnu::may_alias]] = char;
    std::size_t at = 0;
    for (; at + sizeof(Chunk) <= size; at += sizeof(Chunk)) {
      *reinterpret_cast<Chunk*>(out + at) = *reinterpret_cast<const Chunk*>(place + at);
      *reinterpret_cast<Chunk*>(place + at) = *reinterpret_cast<const Chunk*>(next + at);
    }
    std::memcpy(out + at, place + at, size - at);
    std::memcpy(place + at, next + at, size - at);
  }
};

template <Half T>
struct Widen {
  [[gnu::always_inline]] static void run(std::byte* out, const std::byte* in, std::size_t count) {
#pragma omp simd
    for (std::size_t i = 0; i < count; ++i) store(out, i, T{load<std::uint16_t>(in, i)}.wide());
  }
};

template <Half T>
struct Narrow {
  [[gnu::always_inline]] static void run(std::byte* out, const std::byte* in, std::size_t count) {
#pragma omp simd
    for (std::size_t i = 0; i < count; ++i) store(out, i, T::from(load<float>(in, i)).bits);
  }
};

// The same loop, compiled once for each instruction set.
template <typename Loop, typename Signature = decltype(&Loop::run)>
struct Versions;

template <typename Loop, typename... Arguments>
struct Versions<Loop, void (*)(Arguments...)> {
  static void baseline(Arguments... arguments) { Loop::run(arguments...); }
#if defined(__x86_64__)
  [[gnu::target("avx2")]] static void avx2(Arguments... arguments) { Loop::run(arguments...); }
  [[gnu::target("avx512f,avx512bw,avx512dq,avx512vl")]] static void avx512(Arguments... arguments) {
    Loop::run(arguments...);
  }
  static auto pick(Isa isa) { return isa == Isa::kAvx512 ? &avx512 : isa == Isa::kAvx2 ? &avx2 : &baseline; }
#else
  static auto pick(Isa /*isa*/) { return &baseline; }
#endif
};

#if defined(__x86_64__)
[[gnu::target("avx2,f16c")]] void widen_f16c(std::byte* out, const std::byte* in, std::size_t count) {
  for (; count >= 8; count -= 8, out += 32, in += 16) {
    _mm256_storeu_ps(reinterpret_cast<float*>(out),
                     _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i_u*>(in))));
  }
  Widen<Float16>::run(out, in, count);
}

[[gnu::target("avx2,f16c")]] void narrow_f16c(std::byte* out, const std::byte* in, std::size_t count) {
  for (; count >= 8; count -= 8, out += 16, in += 32) {
    _mm_storeu_si128(
        reinterpret_cast<__m128i_u*>(out),
        _mm256_cvtps_ph(_mm256_loadu_ps(reinterpret_cast<const float*>(in)), _MM_FROUND_TO_NEAREST_INT));
  }
  Narrow<Float16>::run(out, in, count);
}

[[gnu::target("avx2,f16c")]] void echo_f16c(std::byte* out, const std::byte* a, std::byte* both,
                                            std::size_t count, double factor) {
  const auto by = static_cast<float>(factor);
  for (; count >= 8; count -= 8, out += 16, a += 16, both += 16) {
    __builtin_prefetch(both + kAhead);
    const __m256 sum = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i_u*>(a))) +
                       _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<__m128i_u*>(both)));
    const __m128i value = _mm256_cvtps_ph(sum * by, _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i_u*>(out), value);
    _mm_storeu_si128(reinterpret_cast<__m128i_u*>(both), value);
  }
  echo_halves<Float16>(out, a, both, count, by);
}

// The masked forms, since GCC 12 warns of the others' undefined operand.
[[gnu::target("avx512f,f16c")]] void echo_avx512(std::byte* out, const std::byte* a, std::byte* both,
                                                 std::size_t count, double factor) {
  constexpr __mmask16 kAll = 0xffff;
  const auto by = static_cast<float>(factor);
  for (; count >= 16; count -= 16, out += 32, a += 32, both += 32) {
    __builtin_prefetch(both + kAhead);
    const __m512 sum =
        _mm512_maskz_cvtph_ps(kAll, _mm256_loadu_si256(reinterpret_cast<const __m256i_u*>(a))) +
        _mm512_maskz_cvtph_ps(kAll, _mm256_loadu_si256(reinterpret_cast<__m256i_u*>(both)));
    const __m256i value = _mm512_maskz_cvtps_ph(kAll, sum * by, _MM_FROUND_TO_NEAREST_INT);
    _mm256_storeu_si256(reinterpret_cast<__m256i_u*>(out), value);
    _mm256_storeu_si256(reinterpret_cast<__m256i_u*>(both), value);
  }
  echo_halves<Float16>(out, a, both, count, by);
}
#endif

}  // namespace

const std::vector<Isa>& supported_isas() {
  static const auto* const isas = [] {
    auto* found = new std::vector{Isa::kBaseline};
#if defined(__x86_64__)
    // Every processor with AVX2 also has F16C.
    if (__builtin_cpu_supports("avx2")) found->push_back(Isa::kAvx2);
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      found->push_back(Isa::kAvx512);
    }
#endif
    return found;
  }();
  return *isas;
}

std::string_view name_of(Isa isa) {
#if defined(__x86_64__)
  constexpr std::string_view kBaseline = "SSE2";
#elif defined(__aarch64__)
  constexpr std::string_view kBaseline = "NEON";
#else
  constexpr std::string_view kBaseline = "scalar";
#endif
  return isa == Isa::kAvx512 ? "AVX-512" : isa == Isa::kAvx2 ? "AVX2" : kBaseline;
}

CombineKernel combine_kernel(DType dtype, ReduceOp op, Isa isa) {
  return visit(dtype, [&]<typename T>() -> CombineKernel {
    if constexpr (!Half<T>) {
      if (op == ReduceOp::kSum) return Versions<Combine<ReduceOp::kSum, T>>::pick(isa);
      if (op == ReduceOp::kProduct) return Versions<Combine<ReduceOp::kProduct, T>>::pick(isa);
    }
    if constexpr (!Half<T> && !Complex<T>) {
      if (op == ReduceOp::kMin) return Versions<Combine<ReduceOp::kMin, T>>::pick(isa);
      if (op == ReduceOp::kMax) return Versions<Combine<ReduceOp::kMax, T>>::pick(isa);
    }
    return nullptr;
  });
}

EchoKernel echo_kernel(DType dtype, ReduceOp op, Isa isa) {
  if (op != ReduceOp::kSum) return nullptr;
#if defined(__x86_64__)
  if (dtype == DType::kFloat16 && isa != Isa::kBaseline) return isa == Isa::kAvx512 ? echo_avx512 : echo_f16c;
#endif
  if (dtype == DType::kBFloat16) return Versions<Echo<BFloat16>>::pick(isa);
  if (dtype == DType::kFloat32) return Versions<Echo<float>>::pick(isa);
  return dtype == DType::kFloat64 ? Versions<Echo<double>>::pick(isa) : nullptr;
}

TradeKernel trade_kernel(Isa isa) { return Versions<Trade>::pick(isa); }

ConvertKernel widen_kernel(DType half, Isa isa) {
  if (half == DType::kBFloat16) return Versions<Widen<BFloat16>>::pick(isa);
#if defined(__x86_64__)
  if (isa != Isa::kBaseline) return widen_f16c;
#endif
  return Versions<Widen<Float16>>::baseline;
}

ConvertKernel narrow_kernel(DType half, Isa isa) {
  if (half == DType::kBFloat16) return Versions<Narrow<BFloat16>>::pick(isa);
#if defined(__x86_64__)
  if (isa != Isa::kBaseline) return narrow_f16c;
#endif
  return Versions<Narrow<Float16>>::baseline;
}

}  // namespace roundel::collective
