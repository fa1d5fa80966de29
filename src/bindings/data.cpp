#include "bindings/areas.h"

namespace roundel::bindings {

void bind_data(nanobind::module_& module) { module.doc() = "Packed rows, plans and batches."; }

}  // namespace roundel::bindings
