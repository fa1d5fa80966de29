// Turning columns into packed rows.
#pragma once

#include <span>

#include "data/column.h"
#include "data/rows.h"

namespace roundel::data {

/// Appends the rows of `columns`, of which there is one for each field of the layout, in order. Throws
/// std::invalid_argument if they do not match the layout.
void pack(std::span<const Column> columns, PackedRows& rows);

}  // namespace roundel::data
