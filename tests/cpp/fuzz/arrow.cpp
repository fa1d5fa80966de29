// Arrow arrays, from their import to a gathered batch and to the hashes of their rows.
//
// The interface does not carry the sizes of buffers, so each is exactly as large as its array says. All else
// may be wrong: formats, offsets, indices, children and lengths.
#include <limits>

#include "data/arrays.h"
#include "data/gather.h"
#include "data/identity/hash.h"
#include "data/pack.h"
#include "data/profile.h"
#include "fuzz/input.h"
#include "roundel/loader.h"

namespace roundel::fuzz {
namespace {

using namespace data;

constexpr std::int64_t kMaxEntries = 512;
constexpr double kMaxValues = 1 << 16;

std::vector<std::byte> buffer(Input& input, std::int64_t size) {
  std::vector<std::byte> bytes(static_cast<std::size_t>(size));
  const std::uint8_t mask = input.one_of<std::uint8_t>({0, 1, 3, 0xff});
  if (mask == 0) return bytes;
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(input.any<std::uint8_t>() & mask);
  return bytes;
}

/// Adds a buffer of offsets, and returns the largest.
template <typename T>
std::int64_t add_offsets(Input& input, TestArray& array, int step) {
  std::vector<T> offsets{static_cast<T>(input.below(2))};
  while (std::ssize(offsets) <= array.offset + array.length)
    offsets.push_back(offsets.back() + (step < 0 ? input.below(4) : step));
  if (input.rarely()) offsets[input.below(static_cast<int>(offsets.size()))] = input.any<T>();
  array.buffers.push_back(data::bytes_of(offsets));
  return std::max<std::int64_t>(0, std::ranges::max(offsets));
}

TestArray make_array(Input& input, std::int64_t length, int depth, std::string format = "", int step = -1);

void add_vector_fields(Input& input, TestArray& array, int depth) {
  const std::int64_t entries = array.offset + array.length;
  const int step = input.below(4);
  for (const char* format : {"c", "i", "+l", "+l"})
    array.children.push_back(make_array(input, entries, depth + 1, format, step));
  std::vector<std::byte>& sizes = array.children[1].buffers.back();
  if (array.children[1].format != "i" || input.rarely()) return;
  const std::int32_t size = step + input.below(3);
  for (std::size_t at = 0; at + sizeof size <= sizes.size(); at += sizeof size) store(&sizes[at], size);
}

void add_contents(Input& input, TestArray& array, int depth, int step) {
  const std::string& format = array.format;
  const std::int64_t entries = array.offset + array.length;
  const bool wide = format == "+L" || format == "U" || format == "Z";
  const auto offsets = [&] {
    return (wide ? add_offsets<std::int64_t> : add_offsets<std::int32_t>)(input, array, step);
  };
  if (format == "+s") {
    add_vector_fields(input, array, depth);
  } else if (format == "+l" || format == "+L") {
    const std::int64_t items = offsets();
    array.children.push_back(make_array(input, items, depth + 1, step < 0 ? "" : "i"));
  } else if (format.starts_with("+w:")) {
    const std::int64_t size = std::clamp(std::strtoll(&format[3], nullptr, 10), 0LL, 9LL);
    array.children.push_back(make_array(input, entries * size, depth + 1));
  } else if (format == "u" || format == "z" || wide) {
    const std::int64_t bytes = offsets();
    if (bytes > kMaxEntries) throw std::invalid_argument("too large to be worth making");
    array.buffers.push_back(buffer(input, bytes));
  } else {
    const auto among = [&](std::string_view letters) {
      return format.size() == 1 && letters.find(format) != letters.npos;
    };
    const bool narrow_time = format == "tdD" || format == "tts" || format == "ttm";
    const int bits = among("b")                    ? 1
                     : among("cC")                 ? 8
                     : among("sSe")                ? 16
                     : among("iIf") || narrow_time ? 32
                                                   : 64;
    array.buffers.push_back(buffer(input, (entries * bits + 7) / 8));
  }
}

TestArray make_array(Input& input, std::int64_t length, int depth, std::string format, int step) {
  if (format.empty() || input.rarely()) {
    format = input.one_of({"g", "b",  "c",  "s",    "i",    "l",    "C",    "S",   "I",
                           "L", "e",  "f",  "tdD",  "tsu:", "tdm",  "tDs",  "ttn", "u",
                           "Z", "+l", "+L", "+w:0", "+w:1", "+w:2", "+w:3", "+s"});
    if (input.rarely()) format = std::string(input.take(input.below(24))).c_str();  // NOLINT: up to a zero
  }
  if (depth > kMaxNesting + 1) format = "g";
  if (input.rarely()) length = input.below(8);
  TestArray array{
      .format = format, .length = std::min(length, kMaxEntries), .name = "x", .offset = input.below(3)};
  array.buffers.push_back(input.below(2) == 0 ? std::vector<std::byte>()
                                              : buffer(input, (array.offset + array.length + 7) / 8));
  for (std::byte& byte : array.buffers[0]) byte = ~byte;
  add_contents(input, array, depth, step);
  if (input.rarely()) array.buffers.back().clear();
  if (input.rarely() && array.buffers.size() > 1) array.buffers.pop_back();
  if (input.rarely() && !array.children.empty()) array.children.pop_back();
  if (input.rarely()) {
    (input.below(2) == 0 ? array.offset : array.length) = input.one_of<std::int64_t>(
        {-1, std::numeric_limits<std::int64_t>::min(), std::numeric_limits<std::int64_t>::max()});
  }
  return array;
}

double count_of(const Shape& shape) {
  double count = 1;
  for (const std::int64_t length : shape) count *= static_cast<double>(std::max<std::int64_t>(length, 1));
  return count;
}

void gather_all(const PackedRows& rows, RowList batch) {
  const Output& output = rows.layout().outputs()[0];
  const Shape shape = output.is_ragged() ? padded_shape(output, batch) : Shape();
  if (count_of(shape) > kMaxValues) return;
  std::vector<std::vector<std::byte>> arrays;
  std::vector<std::byte*> pointers;
  const auto room = [&](std::size_t bytes) { return arrays.emplace_back(bytes).data(); };
  if (!output.is_ragged()) {
    pointers.push_back(room(batch.size() * rows.layout().output_bytes(0)));
    return gather(rows.layout(), batch, pointers);
  }
  for (std::size_t depth = 0; depth < output.shape.size(); ++depth) {
    if (output.shape[depth] != kRagged) continue;
    pointers.push_back(room(8 * width_of({shape.begin(), shape.begin() + static_cast<int>(depth) + 1})));
  }
  gather_ragged(output, batch, shape, room(width_of(shape) * size_of(output.dtype)), pointers);
}

void pack_and_gather(const Column& column, Input& input) {
  Field field{.sparse = column.vectors && input.below(2) == 0};
  for (const Profile::Extent& extent : profile_of(column).lengths) {
    const bool ragged = !column.vectors && (extent.shortest < extent.longest || input.rarely());
    field.dims.push_back(ragged ? kRagged : std::max<std::int64_t>(extent.longest, 0));
  }
  if (count_of(field.dims) > kMaxValues) return;
  const DType dtype = input.one_of({column.values.dtype, DType::kFloat64, DType::kFloat32, DType::kFloat16});
  const auto limit = input.one_of<std::size_t>({1 << 30, 1 << 30, 1 << 30, 1});
  auto rows = std::make_shared<PackedRows>(Layout({{dtype, field.dims, {field}}}), 0, limit, file_in_memory);
  pack({&column, 1}, *rows);
  rows->finish();
  require(std::cmp_equal(rows->count(), column.rows), "every row is packed");
  if (column.rows != 0) gather_all(*rows, Cursor(rows, input.below(4), 0).next(rows->count()));
}

void hash_twice(const Column& column, Input& input) {
  std::vector<std::int64_t> tensor(input.one_of({0, 0, 0, 2, 3}));
  for (std::int64_t& length : tensor) length = input.below(5) - 1;
  const std::vector<HashedColumn> columns(2, {column, tensor});
  std::vector<Copy> rows(column.rows);
  const Hash sum = hash_rows(columns, rows);
  require(sum == hash_rows(columns, rows), "hashes repeat");
  for (const Copy& row : rows) require(row.number == 1, "every row is hashed");
}

}  // namespace

void column(Input& input) {
  try {
    Input choices(input.take(7));
    TestArray array = make_array(input, input.below(6), 0);
    (choices.below(2) == 0 ? pack_and_gather : hash_twice)(array.column(), choices);
  } catch (const std::invalid_argument&) {
    return;
  }
}

void stream(Input& input) {
  struct Source {
    TestArray table;
    int batches = 0;
  };
  try {
    const int batches = 1 + input.below(2);
    Source source{{.format = "+s", .length = input.below(6), .buffers = {{}}, .offset = input.below(2)},
                  batches};
    const LoaderOptions options{.batch_size = 1 + input.below(3),
                                .seed = 0,
                                .fill_null = input.one_of<std::optional<float>>({0.0F, std::nullopt})};
    TestArray& table = source.table;
    for (const char* name : {"a", "b"})
      table.children.emplace_back(make_array(input, table.offset + table.length, 1)).name = name;
    if (input.rarely()) table.length = input.any<std::int64_t>();
    if (input.rarely()) table.offset = input.any<std::int64_t>();
    table.exported();
    ArrowArrayStream stream{.get_schema =
                                [](ArrowArrayStream* self, ArrowSchema* out) {
                                  *out = static_cast<Source*>(self->private_data)->table.schema;
                                  return 0;
                                },
                            .get_next =
                                [](ArrowArrayStream* self, ArrowArray* out) {
                                  auto& from = *static_cast<Source*>(self->private_data);
                                  *out = from.batches-- > 0 ? from.table.array : ArrowArray{};
                                  return 0;
                                },
                            .release = [](ArrowArrayStream* self) { self->release = nullptr; },
                            .private_data = &source};
    Epoch epoch = Loader(&stream, {{"a", "b"}, {"b"}}, options).epoch(0);
    std::int64_t rows = 0;
    for (Batch batch; epoch.next(batch);) rows += batch.rows;
    require(rows == batches * table.length, "an epoch has every row");
  } catch (const std::invalid_argument&) {
    return;
  }
}

}  // namespace roundel::fuzz
