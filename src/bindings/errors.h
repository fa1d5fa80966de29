// Errors on their way between Python and the core.
#pragma once

#include <nanobind/nanobind.h>

#include <exception>
#include <functional>
#include <stdexcept>

#include "roundel/error.h"

namespace roundel::bindings {

/// Unwinds the core while a Python exception waits in this thread's state. Unlike nanobind's python_error,
/// it never takes the GIL, so the core may read and destroy it while holding a lock.
class PythonRaised : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Returns a function that runs Python's signal handlers, and throws PythonRaised if one raises. This needs
/// the GIL; the function is called without it.
std::function<void()> signal_check();

/// The HorovodInternalError for an error.
nanobind::object to_python(const Error& error);

/// Sets Python's error as nanobind would, for a function that is called without it. Returns null.
PyObject* raise_in_python(const std::exception_ptr& thrown);

}  // namespace roundel::bindings
