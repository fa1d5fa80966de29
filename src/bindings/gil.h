// Working without the GIL.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

namespace roundel::bindings {

/// Gives up the GIL for its lifetime.
///
/// Before 3.14, Python ends a daemon thread that asks for the GIL during exit by unwinding its stack, which
/// aborts the process when it meets a destructor. Such a thread sleeps here instead until the process ends.
class GilRelease {
 public:
  GilRelease() : state_(PyEval_SaveThread()) {}
  GilRelease(const GilRelease&) = delete;
  GilRelease& operator=(const GilRelease&) = delete;

  ~GilRelease() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      for (;;) ::pause();
    }
  }

 private:
  PyThreadState* state_;
};

template <typename Work>
auto without_gil(Work work) {
  const GilRelease unlocked;
  return work();
}

}  // namespace roundel::bindings
