// Arrow arrays built by hand, so that tests can also build wrong ones.
#pragma once

#include <sys/mman.h>

#include <cstring>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "data/column.h"
#include "data/storage.h"

namespace roundel::data {

/// Owns its buffers and children. The exported structs stay valid for as long as it does.
struct TestArray {
  std::string format;
  std::int64_t length = 0;
  std::vector<std::vector<std::byte>> buffers;
  std::vector<TestArray> children;
  std::string name;
  std::int64_t offset = 0;

  ArrowSchema schema{};
  ArrowArray array{};
  std::vector<const void*> buffer_list;
  std::vector<ArrowSchema*> schema_list;
  std::vector<ArrowArray*> array_list;

  TestArray& exported() {
    buffer_list.clear();
    schema_list.clear();
    array_list.clear();
    for (const auto& buffer : buffers) buffer_list.push_back(buffer.empty() ? nullptr : buffer.data());
    for (TestArray& child : children) {
      schema_list.push_back(&child.exported().schema);
      array_list.push_back(&child.array);
    }
    schema = {.format = format.c_str(),
              .name = name.c_str(),
              .n_children = std::ssize(children),
              .children = schema_list.data(),
              .release = [](ArrowSchema* self) { self->release = nullptr; }};
    array = {.length = length,
             .null_count = -1,
             .offset = offset,
             .n_buffers = std::ssize(buffers),
             .n_children = std::ssize(children),
             .buffers = buffer_list.data(),
             .children = array_list.data(),
             .release = [](ArrowArray* self) { self->release = nullptr; }};
    return *this;
  }

  Column column() { return import_column(exported().schema, array); }
};

template <typename T>
std::vector<std::byte> bytes_of(const std::vector<T>& values) {
  const auto bytes = std::as_bytes(std::span(values));
  return {bytes.begin(), bytes.end()};
}

template <typename T>
TestArray numbers(std::string format, const std::vector<T>& values) {
  return {std::move(format), std::ssize(values), {{}, bytes_of(values)}};
}

inline TestArray integers(const std::vector<std::int64_t>& values) { return numbers("l", values); }
inline TestArray doubles(const std::vector<double>& values) { return numbers("g", values); }

inline TestArray lists(const std::vector<std::int32_t>& offsets, TestArray values) {
  return {"+l", std::ssize(offsets) - 1, {{}, bytes_of(offsets)}, {std::move(values)}};
}

inline TestArray fixed_lists(int size, TestArray values) {
  const std::int64_t length = values.length / size;
  return {"+w:" + std::to_string(size), length, {{}}, {std::move(values)}};
}

inline TestArray with_null(TestArray array, std::size_t index) {
  array.buffers[0].resize(static_cast<std::size_t>(array.length + 7) / 8, std::byte{0xff});
  array.buffers[0][index / 8] &= ~(std::byte{1} << (index % 8));
  return array;
}

/// Two of Spark's vectors of size 3: the dense (1, 2, 3), and a sparse one with 9 at `index`.
inline TestArray two_vectors(std::int32_t index) {
  return {"+s",
          2,
          {{}},
          {numbers<std::int8_t>("c", {1, 0}), numbers<std::int32_t>("i", {0, 3}),
           lists({0, 0, 1}, numbers<std::int32_t>("i", {index})), lists({0, 3, 4}, doubles({1, 2, 3, 9}))}};
}

inline std::unique_ptr<SpillFile> file_in_memory() {
  return std::make_unique<SpillFile>(memfd_create("test", 0), "the test's file");
}

}  // namespace roundel::data
