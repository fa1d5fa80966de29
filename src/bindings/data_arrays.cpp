#include "bindings/data_arrays.h"

#include <nanobind/ndarray.h>

#include <cstdlib>
#include <memory>
#include <new>
#include <utility>

#include "bindings/dlpack.h"

namespace nb = nanobind;

namespace roundel::bindings {
namespace {

// DLPack's DLManagedTensorVersioned, at major version 1.
struct ManagedTensor {
  std::uint32_t major = 1;
  std::uint32_t minor = 0;
  void* context = nullptr;
  void (*deleter)(ManagedTensor*) = nullptr;
  std::uint64_t flags = 0;
  nb::dlpack::dltensor tensor;
};

nb::dlpack::dtype dlpack_type(DType dtype) {
  using Code = nb::dlpack::dtype_code;
  Code code = Code::Float;
  if (dtype == DType::kBool) {
    code = Code::Bool;
  } else if (dtype <= DType::kInt64) {
    code = Code::Int;
  } else if (dtype <= DType::kUInt64) {
    code = Code::UInt;
  } else if (dtype == DType::kBFloat16) {
    code = Code::Bfloat;
  }
  return {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(8 * size_of(dtype)), 1};
}

/// The header, shape, strides and data are one allocation.
ManagedTensor* allocate_tensor(DType dtype, std::span<const std::int64_t> shape) {
  constexpr std::size_t kAlignment = 64;
  const std::size_t head = sizeof(ManagedTensor) + 2 * shape.size_bytes();
  std::size_t bytes = size_of(dtype);
  for (const std::int64_t dim : shape) {
    if (__builtin_mul_overflow(bytes, dim, &bytes) || bytes > PTRDIFF_MAX) throw std::bad_alloc();
  }
  std::size_t space = bytes + kAlignment;
  void* memory = std::malloc(head + space);
  if (memory == nullptr) throw std::bad_alloc();

  auto* managed = new (memory) ManagedTensor;
  managed->deleter = [](ManagedTensor* self) { std::free(self); };
  nb::dlpack::dltensor& tensor = managed->tensor;
  tensor.data = static_cast<std::byte*>(memory) + head;
  std::align(kAlignment, bytes, tensor.data, space);
  tensor.device = {nb::device::cpu::value, 0};
  tensor.dtype = dlpack_type(dtype);
  tensor.ndim = static_cast<std::int32_t>(shape.size());
  tensor.shape = reinterpret_cast<std::int64_t*>(managed + 1);
  tensor.strides = tensor.shape + shape.size();
  std::int64_t stride = 1;
  for (std::size_t i = shape.size(); i-- > 0;) {
    tensor.shape[i] = shape[i];
    tensor.strides[i] = stride;
    stride *= shape[i] > 0 ? shape[i] : 1;
  }
  return managed;
}

}  // namespace

ArrayMaker::ArrayMaker(std::vector<nb::object> empties, const nb::object& exchange)
    : empties_(std::move(empties)), data_ptr_name_(nb::steal(PyUnicode_InternFromString("data_ptr"))) {
  if (const ExchangeTable* table = exchange_table(exchange)) to_object_ = table->to_object;
}

NewArray ArrayMaker::make(DType dtype, std::span<const std::int64_t> shape) const {
  if (to_object_ == nullptr) return make_by_calling(dtype, shape);
  ManagedTensor* managed = allocate_tensor(dtype, shape);
  auto* data = static_cast<std::byte*>(managed->tensor.data);
  void* object = nullptr;
  if (to_object_(managed, &object) != 0) throw nb::python_error();
  return {nb::steal(static_cast<PyObject*>(object)), data};
}

NewArray ArrayMaker::make_by_calling(DType dtype, std::span<const std::int64_t> shape) const {
  nb::list dims;
  for (const std::int64_t dim : shape) dims.append(dim);
  nb::object array = empties_.at(static_cast<std::size_t>(dtype))(dims);
  void* data = nullptr;
  if (PyObject_CheckBuffer(array.ptr()) != 0) {
    Py_buffer view;
    if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_WRITABLE) != 0) throw nb::python_error();
    data = view.buf;
    PyBuffer_Release(&view);
  } else {
    data = PyLong_AsVoidPtr(array.attr(data_ptr_name_)().ptr());
    if (PyErr_Occurred() != nullptr) throw nb::python_error();
  }
  return {std::move(array), static_cast<std::byte*>(data)};
}

}  // namespace roundel::bindings
