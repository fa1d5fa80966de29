// Points on the plane y = 2a - 3b + 0.5, as an Arrow C stream of one record batch.
//
// A real program gets its stream from Arrow, DuckDB, ADBC or the like. This one needs no library.
#pragma once

#include <roundel/arrow_abi.h>

#include <array>
#include <cstddef>
#include <random>
#include <utility>
#include <vector>

/// Owns all that the stream points to, and so must outlive its reader.
class Points {
 public:
  Points(int rows, unsigned seed) {
    std::mt19937 random(seed);
    std::uniform_real_distribution<double> coordinate(-1, 1);
    for (int row = 0; row < rows; ++row) {
      const double a = values_[0].emplace_back(coordinate(random));
      const double b = values_[1].emplace_back(coordinate(random));
      values_[2].push_back(2 * a - 3 * b + 0.5);
    }
    for (std::size_t i = 0; i < kNames.size(); ++i) {
      buffers_[i] = {nullptr, values_[i].data()};
      fields_[i] = {"g", kNames[i], nullptr, 0, 0, nullptr, nullptr, release, nullptr};
      columns_[i] = {rows, 0, 0, 2, 0, buffers_[i].data(), nullptr, nullptr, release, nullptr};
      field_list_[i] = &fields_[i];
      column_list_[i] = &columns_[i];
    }
    schema_ = {"+s", "", nullptr, 0, kNames.size(), field_list_.data(), nullptr, release, nullptr};
    batch_ = {rows, 0, 0, 1, kNames.size(), &no_nulls_, column_list_.data(), nullptr, release, nullptr};
  }
  Points(const Points&) = delete;
  Points& operator=(const Points&) = delete;

  ArrowArrayStream stream() {
    return {[](ArrowArrayStream* self, ArrowSchema* out) {
              *out = static_cast<Points*>(self->private_data)->schema_;
              return 0;
            },
            [](ArrowArrayStream* self, ArrowArray* out) {
              *out = std::exchange(static_cast<Points*>(self->private_data)->batch_, {});  // Empty ends it.
              return 0;
            },
            [](ArrowArrayStream*) -> const char* { return nullptr; }, release, this};
  }

 private:
  static constexpr std::array<const char*, 3> kNames = {"a", "b", "y"};

  template <typename T>
  static void release(T* self) {
    self->release = nullptr;
  }

  std::array<std::vector<double>, 3> values_;
  std::array<std::array<const void*, 2>, 3> buffers_{};
  std::array<ArrowSchema, 3> fields_{};
  std::array<ArrowSchema*, 3> field_list_{};
  std::array<ArrowArray, 3> columns_{};
  std::array<ArrowArray*, 3> column_list_{};
  const void* no_nulls_ = nullptr;
  ArrowSchema schema_{};
  ArrowArray batch_{};
};
