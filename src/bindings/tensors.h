// Finding the memory of a Python tensor, without linking its library.
#pragma once

#include <nanobind/nanobind.h>

#include "roundel/request.h"

namespace roundel::bindings {

/// Lets describe() read tensors of exactly this type, if it has DLPack's exchange table.
void register_tensor_type(nanobind::handle type);

/// The same for NumPy's array, given its dtypes in the order of their codes, with None for one that it lacks.
void register_array_type(nanobind::handle type, nanobind::tuple dtypes);

/// Fills `tensor` from an input and an output, which may be the same object, or null for no output. Each is
/// a tensor of a registered type, an object with the buffer protocol, or a tuple (address, dtype,
/// shape). Returns false if either is not simply values in row-major order in host memory.
bool describe(nanobind::handle input, nanobind::handle output, Tensor& tensor);

}  // namespace roundel::bindings
