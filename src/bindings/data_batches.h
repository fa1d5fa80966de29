// The iterator over an epoch's batches.
#pragma once

#include <nanobind/nanobind.h>

namespace roundel::bindings {

void bind_batches(nanobind::module_& module);

}  // namespace roundel::bindings
