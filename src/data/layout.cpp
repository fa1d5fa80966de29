#include "data/layout.h"

#include <algorithm>
#include <span>
#include <stdexcept>
#include <utility>

#include "base/text.h"

namespace roundel::data {
namespace {

std::size_t product(const Shape& dims, std::size_t from) {
  std::size_t result = 1;
  for (const std::int64_t dim : std::span(dims).subspan(from)) {
    if (dim < 0) throw std::invalid_argument(concat("a shape cannot be [", join(dims), "]"));
    check_row_bytes(static_cast<std::size_t>(dim));
    result *= static_cast<std::size_t>(dim);
    check_row_bytes(result);
  }
  return result;
}

void measure(Field& field) {
  const auto last = std::find(field.dims.rbegin(), field.dims.rend(), kRagged);
  field.ragged_depth = static_cast<std::size_t>(field.dims.rend() - last);
  field.width = product(field.dims, field.ragged_depth);
}

bool fits(const Output& output) {
  std::size_t width = 0;
  for (const Field& field : output.fields) {
    if (field.ragged_depth > 0 && (output.fields.size() > 1 || field.sparse)) return false;
    width += field.width;
  }
  if (output.fields.empty()) return false;
  const Field& first = output.fields[0];
  return output.shape.size() >= first.ragged_depth &&
         std::ranges::equal(std::span(first.dims).first(first.ragged_depth),
                            std::span(output.shape).first(first.ragged_depth)) &&
         product(output.shape, first.ragged_depth) == width;
}

}  // namespace

std::size_t width_of(const Shape& dims) { return product(dims, 0); }

void check_row_bytes(std::size_t bytes) {
  if (bytes > kMaxRowBytes) {
    throw std::invalid_argument(concat("a row takes ", bytes, " bytes or more; the limit is ", kMaxRowBytes));
  }
}

Layout::Layout(std::vector<Output> outputs) : outputs_(std::move(outputs)) {
  for (Output& output : outputs_) {
    for (Field& field : output.fields) {
      measure(field);
      is_variable_ = is_variable_ || !field.is_dense();
    }
    if (!fits(output)) {
      throw std::invalid_argument(concat("the shape [", join(output.shape), "] does not fit its columns"));
    }
  }
  fixed_bytes_ = is_variable_ ? sizeof(Count) : 0;
  for (std::size_t index = 0; index < outputs_.size(); ++index) place(index);
  fixed_bytes_ = std::max<std::size_t>(fixed_bytes_, 1);  // Rows of empty lists still need counting.
}

void Layout::place(std::size_t index) {
  Output& output = outputs_[index];
  std::size_t to = 0;
  bool follows_dense = false;
  for (Field& field : output.fields) {
    const std::size_t bytes = field.width * size_of(output.dtype);
    field.offset = fixed_bytes_;
    if (field.is_dense() && follows_dense) {
      copies_.back().bytes += bytes;
    } else if (field.is_dense()) {
      copies_.push_back({index, field.offset, to, bytes});
    }
    follows_dense = field.is_dense();
    fixed_bytes_ += field.is_dense() ? bytes : sizeof(Count);
    to += bytes;
    check_row_bytes(std::max(fixed_bytes_, to));
  }
  output_bytes_.push_back(to);
}

}  // namespace roundel::data
