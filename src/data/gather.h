// Copying packed rows into the arrays of a batch.
#pragma once

#include <cstddef>
#include <span>

#include "data/cursor.h"
#include "data/layout.h"

namespace roundel::data {

/// Fills every output that is not ragged. `arrays` has one entry for each output of the layout.
void gather(const Layout& layout, RowList rows, std::span<std::byte* const> arrays);

/// The shape of a ragged output for these rows, batch first: each ragged dimension is its longest list.
Shape padded_shape(const Output& output, RowList rows);

/// Fills a ragged output of that shape. `lengths` has an int64 array for each ragged dimension, whose shape
/// is the dimensions before it.
void gather_ragged(const Output& output, RowList rows, const Shape& shape, std::byte* values,
                   std::span<std::byte* const> lengths);

}  // namespace roundel::data
