#include "bindings/errors.h"

#include <nanobind/stl/optional.h>

#include <cstring>

#include "bindings/areas.h"

namespace nb = nanobind;

namespace roundel::bindings {

std::function<void()> signal_check() {
  const auto main_thread =
      nb::cast<unsigned long>(nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  return [main_thread] {
    if (PyThread_get_thread_ident() != main_thread) return;  // Only it runs handlers.
    const nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw PythonRaised("it was interrupted by a signal");
  };
}

nb::object to_python(const Error& error) {
  const auto message = nb::steal(
      PyUnicode_DecodeUTF8(error.what(), static_cast<Py_ssize_t>(std::strlen(error.what())), "replace"));
  nb::object exception =
      nb::module_::import_("roundel._errors").attr("HorovodInternalError")(message, error.rank());
  if (dynamic_cast<const Disagreement*>(&error) != nullptr) exception.attr("_disagreement") = true;
  return exception;
}

PyObject* raise_in_python(const std::exception_ptr& thrown) {
  return PyObject_CallNoArgs(nb::cpp_function([&thrown] { std::rethrow_exception(thrown); }).ptr());
}

void bind_errors() {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const PythonRaised& raised) {
      if (PyErr_Occurred() == nullptr) PyErr_SetString(PyExc_RuntimeError, raised.what());
    } catch (const Error& error) {
      const nb::object exception = to_python(error);
      PyErr_SetObject(exception.type().ptr(), exception.ptr());
    }
  });
}

}  // namespace roundel::bindings
