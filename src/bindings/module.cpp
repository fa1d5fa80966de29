#include "bindings/areas.h"

NB_MODULE(_core, module) {
  // A program may end while a group, or a request that it never waited for, is still alive.
  nanobind::set_leak_warnings(false);
  roundel::bindings::bind_errors();
  roundel::bindings::bind_net(module);
  roundel::bindings::bind_process_set(module);
  roundel::bindings::bind_shortcut(module);
  roundel::bindings::bind_tree_sum(module);
  roundel::bindings::bind_group(module);
  roundel::bindings::bind_background(module);
  roundel::bindings::bind_graphs(module);
  auto data = module.def_submodule("data");
  roundel::bindings::bind_data(data);
}
