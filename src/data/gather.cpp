#include "data/gather.h"

#include <algorithm>
#include <cstring>
#include <vector>

namespace roundel::data {
namespace {

/// Copies `bytes` from each row. A call to memcpy costs more than a short copy, so a size from kChunk to
/// twice that is two moves that overlap.
template <std::size_t kChunk, bool kExact>
void copy_rows(RowList rows, std::size_t from, std::size_t bytes, std::byte* to, std::size_t stride) {
  for (const std::byte* row : rows) {
    std::memcpy(to, row + from, kChunk);
    if constexpr (!kExact) std::memcpy(to + bytes - kChunk, row + from + bytes - kChunk, kChunk);
    to += stride;
  }
}

void copy_rows(RowList rows, std::size_t from, std::size_t bytes, std::byte* to, std::size_t stride) {
  if (bytes == 4) return copy_rows<4, true>(rows, from, bytes, to, stride);
  if (bytes == 8) return copy_rows<8, true>(rows, from, bytes, to, stride);
  if (bytes == 0) return;
  if (bytes <= 2) return copy_rows<1, false>(rows, from, bytes, to, stride);
  if (bytes < 4) return copy_rows<2, false>(rows, from, bytes, to, stride);
  if (bytes < 8) return copy_rows<4, false>(rows, from, bytes, to, stride);
  if (bytes <= 16) return copy_rows<8, false>(rows, from, bytes, to, stride);
  if (bytes <= 32) return copy_rows<16, false>(rows, from, bytes, to, stride);
  if (bytes <= 64) return copy_rows<32, false>(rows, from, bytes, to, stride);
  if (bytes <= 128) return copy_rows<64, false>(rows, from, bytes, to, stride);
  for (const std::byte* row : rows) {
    std::memcpy(to, row + from, bytes);
    to += stride;
  }
}

void expand_sparse(const Field& field, DType dtype, RowList rows, std::byte* to, std::size_t stride) {
  with_type(dtype, [&]<typename T>(T) {
    for (const std::byte* row : rows) {
      FieldReader reader(row, field);
      const Count count = reader.count();
      if (count == field.width) {
        std::memcpy(to, reader.take(0), count * sizeof(T));
      } else {
        std::memset(to, 0, field.width * sizeof(T));
        const std::byte* indices = reader.take(count * sizeof(Count));
        for (Count i = 0; i < count; ++i) {
          std::memcpy(to + load<Count>(indices, i) * sizeof(T), reader.take(sizeof(T)), sizeof(T));
        }
      }
      to += stride;
    }
  });
}

void gather_sparse(const Layout& layout, RowList rows, std::span<std::byte* const> arrays) {
  for (std::size_t index = 0; index < arrays.size(); ++index) {
    const Output& output = layout.outputs()[index];
    std::size_t to = 0;
    for (const Field& field : output.fields) {
      if (field.sparse && field.width > 0) {
        expand_sparse(field, output.dtype, rows, arrays[index] + to, layout.output_bytes(index));
      }
      to += field.width * size_of(output.dtype);
    }
  }
}

/// Calls `on_list(depth, place, length)` for each list down to the last ragged level, and `on_values(place,
/// data, bytes)` for what each list of that level holds. Places number the lists of a level once padded to
/// `shape`.
template <typename OnList, typename OnValues>
void walk(const Output& output, const Shape& shape, FieldReader& reader, std::size_t depth, std::size_t place,
          const OnList& on_list, const OnValues& on_values) {
  const Field& field = output.fields[0];
  const std::size_t length =
      field.dims[depth] == kRagged ? reader.count() : static_cast<std::size_t>(field.dims[depth]);
  on_list(depth, place, static_cast<std::int64_t>(length));
  const std::size_t first = place * static_cast<std::size_t>(shape[depth + 1]);
  if (depth + 1 == field.ragged_depth) {
    const std::size_t item_bytes = field.width * size_of(output.dtype);
    return on_values(first * item_bytes, reader.take(length * item_bytes), length * item_bytes);
  }
  for (std::size_t i = 0; i < length; ++i)
    walk(output, shape, reader, depth + 1, first + i, on_list, on_values);
}

template <typename... Visitors>
void walk_rows(const Output& output, const Shape& shape, RowList rows, const Visitors&... visitors) {
  for (std::size_t i = 0; i < rows.size(); ++i) {
    FieldReader reader(rows[i], output.fields[0]);
    walk(output, shape, reader, 0, i, visitors...);
  }
}

}  // namespace

void gather(const Layout& layout, RowList rows, std::span<std::byte* const> arrays) {
  if (rows.empty()) return;
  // Each output is filled from a few rows that are in the cache, while later rows are on their way.
  constexpr std::size_t kTileRows = 8;
  const std::size_t tile_rows = layout.copies().size() > 4 ? kPrefetchRows : kTileRows;
  for (std::size_t first = 0; first < rows.size(); first += tile_rows) {
    const RowList tile = rows.subspan(first, std::min(tile_rows, rows.size() - first));
    const std::size_t ahead = std::min(rows.size(), first + tile_rows + kPrefetchRows);
    for (std::size_t i = first + kPrefetchRows; i < ahead; ++i) prefetch_row(rows[i], layout.fixed_bytes());
    for (const Layout::Copy& copy : layout.copies()) {
      const std::size_t stride = layout.output_bytes(copy.output);
      copy_rows(tile, copy.from, copy.bytes, arrays[copy.output] + first * stride + copy.to, stride);
    }
  }
  if (layout.is_variable()) gather_sparse(layout, rows, arrays);
}

Shape padded_shape(const Output& output, RowList rows) {
  Shape shape{std::ssize(rows)};
  for (const std::int64_t dim : output.shape) shape.push_back(std::max<std::int64_t>(dim, 0));
  walk_rows(
      output, shape, rows,
      [&](std::size_t depth, std::size_t, std::int64_t length) {
        shape[depth + 1] = std::max(shape[depth + 1], length);
      },
      [](std::size_t, const std::byte*, std::size_t) {});
  return shape;
}

void gather_ragged(const Output& output, RowList rows, const Shape& shape, std::byte* values,
                   std::span<std::byte* const> lengths) {
  const Field& field = output.fields[0];
  std::vector<std::byte*> lengths_at(field.ragged_depth);
  std::size_t places = rows.size();
  for (std::size_t depth = 0, used = 0; depth < field.ragged_depth; ++depth) {
    if (field.dims[depth] == kRagged) {
      lengths_at[depth] = lengths[used++];
      Element({}, DType::kInt64).fill(lengths_at[depth], places);
    }
    places *= static_cast<std::size_t>(shape[depth + 1]);
  }
  Element(output.pad, output.dtype).fill(values, places * field.width);
  walk_rows(
      output, shape, rows,
      [&](std::size_t depth, std::size_t place, std::int64_t length) {
        if (field.dims[depth] == kRagged) store(lengths_at[depth] + place * sizeof(length), length);
      },
      [&](std::size_t at, const std::byte* data, std::size_t bytes) {
        if (bytes > 0) std::memcpy(values + at, data, bytes);
      });
}

}  // namespace roundel::data
