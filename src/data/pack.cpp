#include "data/pack.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <vector>

#include "base/text.h"

namespace roundel::data {
namespace {

// Columns are written into this many bytes of rows at a time, which stay in the first-level cache.
constexpr std::size_t kTileBytes = std::size_t{24} << 10;
constexpr std::size_t kMinTileRows = 16;

/// Writes one column's values into rows.
class FieldWriter {
 public:
  FieldWriter(const Column& column, const Field& field, DType dtype)
      : column_(column), field_(field), caster_(column.values, dtype, field.fill) {
    if (column.levels.size() != field.dims.size() || (field.sparse && !column.vectors) ||
        (field.ragged_depth > 0 && column.vectors)) {
      throw std::invalid_argument("a column does not have the type that the layout expects");
    }
  }

  const Field& field() const { return field_; }

  /// Writes a dense field of `rows`, each `stride` bytes after the last.
  void write_dense(Range rows, std::byte* to, std::size_t stride) const {
    if (column_.levels.empty()) return caster_.write(rows, to, stride);
    for (std::int64_t row = rows.begin; row < rows.end; ++row, to += stride) {
      if (column_.vectors) {
        write_whole_vector(row, to);
      } else {
        write_list(0, row, to);
      }
    }
  }

  /// Writes the data of a sparse or ragged field and returns its size. With no `to`, only measures it.
  std::size_t write_variable(std::int64_t row, std::byte* to) const {
    return field_.sparse ? write_sparse(row, to) : write_list(0, row, to);
  }

 private:
  void check_length(std::int64_t found, std::int64_t expected) const {
    if (found != expected) {
      throw std::invalid_argument(concat("a list has ", found, " values where the others have ", expected));
    }
  }

  std::size_t write_list(std::size_t depth, std::int64_t index, std::byte* to) const {
    const Level& level = column_.levels[depth];
    if (level.validity.is_null(index)) return write_missing(depth, to);
    const Range items = level.items(index);
    std::size_t size = 0;
    if (field_.dims[depth] == kRagged) {
      check_row_bytes(static_cast<std::size_t>(items.size()));
      if (to != nullptr) store(to, static_cast<Count>(items.size()));
      size = sizeof(Count);
    } else {
      check_length(items.size(), field_.dims[depth]);
    }
    if (depth + 1 == column_.levels.size()) {
      if (to != nullptr) caster_.write(items, to + size);
      return size + static_cast<std::size_t>(items.size()) * caster_.element_size();
    }
    for (std::int64_t item = items.begin; item < items.end; ++item) {
      size += write_list(depth + 1, item, to != nullptr ? to + size : nullptr);
    }
    return size;
  }

  /// A null list is empty where lengths vary, and is filled where they do not.
  std::size_t write_missing(std::size_t depth, std::byte* to) const {
    std::size_t count = 1;
    for (; depth < field_.dims.size() && field_.dims[depth] != kRagged; ++depth) {
      count *= static_cast<std::size_t>(field_.dims[depth]);
      check_row_bytes(count);
    }
    const Element filler = depth < field_.dims.size() ? Element({}, DType::kUInt32) : caster_.filler();
    if (to != nullptr) filler.fill(to, count);
    return count * filler.size();
  }

  void write_whole_vector(std::int64_t row, std::byte* to) const {
    const Vectors& vectors = *column_.vectors;
    if (vectors.validity.is_null(row)) return caster_.filler().fill(to, field_.width);
    check_length(column_.vector_size(row), field_.dims[0]);
    const Range values = column_.levels[0].items(row);
    if (!vectors.is_sparse(row)) return caster_.write(values, to);
    std::memset(to, 0, field_.width * caster_.element_size());
    std::int64_t at = vectors.index_lists.start(row);
    for (std::int64_t value = values.begin; value < values.end; ++value, ++at) {
      caster_.write({value, value + 1},
                    to + static_cast<std::size_t>(vectors.index(at)) * caster_.element_size());
    }
  }

  std::size_t write_sparse(std::int64_t row, std::byte* to) const {
    const Vectors& vectors = *column_.vectors;
    const Range values = column_.levels[0].items(row);
    const bool whole =
        vectors.validity.is_null(row) || !vectors.is_sparse(row) || values.size() == field_.dims[0];
    const std::size_t count = whole ? field_.width : static_cast<std::size_t>(values.size());
    const std::size_t head = sizeof(Count) * (whole ? 1 : 1 + count);
    if (to != nullptr) {
      store(to, static_cast<Count>(count));
      if (whole) {
        write_whole_vector(row, to + head);
      } else {
        check_length(column_.vector_size(row), field_.dims[0]);
        Caster(vectors.indices, DType::kUInt32, {}).write(vectors.index_lists.items(row), to + sizeof(Count));
        caster_.write(values, to + head);
      }
    }
    return head + count * caster_.element_size();
  }

  const Column& column_;
  const Field& field_;
  Caster caster_;
};

struct Writers {
  std::vector<FieldWriter> dense;
  std::vector<FieldWriter> variable;
};

Writers writers_for(std::span<const Column> columns, const Layout& layout) {
  Writers writers;
  std::size_t used = 0;
  for (const Output& output : layout.outputs()) {
    for (const Field& field : output.fields) {
      if (used == columns.size())
        throw std::invalid_argument("the layout has more fields than there are columns");
      if (columns[used].rows != columns[0].rows) throw std::invalid_argument("the columns differ in length");
      (field.is_dense() ? writers.dense : writers.variable)
          .emplace_back(columns[used++], field, output.dtype);
    }
  }
  if (used == 0 || used != columns.size()) throw std::invalid_argument("the columns do not match the layout");
  return writers;
}

void append_variable_row(const Writers& writers, std::int64_t row, const std::byte* fixed, PackedRows& rows) {
  const std::size_t fixed_bytes = rows.layout().fixed_bytes();
  std::size_t size = fixed_bytes;
  for (const FieldWriter& writer : writers.variable) size += writer.write_variable(row, nullptr);
  check_row_bytes(size);
  std::byte* to = rows.room(size);
  std::memcpy(to, fixed, fixed_bytes);
  store(to, static_cast<Count>(size));
  std::size_t at = fixed_bytes;
  for (const FieldWriter& writer : writers.variable) {
    store(to + writer.field().offset, static_cast<Count>(at));
    at += writer.write_variable(row, to + at);
  }
  rows.commit(size);
}

}  // namespace

void pack(std::span<const Column> columns, PackedRows& rows) {
  if (rows.is_finished()) throw std::logic_error("these rows are finished");
  const Layout& layout = rows.layout();
  const Writers writers = writers_for(columns, layout);
  const std::size_t stride = layout.fixed_bytes();
  const std::size_t tile_rows = stride > kTileBytes ? 1 : std::max(kTileBytes / stride, kMinTileRows);
  std::vector<std::byte> scratch(layout.is_variable() ? tile_rows * stride : 0);

  for (Range tile; tile.end < columns[0].rows;) {
    tile = {tile.end, std::min(tile.end + static_cast<std::int64_t>(tile_rows), columns[0].rows)};
    const std::size_t bytes = static_cast<std::size_t>(tile.size()) * stride;
    std::byte* fixed = layout.is_variable() ? scratch.data() : rows.room(bytes);
    for (const FieldWriter& writer : writers.dense)
      writer.write_dense(tile, fixed + writer.field().offset, stride);
    if (!layout.is_variable()) {
      rows.commit(bytes);
      continue;
    }
    for (std::int64_t row = tile.begin; row < tile.end; ++row, fixed += stride) {
      append_variable_row(writers, row, fixed, rows);
    }
  }
}

}  // namespace roundel::data
