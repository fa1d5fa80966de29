// A callable that takes the place of `allreduce_`, and serves its commonest calls without running Python.
// For a few bytes, Python's own frame would be a third of the time.
#include <nanobind/nanobind.h>
#include <structmember.h>

#include <array>
#include <cstddef>

#include "bindings/areas.h"
#include "bindings/errors.h"
#include "bindings/gil.h"
#include "bindings/tensors.h"
#include "roundel/group.h"

namespace nb = nanobind;

namespace roundel::bindings {
namespace {

// It lives as long as the process, so it is never taken apart.
struct Shortcut {
  PyObject head;
  vectorcallfunc call;
  PyObject* attributes;
  PyObject* function;  // For every other call.
  PyObject* natives;   // The core's process sets, by id.
};

// Those of `allreduce_(tensor)` and `allreduce_(tensor, op=Average or Sum)`.
bool read_op(PyObject* const* arguments, PyObject* keywords, ReduceOp& op) {
  static PyObject* const op_name = PyUnicode_InternFromString("op");
  op = ReduceOp::kAverage;
  if (keywords == nullptr) return true;
  if (PyTuple_GET_SIZE(keywords) != 1 || PyTuple_GET_ITEM(keywords, 0) != op_name) return false;
  int overflow = 0;
  const long number =
      PyLong_CheckExact(arguments[1]) ? PyLong_AsLongAndOverflow(arguments[1], &overflow) : -1;
  if (number == static_cast<long>(ReduceOp::kSum)) op = ReduceOp::kSum;
  return number == static_cast<long>(op);
}

PyObject* call(PyObject* self, PyObject* const* arguments, std::size_t count, PyObject* keywords) {
  static PyObject* const global_id = PyLong_FromLong(0);
  static PyObject* const set_type = nb::type<ProcessSet>().ptr();
  const auto& shortcut = *reinterpret_cast<Shortcut*>(self);
  try {
    ReduceOp op{};
    // Another thread may end the group meanwhile, so this is a reference of our own.
    const auto set = nb::borrow(PyDict_GetItemWithError(shortcut.natives, global_id));
    if (PyVectorcall_NARGS(count) == 1 && read_op(arguments, keywords, op) && set &&
        set.type().is(set_type)) {
      Request request{Kind::kAllreduce, {}, std::vector<Tensor>(1), op};
      if (!PyTuple_Check(arguments[0]) && describe(arguments[0], arguments[0], request.tensors.front())) {
        without_gil([&] { nb::inst_ptr<ProcessSet>(set)->run(std::move(request)); });
        return Py_NewRef(arguments[0]);
      }
    }
  } catch (const std::exception&) {
    return raise_in_python(std::current_exception());
  }
  return PyObject_Vectorcall(shortcut.function, arguments, count, keywords);
}

// It is pickled by name, as a function is.
PyObject* reduce(PyObject* self, PyObject* /*unused*/) {
  return PyObject_GetAttrString(self, "__qualname__");
}

nb::object make_shortcut(nb::callable function, nb::dict natives) {
  static std::array<PyMemberDef, 3> members{{
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(Shortcut, call), READONLY},
      {"__dictoffset__", T_PYSSIZET, offsetof(Shortcut, attributes), READONLY},
  }};
  static std::array<PyGetSetDef, 2> properties{{{"__dict__", PyObject_GenericGetDict}}};
  static std::array<PyMethodDef, 2> methods{{{"__reduce__", reduce, METH_NOARGS}}};
  std::array<PyType_Slot, 5> slots{{{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                                    {Py_tp_members, members.data()},
                                    {Py_tp_getset, properties.data()},
                                    {Py_tp_methods, methods.data()}}};
  PyType_Spec spec{"roundel._core.Shortcut", sizeof(Shortcut), 0,
                   Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_IMMUTABLETYPE |
                       Py_TPFLAGS_DISALLOW_INSTANTIATION,
                   slots.data()};
  const auto type = nb::steal(PyType_FromSpec(&spec));
  PyObject* const made = type ? PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type.ptr()), 0) : nullptr;
  if (made == nullptr) throw nb::python_error();
  *reinterpret_cast<Shortcut*>(made) = {*made, call, nullptr, function.release().ptr(),
                                        natives.release().ptr()};
  return nb::borrow(made);
}

}  // namespace

void bind_shortcut(nb::module_& module) { module.def("allreduce_shortcut", make_shortcut); }

}  // namespace roundel::bindings
