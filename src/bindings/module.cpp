#include "bindings/areas.h"

NB_MODULE(_core, module) {
  auto data = module.def_submodule("data");
  roundel::bindings::bind_data(data);
}
