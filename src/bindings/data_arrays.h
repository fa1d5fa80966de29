// Making the arrays of a batch in the caller's library, which is never linked.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "roundel/dtype.h"

namespace roundel::bindings {

struct NewArray {
  nanobind::object object;
  std::byte* data = nullptr;
};

class ArrayMaker {
 public:
  /// `empties` has, for each DType, a function from a shape to an uninitialised array. `exchange` is the
  /// library's DLPack exchange table or None; it is used instead where it can be, being several times as
  /// fast.
  ArrayMaker(std::vector<nanobind::object> empties, const nanobind::object& exchange);

  /// Each array has memory of its own, so keeping one keeps nothing else alive.
  NewArray make(DType dtype, std::span<const std::int64_t> shape) const;

 private:
  using ToObject = int (*)(void* managed_tensor, void** object);

  NewArray make_by_calling(DType dtype, std::span<const std::int64_t> shape) const;

  std::vector<nanobind::object> empties_;
  nanobind::object data_ptr_name_;
  ToObject to_object_ = nullptr;
};

}  // namespace roundel::bindings
