#include "bindings/graph_interrupts.h"

#include <nanobind/nanobind.h>
#include <semaphore.h>

#include <atomic>
#include <csignal>
#include <cstring>
#include <mutex>
#include <optional>
#include <set>
#include <thread>

#include "base/thread.h"
#include "net/fd.h"
#include "net/wait.h"

namespace nb = nanobind;

namespace roundel::bindings {
namespace {

using Handler = void (*)(int);

struct Waits {
  std::mutex mutex;
  std::set<std::uint64_t> open;
  std::uint64_t latest = 0;
  std::optional<unsigned> watched_in;  // The fork count of the process whose thread runs.
};

Waits& waits() {
  static auto* const instance = new Waits;
  return *instance;
}

std::atomic<Handler> pythons = nullptr;
std::atomic<bool> is_unhandled = false;
void (*end_waits)() = nullptr;
sem_t pressed;

void on_signal(int number) {
  ::sem_post(&pressed);
  pythons.load()(number);
}

std::uint64_t oldest_wait() {
  const std::lock_guard lock(waits().mutex);
  return waits().open.empty() ? 0 : *waits().open.begin();
}

// A handler of the program's own may mean to finish the step first.
bool would_raise() {
  if (!nb::is_alive()) return false;
  const nb::gil_scoped_acquire gil;
  const nb::module_ signal = nb::module_::import_("signal");
  return signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler"));
}

// Runs on the main thread, right after Python's handler. If that ran while TensorFlow was making the graph's
// error, pybind11 has put a RuntimeError in the place of the KeyboardInterrupt.
int after_handler(void*) {
  is_unhandled = false;
  const nb::object handled = nb::module_::import_("sys").attr("exc_info")()[1];
  if (!handled.type().is(PyExc_RuntimeError) ||
      std::strstr(nb::str(handled).c_str(), "REPLACED BY KeyboardInterrupt") == nullptr)
    return 0;
  PyErr_SetNone(PyExc_KeyboardInterrupt);
  return -1;
}

// The graph may come to its collective only later, so this goes on until the main thread is back in Python.
void serve() {
  for (;;) {
    if (::sem_wait(&pressed) != 0) continue;
    is_unhandled = true;
    Py_AddPendingCall(after_handler, nullptr);
    do {
      const std::uint64_t oldest = oldest_wait();
      std::this_thread::sleep_for(net::kCheckInterval);
      if (oldest != 0 && oldest == oldest_wait()) {
        if (would_raise()) end_waits();
        break;
      }
    } while (is_unhandled);
  }
}

}  // namespace

void watch_graph_interrupts(void (*give_up)()) {
  const nb::module_ signal = nb::module_::import_("signal");
  if (pythons != nullptr || PyCallable_Check(signal.attr("getsignal")(SIGINT).ptr()) == 0) return;
  ::sem_init(&pressed, 0, 0);
  end_waits = give_up;
  pythons = PyOS_getsig(SIGINT);
}

std::uint64_t begin_graph_wait() {
  const std::lock_guard lock(waits().mutex);
  // Every `signal.signal` puts Python's handler back, as a notebook does for each cell.
  struct sigaction action{};
  if (pythons != nullptr && ::sigaction(SIGINT, nullptr, &action) == 0 && action.sa_handler == pythons) {
    action.sa_handler = on_signal;
    ::sigaction(SIGINT, &action, nullptr);
  }
  if (pythons != nullptr && waits().watched_in != net::fork_count()) {
    waits().watched_in = net::fork_count();
    start_thread("roundel-ctrl-c", serve).detach();
  }
  waits().open.insert(++waits().latest);
  return waits().latest;
}

void end_graph_wait(std::uint64_t number) {
  const std::lock_guard lock(waits().mutex);
  waits().open.erase(number);
}

}  // namespace roundel::bindings
