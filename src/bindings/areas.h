// One registration function for each area of the Python extension.
#pragma once

#include <nanobind/nanobind.h>

namespace roundel::bindings {

void bind_errors();
void bind_net(nanobind::module_& module);
void bind_process_set(nanobind::module_& module);
void bind_shortcut(nanobind::module_& module);
void bind_tree_sum(nanobind::module_& module);
void bind_group(nanobind::module_& module);
void bind_background(nanobind::module_& module);
void bind_graphs(nanobind::module_& module);
void bind_tensorflow(nanobind::module_& module);
void bind_xla(nanobind::module_& module);
void bind_data(nanobind::module_& module);

}  // namespace roundel::bindings
