// One registration function for each area of the Python extension.
#pragma once

#include <nanobind/nanobind.h>

namespace roundel::bindings {

void bind_data(nanobind::module_& module);

}  // namespace roundel::bindings
