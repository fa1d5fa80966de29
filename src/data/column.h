// A checked view of one Arrow array: numbers or text under any depth of lists, or Spark's vectors.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "data/bytes.h"
#include "roundel/arrow_abi.h"
#include "roundel/dtype.h"

namespace roundel::data {

inline constexpr int kMaxNesting = 16;

struct Range {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  std::int64_t size() const { return end - begin; }
};

struct Validity {
  const void* bits = nullptr;  // Absent when nothing is null.
  std::int64_t offset = 0;

  bool is_null(std::int64_t index) const { return bits != nullptr && !load_bit(bits, offset + index); }

  /// Calls `visit` with each run of entries that are not null, and returns the number of nulls.
  template <typename Visit>
  std::int64_t for_each_run(Range range, const Visit& visit) const {
    std::int64_t nulls = 0;
    std::int64_t start = range.begin;
    for (std::int64_t i = range.begin; bits != nullptr && i < range.end; ++i) {
      if (!is_null(i)) continue;
      if (i > start) visit(Range{start, i});
      start = i + 1;
      ++nulls;
    }
    if (range.end > start) visit(Range{start, range.end});
    return nulls;
  }
};

/// A flat array of numbers. Booleans are bits.
struct Values {
  DType dtype = DType::kUInt8;
  const void* data = nullptr;
  std::int64_t offset = 0;
  Validity validity;
  std::int64_t tick = 0;  // For times and durations, the nanoseconds in their unit.
};

/// One level of lists, each of which is a range of the next level.
struct Level {
  enum class Kind : std::uint8_t { kFixed, kOffsets32, kOffsets64 };

  Kind kind = Kind::kFixed;
  const void* offsets = nullptr;
  std::int64_t fixed_size = 0;
  std::int64_t offset = 0;
  Validity validity;

  std::int64_t start(std::int64_t index) const {
    if (kind == Kind::kFixed) return (offset + index) * fixed_size;
    return kind == Kind::kOffsets32 ? load<std::int32_t>(offsets, offset + index)
                                    : load<std::int64_t>(offsets, offset + index);
  }
  Range items(Range lists) const { return {start(lists.begin), start(lists.end)}; }
  Range items(std::int64_t index) const { return items({index, index + 1}); }
};

/// What a column of Spark's vectors has beside its list of values.
struct Vectors {
  Validity validity;
  Values kinds;
  Values sizes;
  Level index_lists;
  Values indices;

  bool is_sparse(std::int64_t row) const { return load<std::int8_t>(kinds.data, kinds.offset + row) == 0; }
  std::int32_t sparse_size(std::int64_t row) const {
    return load<std::int32_t>(sizes.data, sizes.offset + row);
  }
  std::int32_t index(std::int64_t at) const { return load<std::int32_t>(indices.data, indices.offset + at); }
};

/// Borrows the array's buffers. A string is a list of bytes.
struct Column {
  std::int64_t rows = 0;
  std::vector<Level> levels;  // Outermost first.
  Values values;
  std::optional<Vectors> vectors;
  bool holds_strings = false;

  /// The length of the vector in a row that is not null.
  std::int64_t vector_size(std::int64_t row) const {
    return vectors->is_sparse(row) ? vectors->sparse_size(row) : levels[0].items(row).size();
  }
};

/// Checks every offset and index that the view can reach, and throws std::invalid_argument at the first bad
/// one. The interface does not carry the sizes of buffers, so those are the producer's word.
Column import_column(const ArrowSchema& schema, const ArrowArray& array);

}  // namespace roundel::data
