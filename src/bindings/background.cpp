// What Python needs to run collectives on background threads of its own.
#include <sys/timerfd.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>

#include "bindings/areas.h"
#include "bindings/gil.h"
#include "net/fd.h"
#include "roundel/options.h"
#include "runtime/callers.h"

namespace nb = nanobind;

namespace roundel::bindings {
namespace {

// A condition variable would have to wake the sleeper just to tell it the new deadline.
class Alarm {
 public:
  Alarm() : timer_([] { return ::timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC); }) {
    if (!timer_) net::throw_errno("create a timer");
  }

  void set(double seconds) const {
    const auto delay = std::chrono::duration_cast<std::chrono::nanoseconds>(Seconds{seconds});
    program(std::max<std::int64_t>(delay.count(), 1));
  }
  void cancel() const { program(0); }

  void wait() const {
    std::uint64_t rings = 0;
    while (::read(timer_.get(), &rings, sizeof(rings)) < 0) {
      if (errno != EINTR) net::throw_errno("wait for a timer");
    }
  }

 private:
  void program(std::int64_t nanoseconds) const {
    const itimerspec once{.it_value = {nanoseconds / std::nano::den, nanoseconds % std::nano::den}};
    if (::timerfd_settime(timer_.get(), 0, &once, nullptr) != 0) net::throw_errno("set a timer");
  }

  net::Fd timer_;
};

}  // namespace

void bind_background(nb::module_& module) {
  module.def("mark_background_thread", runtime::mark_background_thread);
  module.def("mark_helper_thread", runtime::mark_helper_thread);
  module.def("seconds_in_calls", runtime::seconds_in_calls);
  nb::class_<Alarm>(module, "Alarm")
      .def(nb::init<>())
      .def("set", &Alarm::set)
      .def("cancel", &Alarm::cancel)
      .def("wait", &Alarm::wait, nb::call_guard<GilRelease>());
}

}  // namespace roundel::bindings
