#include "bindings/tensors.h"

#include <nanobind/ndarray.h>

#include <bit>
#include <optional>
#include <string_view>
#include <utility>

#include "bindings/dlpack.h"

namespace nb = nanobind;

namespace roundel::bindings {
namespace {

struct View {
  void* data = nullptr;
  DType dtype = DType::kUInt8;
  std::vector<std::int64_t> shape;
};

DType sized(DType smallest, std::size_t bytes) {
  return static_cast<DType>(static_cast<int>(smallest) + std::countr_zero(bytes));
}

std::optional<DType> real_float(std::size_t bytes) {
  if (bytes == 2) return DType::kFloat16;
  return bytes == 4 || bytes == 8 ? std::optional(sized(DType::kFloat32, bytes / 4)) : std::nullopt;
}

// Complex types are left to Python, since DLPack does not show that a tensor is lazily conjugated.
std::optional<DType> dtype_of(nb::dlpack::dtype type) {
  using Code = nb::dlpack::dtype_code;
  const std::size_t bytes = type.bits / 8;
  if (type.lanes != 1 || !std::has_single_bit(bytes) || bytes > 8) return std::nullopt;
  switch (static_cast<Code>(type.code)) {
    case Code::Bool:
      return DType::kBool;
    case Code::Int:
      return sized(DType::kInt8, bytes);
    case Code::UInt:
      return sized(DType::kUInt8, bytes);
    case Code::Bfloat:
      return DType::kBFloat16;
    case Code::Float:
      return real_float(bytes);
    default:
      return std::nullopt;
  }
}

std::optional<DType> dtype_of(const Py_buffer& buffer) {
  std::string_view format = buffer.format != nullptr ? buffer.format : "B";
  if (format.starts_with('@') || format.starts_with('=')) format.remove_prefix(1);
  if (format == "Zf") return DType::kComplex64;
  if (format == "Zd") return DType::kComplex128;
  if (format == "?") return DType::kBool;
  const auto is_one_of = [&](std::string_view letters) {
    return format.size() == 1 && letters.find(format) != letters.npos;
  };
  const auto bytes = static_cast<std::size_t>(buffer.itemsize);
  if (is_one_of("efd")) return real_float(bytes);
  if (is_one_of("bhilq")) return sized(DType::kInt8, bytes);
  return is_one_of("BHILQ") ? std::optional(sized(DType::kUInt8, bytes)) : std::nullopt;
}

// The types that Python has vouched for. A subclass may keep its values elsewhere, so only these are read.
std::vector<std::pair<PyObject*, const ExchangeTable*>> tensor_types;

bool view_exchanged(nb::handle object, const ExchangeTable& table, View& view) {
  nb::dlpack::dltensor tensor;
  if (table.view_of(object.ptr(), &tensor) != 0) {
    PyErr_Clear();
    return false;
  }
  const std::optional<DType> dtype = dtype_of(tensor.dtype);
  if (!dtype || tensor.device.device_type != nb::device::cpu::value) return false;
  std::int64_t count = 1;
  for (int i = tensor.ndim; i-- > 0; count *= tensor.shape[i]) {
    if (tensor.strides != nullptr && tensor.shape[i] > 1 && tensor.strides[i] != count) return false;
  }
  if (count != 0 && tensor.data == nullptr) return false;
  // The imaginary part of a conjugate is negated lazily, and is contiguous when it has one element.
  static PyObject* const is_neg = PyUnicode_InternFromString("is_neg");
  if (count == 1 && !nb::steal(PyObject_CallMethodNoArgs(object.ptr(), is_neg)).is(Py_False)) {
    PyErr_Clear();
    return false;
  }
  view = {static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
          *dtype,
          {tensor.shape, tensor.shape + tensor.ndim}};
  return true;
}

// How NumPy's array begins, which is part of its ABI. The buffer protocol would spell the dtype out as text.
struct Array {
  static constexpr int kRowMajor = 0x1;
  static constexpr int kWritable = 0x400;

  PyObject head;
  void* data;
  int dimensions;
  const Py_ssize_t* shape;
  const Py_ssize_t* strides;
  PyObject* base;
  PyObject* dtype;
  int flags;
};

PyObject* array_type = nullptr;
PyObject* array_dtypes = nullptr;

bool view_array(const Array& array, bool writable, View& view) {
  const int needed = Array::kRowMajor | (writable ? Array::kWritable : 0);
  if ((array.flags & needed) != needed) return false;
  for (auto code = PyTuple_GET_SIZE(array_dtypes); code-- > 0;) {
    if (PyTuple_GET_ITEM(array_dtypes, code) != array.dtype) continue;
    view = {array.data, static_cast<DType>(code), {array.shape, array.shape + array.dimensions}};
    return true;
  }
  return false;
}

bool view_buffer(nb::handle object, bool writable, View& view) {
  Py_buffer buffer;
  if (PyObject_GetBuffer(object.ptr(), &buffer,
                         PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | (writable ? PyBUF_WRITABLE : 0)) != 0) {
    PyErr_Clear();
    return false;
  }
  const std::optional<DType> dtype = dtype_of(buffer);
  if (dtype) view = {buffer.buf, *dtype, {buffer.shape, buffer.shape + buffer.ndim}};
  PyBuffer_Release(&buffer);
  return dtype.has_value();
}

bool view_of(nb::handle object, bool writable, View& view) {
  if (object.type().is(array_type) && view_array(*reinterpret_cast<Array*>(object.ptr()), writable, view))
    return true;
  for (const auto& [type, table] : tensor_types) {
    if (object.type().is(type)) return view_exchanged(object, *table, view);
  }
  if (!PyTuple_CheckExact(object.ptr()))
    return PyObject_CheckBuffer(object.ptr()) != 0 && view_buffer(object, writable, view);
  const auto dtype = nb::cast<std::size_t>(object[1]);
  if (dtype >= kDTypeCount) return false;
  view = {PyLong_AsVoidPtr(nb::object(object[0]).ptr()), static_cast<DType>(dtype)};
  for (const nb::handle length : nb::object(object[2])) view.shape.push_back(nb::cast<std::int64_t>(length));
  return true;
}

}  // namespace

bool describe(nb::handle input, nb::handle output, Tensor& tensor) {
  View in;
  if (!view_of(input, output.is(input), in)) return false;
  tensor.input = in.data;
  tensor.output = output.is(input) ? in.data : nullptr;
  if (output && !output.is(input)) {
    View out;
    if (!view_of(output, true, out) || out.dtype != in.dtype || out.shape != in.shape) return false;
    tensor.output = out.data;
  }
  tensor.dtype = in.dtype;
  tensor.shape = std::move(in.shape);
  return true;
}

void register_array_type(nb::handle type, nb::tuple dtypes) {
  if (dtypes.size() != kDTypeCount) throw nb::value_error("there must be a dtype for each code");
  array_dtypes = dtypes.release().ptr();
  array_type = type.inc_ref().ptr();
}

void register_tensor_type(nb::handle type) {
  const ExchangeTable* const table =
      exchange_table(nb::getattr(type, "__dlpack_c_exchange_api__", nb::none()));
  if (table != nullptr && table->view_of != nullptr) tensor_types.emplace_back(type.inc_ref().ptr(), table);
}

}  // namespace roundel::bindings
