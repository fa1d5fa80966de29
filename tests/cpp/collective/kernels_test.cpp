#include "collective/kernels.h"

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <random>

#include "collective/element.h"
#include "collective/reduction.h"

namespace roundel::collective {
namespace {

template <typename T>
std::byte* raw(std::vector<T>& values) {
  return reinterpret_cast<std::byte*>(values.data());
}

// Every length up to several vectors, at addresses that nothing aligns.
template <typename T>
void expect_kernel(DType dtype, ReduceOp op, T (*reference)(T, T)) {
  std::minstd_rand random(1);
  for (const Isa isa : supported_isas()) {
    for (std::size_t count = 0; count < 140; ++count) {
      std::vector<std::byte> a(1 + count * sizeof(T));
      std::vector<std::byte> b(3 + count * sizeof(T));
      std::vector<T> expected(count);
      for (std::size_t i = 0; i < count; ++i) {
        const auto draw = [&] {
          return static_cast<T>(static_cast<T>(static_cast<int>(random() % 200) - 100) / T{7});
        };
        store(a.data() + 1, i, draw());
        store(b.data() + 3, i, draw());
        expected[i] = reference(load<T>(a.data() + 1, i), load<T>(b.data() + 3, i));
        if constexpr (std::is_floating_point_v<T>) expected[i] *= static_cast<T>(0.3);
      }
      combine_kernel(dtype, op, isa)(a.data() + 1, a.data() + 1, b.data() + 3, count, 0.3);
      for (std::size_t i = 0; i < count; ++i) {
        ASSERT_EQ(load<T>(a.data() + 1, i), expected[i])
            << name_of(isa) << ' ' << name_of(dtype) << ' ' << count;
      }
    }
  }
}

template <typename T>
void expect_kernels(DType dtype) {
  expect_kernel<T>(dtype, ReduceOp::kSum, [](T a, T b) { return static_cast<T>(a + b); });
  expect_kernel<T>(dtype, ReduceOp::kProduct, [](T a, T b) { return static_cast<T>(a * b); });
  expect_kernel<T>(dtype, ReduceOp::kMin, [](T a, T b) { return std::min(a, b); });
  expect_kernel<T>(dtype, ReduceOp::kMax, [](T a, T b) { return std::max(a, b); });
}

TEST(Kernels, EveryInstructionSetGivesTheScalarResult) {
  expect_kernels<float>(DType::kFloat32);
  expect_kernels<double>(DType::kFloat64);
  expect_kernels<std::int8_t>(DType::kInt8);
  expect_kernels<std::uint8_t>(DType::kUInt8);
  expect_kernels<std::int16_t>(DType::kInt16);
  expect_kernels<std::int32_t>(DType::kInt32);
  expect_kernels<std::int64_t>(DType::kInt64);
  expect_kernels<std::uint64_t>(DType::kUInt64);
}

TEST(Kernels, EchoAndTradeWriteBothPlacesAndNothingBeyond) {
  for (const Isa isa : supported_isas()) {
    for (std::size_t count = 0; count < 70; ++count) {
      std::vector<float> own(count + 1);
      std::iota(own.begin(), own.end(), 1);
      std::vector<float> place(count + 1, 3);
      std::vector<float> out(count + 1, -1);
      echo_kernel(DType::kFloat32, ReduceOp::kSum, isa)(raw(out), raw(own), raw(place), count, 0.5);
      std::vector<float> taken(count + 1, -1);
      trade_kernel(isa)(raw(taken), raw(place), raw(own), count * sizeof(float));
      for (std::size_t i = 0; i < count; ++i) ASSERT_EQ(out[i], (own[i] + 3) / 2);
      EXPECT_EQ(out.back(), -1);
      EXPECT_EQ(taken, out);
      own.back() = 3;
      EXPECT_EQ(place, own);
    }
  }
}

// Every bit pattern meets several others: subnormals, ties, overflow, infinities and NaNs among them.
template <Half T>
void expect_echo_of_halves(DType dtype, Isa isa) {
  const EchoKernel echo = echo_kernel(dtype, ReduceOp::kSum, isa);
  for (const unsigned stride : {1U, 3U, 40503U, 65535U}) {
    std::vector<std::uint16_t> own((1 << 16) + 15);
    std::iota(own.begin(), own.end(), 0);
    std::vector<std::uint16_t> both = own;
    for (std::uint16_t& bits : both) bits = static_cast<std::uint16_t>(bits * stride + 1);
    const std::vector<std::uint16_t> theirs = both;
    std::vector<std::uint16_t> out(own.size());
    const float factor = stride == 3 ? 1 : 0.5;
    echo(raw(out), raw(own), raw(both), own.size(), factor);
    ASSERT_EQ(out, both);
    for (std::size_t i = 0; i < own.size(); ++i) {
      const float sum = (T{own[i]}.wide() + T{theirs[i]}.wide()) * factor;
      ASSERT_TRUE(std::isnan(sum) ? std::isnan(T{out[i]}.wide()) : out[i] == T::from(sum).bits)
          << name_of(isa) << ' ' << own[i] << ' ' << theirs[i];
    }
  }
}

TEST(Kernels, HalvesAreSummedInFloat32AndRoundedOnce) {
  for (const Isa isa : supported_isas()) {
    expect_echo_of_halves<BFloat16>(DType::kBFloat16, isa);
    if (isa != Isa::kBaseline) expect_echo_of_halves<Float16>(DType::kFloat16, isa);
  }
}

TEST(Kernels, EveryHalfValueSurvivesWideningAndNarrowing) {
  std::vector<std::uint16_t> all(1 << 16);
  std::iota(all.begin(), all.end(), 0);
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    for (const Isa isa : supported_isas()) {
      std::vector<float> wide(all.size());
      std::vector<std::uint16_t> back(all.size());
      widen_kernel(dtype, isa)(raw(wide), raw(all), all.size());
      narrow_kernel(dtype, isa)(raw(back), raw(wide), all.size());
      EXPECT_EQ(wide[dtype == DType::kFloat16 ? 0x3c00 : 0x3f80], 1.0F);
      for (const std::uint16_t bits : all) ASSERT_TRUE(std::isnan(wide[bits]) || back[bits] == bits) << bits;
    }
  }
}

TEST(Scale, WholeNumbersDivideExactlyAndSaturate) {
  std::vector<std::int64_t> values{49, -97, INT64_MAX};
  scale(DType::kInt64, raw(values), raw(values), values.size(), 1, 49);
  EXPECT_EQ(values, (std::vector<std::int64_t>{1, -1, INT64_MAX / 49}));
  scale(DType::kInt64, raw(values), raw(values), values.size(), -100.5);
  EXPECT_EQ(values, (std::vector<std::int64_t>{-100, 100, INT64_MIN}));
}

}  // namespace
}  // namespace roundel::collective
