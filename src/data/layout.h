// How the chosen columns lie in a packed row.
//
// A row starts with a fixed part, where a dense field has its values, already in their final type. If any
// field varies in size, the row opens with its own size, such a field has the offset of its data within the
// row, and that data follows the fixed part:
//   sparse: a count, then that many indices unless the count is the full width, then the values;
//   ragged: depth first, each list of a ragged level being its length and then its items.
// Sizes, offsets, counts, indices and lengths are all of type Count.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "data/cast.h"

namespace roundel::data {

using Count = std::uint32_t;

inline constexpr std::size_t kMaxRowBytes = std::size_t{1} << 30;
inline constexpr std::int64_t kRagged = -1;

using Shape = std::vector<std::int64_t>;

/// One input column.
struct Field {
  Shape dims;           // The length of each level of lists, or kRagged.
  bool sparse = false;  // Whether vectors stay sparse until they are gathered.
  Scalar fill;          // Stands in for nulls.

  // Set by Layout.
  std::size_t offset = 0;        // In the fixed part.
  std::size_t ragged_depth = 0;  // The levels down to the last ragged one.
  std::size_t width = 1;         // Values in each item below those levels: all of them, if none is ragged.

  bool is_dense() const { return !sparse && ragged_depth == 0; }
};

/// One entry of a batch: dense and sparse fields side by side, or a single ragged one.
struct Output {
  DType dtype = DType::kFloat32;
  Shape shape;  // Of one row. For a ragged field it starts as the field's dims do.
  std::vector<Field> fields;
  Scalar pad;

  bool is_ragged() const { return fields[0].ragged_depth > 0; }
};

class Layout {
 public:
  /// Bytes that go from each row to one output unchanged. Neighbouring dense fields make one copy.
  struct Copy {
    std::size_t output;
    std::size_t from;
    std::size_t to;
    std::size_t bytes;
  };

  /// Throws std::invalid_argument if shapes and fields disagree, or a row would pass kMaxRowBytes.
  explicit Layout(std::vector<Output> outputs);

  const std::vector<Output>& outputs() const { return outputs_; }
  const std::vector<Copy>& copies() const { return copies_; }
  std::size_t fixed_bytes() const { return fixed_bytes_; }
  bool is_variable() const { return is_variable_; }

  /// The bytes that one row takes in an output that is not ragged.
  std::size_t output_bytes(std::size_t output) const { return output_bytes_[output]; }

  std::size_t size_of_row(const std::byte* row) const {
    return is_variable_ ? load<Count>(row) : fixed_bytes_;
  }

 private:
  void place(std::size_t index);

  std::vector<Output> outputs_;
  std::vector<Copy> copies_;
  std::vector<std::size_t> output_bytes_;
  std::size_t fixed_bytes_ = 0;
  bool is_variable_ = false;
};

/// Reads the data of a sparse or ragged field from front to back.
class FieldReader {
 public:
  FieldReader(const std::byte* row, const Field& field) : next_(row + load<Count>(row + field.offset)) {}

  Count count() { return load<Count>(take(sizeof(Count))); }
  const std::byte* take(std::size_t bytes) {
    next_ += bytes;
    return next_ - bytes;
  }

 private:
  const std::byte* next_;
};

/// The values in a row of this shape. Throws std::invalid_argument if they could never fit one.
std::size_t width_of(const Shape& dims);

/// Throws std::invalid_argument if a row of this size passes kMaxRowBytes.
void check_row_bytes(std::size_t bytes);

}  // namespace roundel::data
