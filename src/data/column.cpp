#include "data/column.h"

#include <charconv>
#include <string_view>

#include "base/refuse.h"

namespace roundel::data {
namespace {

// Far beyond any real array, and small enough that sums of offsets and their sizes in bytes cannot overflow.
constexpr std::int64_t kMaxLength = std::int64_t{1} << 54;

/// An array, of which only the entries in `used` will be read.
struct Node {
  const ArrowSchema& schema;
  const ArrowArray& array;
  Range used;
  std::int64_t shift = 0;  // A struct's offset applies to its children too.

  std::string_view format() const { return schema.format; }
  std::int64_t offset() const { return array.offset + shift; }
  Validity validity() const { return {array.null_count == 0 ? nullptr : array.buffers[0], offset()}; }

  void expect(std::int64_t buffers, std::int64_t children) const {
    if (array.n_buffers != buffers || array.buffers == nullptr) {
      refuse("an array of format '", format(), "' has ", array.n_buffers, " buffers, not ", buffers);
    }
    if (array.n_children != children || schema.n_children != children) {
      refuse("an array of format '", format(), "' has ", array.n_children, " children, not ", children);
    }
    if (array.null_count > 0 && array.buffers[0] == nullptr) refuse("an array has nulls but no bitmap");
  }

  const void* buffer(int index) const {
    if (array.buffers[index] == nullptr && used.size() > 0) refuse("an array lacks buffer ", index);
    return array.buffers[index];
  }
};

Node open(const ArrowSchema* schema, const ArrowArray* array, Range used, std::int64_t shift = 0) {
  if (schema == nullptr || array == nullptr || schema->release == nullptr || array->release == nullptr ||
      schema->format == nullptr) {
    refuse("an array is missing or has been released");
  }
  if (schema->dictionary != nullptr) refuse("a dictionary must be turned into codes first");
  if (array->offset < 0 || array->offset > kMaxLength || array->length < 0 || array->length > kMaxLength) {
    refuse("an array has offset ", array->offset, " and length ", array->length);
  }
  if (used.end > array->length - shift) {
    refuse("an offset of ", used.end, " points past an array of ", array->length - shift, " entries");
  }
  return {*schema, *array, used, shift};
}

Node child(const Node& parent, int index, Range used, std::int64_t shift = 0) {
  if (parent.schema.children == nullptr || parent.array.children == nullptr) refuse("an array lacks a child");
  return open(parent.schema.children[index], parent.array.children[index], used, shift);
}

DType dtype_of(std::string_view format) {
  constexpr std::string_view kLetters = "bcsilCSILe fg";  // In the order of DType; Arrow has no bfloat16.
  if (format.size() == 1 && format != " " && kLetters.find(format) != std::string_view::npos) {
    return static_cast<DType>(kLetters.find(format));
  }
  if (format == "tdD" || format == "tts" || format == "ttm") return DType::kInt32;
  if (format == "tdm" || format == "ttu" || format == "ttn" || format.starts_with("ts") ||
      format.starts_with("tD")) {
    return DType::kInt64;
  }
  refuse("Arrow's format '", format, "' cannot be read");
}

/// Of a format that dtype_of() has taken.
std::int64_t tick_of(std::string_view format) {
  if (!format.starts_with('t')) return 0;
  const std::string_view unit = format.substr(2, 1);
  if (unit == "n") return 1;
  if (unit == "u") return 1'000;
  if (unit == "m") return 1'000'000;
  if (unit == "s") return 1'000'000'000;
  if (format == "tdD") return 86'400'000'000'000;
  refuse("Arrow's format '", format, "' has no unit of time");
}

Values import_values(const Node& node) {
  const DType dtype = dtype_of(node.format());
  node.expect(2, 0);
  return {dtype, node.buffer(1), node.offset(), node.validity(), tick_of(node.format())};
}

Values import_values(const Node& node, DType wanted) {
  const Values values = import_values(node);
  if (values.dtype != wanted)
    refuse("a vector has ", name_of(values.dtype), " where ", name_of(wanted), " belongs");
  return values;
}

Range items_of(const Level& level, Range used) { return used.size() > 0 ? level.items(used) : Range{}; }

Level import_offsets(const Node& node, bool wide) {
  const Level level{wide ? Level::Kind::kOffsets64 : Level::Kind::kOffsets32, node.buffer(1), 0,
                    node.offset(), node.validity()};
  std::int64_t previous = 0;
  for (std::int64_t i = node.used.begin; node.used.size() > 0 && i <= node.used.end; ++i) {
    const std::int64_t start = level.start(i);
    if (start < previous || start > kMaxLength) refuse("offset ", i, " is ", start, ", after ", previous);
    previous = start;
  }
  return level;
}

bool is_list(std::string_view format) {
  return format == "+l" || format == "+L" || format.starts_with("+w:");
}

Level import_list(const Node& node) {
  if (!is_list(node.format())) refuse("format '", node.format(), "' is where a list belongs");
  if (!node.format().starts_with("+w:")) {
    node.expect(2, 1);
    return import_offsets(node, node.format() == "+L");
  }
  node.expect(1, 1);
  const std::string_view digits = node.format().substr(3);
  std::int32_t size = -1;
  const auto parsed = std::from_chars(digits.begin(), digits.end(), size);
  if (parsed.ptr != digits.end() || size < 0 ||
      (size > 0 && node.offset() + node.used.end > kMaxLength / size)) {
    refuse("a fixed-size list has format '", node.format(), "'");
  }
  return {Level::Kind::kFixed, nullptr, size, node.offset(), node.validity()};
}

void import_nested(const Node& node, Column& column) {
  const std::string_view format = node.format();
  if (is_list(format)) {
    if (column.levels.size() == kMaxNesting) refuse("lists are nested more than ", kMaxNesting, " deep");
    const Level level = column.levels.emplace_back(import_list(node));
    import_nested(child(node, 0, items_of(level, node.used)), column);
  } else if (format == "u" || format == "z" || format == "U" || format == "Z") {
    node.expect(3, 0);
    const Level level = column.levels.emplace_back(import_offsets(node, format == "U" || format == "Z"));
    column.values.data = Node{node.schema, node.array, items_of(level, node.used)}.buffer(2);
    column.holds_strings = true;
  } else {
    column.values = import_values(node);
  }
}

void check_vector(const Column& column, std::int64_t row) {
  const Vectors& vectors = *column.vectors;
  const auto kind = load<std::uint8_t>(vectors.kinds.data, vectors.kinds.offset + row);
  if (vectors.kinds.validity.is_null(row) || kind > 1) refuse("a vector is neither dense nor sparse");
  if (column.levels[0].validity.is_null(row)) refuse("a vector has no values");
  if (!vectors.is_sparse(row)) return;
  if (vectors.sizes.validity.is_null(row) || vectors.index_lists.validity.is_null(row)) {
    refuse("a sparse vector has no size or no indices");
  }
  const std::int32_t size = vectors.sparse_size(row);
  const Range indices = vectors.index_lists.items(row);
  const std::int64_t values = column.levels[0].items(row).size();
  if (indices.size() != values || values > size) {
    refuse("a sparse vector of size ", size, " has ", indices.size(), " indices and ", values, " values");
  }
  for (std::int64_t at = indices.begin; at < indices.end; ++at) {
    if (vectors.indices.validity.is_null(at)) refuse("a sparse vector has a null index");
    if (vectors.index(at) < 0 || vectors.index(at) >= size) {
      refuse("a sparse vector of size ", size, " has index ", vectors.index(at));
    }
  }
}

/// Spark's struct of type, size, indices and values.
void import_vectors(const Node& node, Column& column) {
  node.expect(1, 4);
  const auto field = [&](int index) { return child(node, index, node.used, node.offset()); };
  Vectors& vectors = column.vectors.emplace();
  vectors.validity = node.validity();
  vectors.kinds = import_values(field(0), DType::kInt8);
  vectors.sizes = import_values(field(1), DType::kInt32);
  vectors.index_lists = import_list(field(2));
  vectors.indices =
      import_values(child(field(2), 0, items_of(vectors.index_lists, node.used)), DType::kInt32);
  const Level lists = column.levels.emplace_back(import_list(field(3)));
  column.values = import_values(child(field(3), 0, items_of(lists, node.used)));
  for (std::int64_t row = 0; row < column.rows; ++row) {
    if (!vectors.validity.is_null(row)) check_vector(column, row);
  }
}

}  // namespace

Column import_column(const ArrowSchema& schema, const ArrowArray& array) {
  const Node node = open(&schema, &array, {0, array.length});
  Column column;
  column.rows = array.length;
  if (node.format() == "+s") {
    import_vectors(node, column);
  } else {
    import_nested(node, column);
  }
  return column;
}

}  // namespace roundel::data
