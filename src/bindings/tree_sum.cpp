// The sums and the copies of a virtual worker's step. Each call that takes tensors does nothing, and returns
// False or None, if one is not contiguous in host memory.
#include "runtime/tree_sum.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <utility>

#include "bindings/areas.h"
#include "bindings/gil.h"
#include "bindings/tensors.h"

namespace nb = nanobind;

namespace roundel::bindings {
namespace {

using runtime::TreeSum;

/// None stands for a tensor with no memory.
std::optional<std::vector<Tensor>> described(const nb::list& objects, bool are_outputs) {
  std::vector<Tensor> tensors(objects.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const nb::handle object = objects[i];
    if (!object.is_none() && !describe(object, are_outputs ? object : nb::handle(), tensors[i])) return {};
  }
  return tensors;
}

std::size_t bytes_in(const Tensor& tensor) {
  std::size_t size = tensor.input == nullptr ? 0 : size_of(tensor.dtype);
  for (const std::int64_t length : tensor.shape) size *= length;
  return size;
}

std::size_t bytes_in(const std::vector<Tensor>& tensors) {
  std::size_t size = 0;
  for (const Tensor& tensor : tensors) size += bytes_in(tensor);
  return size;
}

bool add(TreeSum& tree, std::int64_t leaf, const nb::list& terms, double weight) {
  const auto tensors = described(terms, false);
  if (tensors) tree.add(leaf, *tensors, weight);
  return tensors.has_value();
}

nb::list finish(TreeSum& tree, ProcessSet& set, const nb::bytes& note) {
  const std::string_view own(note.c_str(), note.size());
  std::vector<std::string> notes;
  {
    const GilRelease released;
    notes = tree.finish(set, own);
  }
  nb::list result;
  for (const std::string& each : notes) result.append(nb::bytes(each.data(), each.size()));
  return result;
}

bool read(TreeSum& tree, const nb::list& outputs, double factor) {
  const auto tensors = described(outputs, true);
  for (std::size_t i = 0; tensors && i < tensors->size(); ++i) {
    if ((*tensors)[i].output != nullptr) tree.read(i, (*tensors)[i], factor);
  }
  return tensors.has_value();
}

nb::object join_tensors(const nb::list& objects) {
  const auto tensors = described(objects, false);
  if (!tensors) return nb::none();
  nb::bytes joined(nullptr, bytes_in(*tensors));
  char* to = PyBytes_AsString(joined.ptr());
  for (const Tensor& tensor : *tensors) {
    copy_bytes(std::exchange(to, to + bytes_in(tensor)), tensor.input, bytes_in(tensor));
  }
  return joined;
}

bool fill_tensors(const nb::list& objects, const nb::bytes& joined) {
  const auto tensors = described(objects, true);
  if (!tensors) return false;
  if (bytes_in(*tensors) != joined.size()) throw nb::value_error("a buffer has been resized in place");
  const char* from = joined.c_str();
  for (const Tensor& tensor : *tensors) {
    copy_bytes(tensor.output, std::exchange(from, from + bytes_in(tensor)), bytes_in(tensor));
  }
  return true;
}

}  // namespace

void bind_tree_sum(nb::module_& module) {
  nb::class_<TreeSum>(module, "TreeSum")
      .def(nb::init<>())
      .def("clear", &TreeSum::clear)
      .def("add", add)
      .def("finish", finish)
      .def("present", &TreeSum::present)
      .def("read", read);
  module.def("join_tensors", join_tensors);
  module.def("fill_tensors", fill_tensors);
}

}  // namespace roundel::bindings
