// What Impute, Standardize and Vocabulary do for each row.
#pragma once

#include <nanobind/nanobind.h>

namespace roundel::bindings {

void bind_steps(nanobind::module_& module);

}  // namespace roundel::bindings
