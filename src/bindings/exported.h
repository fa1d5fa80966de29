// A Python object's Arrow array, as a column.
#pragma once

#include <nanobind/nanobind.h>

#include "data/column.h"

namespace roundel::bindings {

/// Keeps an array exported through `__arrow_c_array__` alive while its view is in use.
class Exported {
 public:
  explicit Exported(nanobind::handle array) : capsules_(array.attr("__arrow_c_array__")()) {}

  data::Column column() const {
    return data::import_column(*pointer<ArrowSchema>(0, "arrow_schema"),
                               *pointer<ArrowArray>(1, "arrow_array"));
  }

 private:
  template <typename T>
  const T* pointer(int index, const char* name) const {
    const void* found = PyCapsule_GetPointer(nanobind::object(capsules_[index]).ptr(), name);
    if (found == nullptr) throw nanobind::python_error();
    return static_cast<const T*>(found);
  }

  nanobind::object capsules_;
};

}  // namespace roundel::bindings
