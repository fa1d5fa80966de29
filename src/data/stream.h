// Packing the numeric columns of an Arrow C stream, for programs that have no Python to do it.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "data/rows.h"
#include "roundel/loader.h"

namespace roundel::data {

/// Every output is float32. Releases `stream`, and throws as Loader's constructor does.
std::shared_ptr<PackedRows> pack_stream(ArrowArrayStream* stream,
                                        const std::vector<std::vector<std::string>>& outputs,
                                        const LoaderOptions& options);

}  // namespace roundel::data
