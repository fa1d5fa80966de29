#include "roundel/group.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <cstdio>
#include <ctime>

#include "bindings/areas.h"
#include "bindings/errors.h"
#include "bindings/gil.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace roundel::bindings {
namespace {

// Warnings come on the thread that keeps the group alive, which must never wait for the GIL.
void print_warning(const std::string& text, bool with_time) {
  std::array<char, 32> stamp{};
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  if (with_time) std::strftime(stamp.data(), stamp.size(), "[%F %T] ", ::localtime_r(&now, &local));
  std::fprintf(stderr, "%sroundel: WARNING: %s\n", stamp.data(), text.c_str());
}

// `launch` and `settings` are the classes of those names in roundel._comm.
void construct(Group* self, nb::handle launch, nb::handle settings) {
  const auto secret = nb::cast<nb::bytes>(launch.attr("secret"));
  const auto seconds = [&](const char* name) { return Seconds{nb::cast<double>(settings.attr(name))}; };
  Options options{
      .rank = nb::cast<int>(launch.attr("rank")),
      .size = nb::cast<int>(launch.attr("size")),
      .secret = {secret.c_str(), secret.size()},
      .share_address =
          [launch](const std::string& address) {
            const nb::gil_scoped_acquire gil;
            try {
              return nb::cast<std::string>(launch.attr("share_address")(address));
            } catch (nb::python_error& error) {
              const std::string text = nb::repr(error.value()).c_str();
              error.restore();
              throw PythonRaised(text);
            }
          },
      .one_host = nb::cast<bool>(launch.attr("one_host")),
      .interfaces = nb::cast<std::vector<std::string>>(settings.attr("interfaces")),
      .tcp_only = nb::cast<bool>(settings.attr("tcp_only")),
      .start_timeout = seconds("start_timeout"),
      .timeout = seconds("timeout"),
      .stall_warning = seconds("stall_warning"),
      .stall_limit = seconds("stall_limit"),
      .warn = [with_time = nb::cast<bool>(settings.attr("log_time"))](
                  const std::string& text) { print_warning(text, with_time); },
      .check_interrupt = signal_check(),
      .ports = nb::cast<std::vector<std::uint16_t>>(settings.attr("ports")),
      .share_address_gathers = nb::cast<bool>(launch.attr("gathers")),
      .encrypt = nb::cast<bool>(settings.attr("encrypt")),
      .core_quota = nb::cast<std::uint32_t>(settings.attr("core_quota")),
  };
  const GilRelease unlocked;
  new (self) Group(std::move(options));
}

const char* transport_name(const Group& group, int peer) {
  constexpr std::array kNames{"self", "shm", "tcp"};
  return kNames.at(static_cast<std::size_t>(group.transport(peer)));
}

}  // namespace

void bind_group(nb::module_& module) {
  const nb::call_guard<GilRelease> unlocked;
  nb::class_<Group>(module, "Group")
      .def("__init__", construct, "launch"_a, "settings"_a)
      .def_prop_ro("rank", &Group::rank)
      .def_prop_ro("size", &Group::size)
      .def_prop_ro("local_rank", &Group::local_rank)
      .def_prop_ro("local_size", &Group::local_size)
      .def_prop_ro("cross_rank", &Group::cross_rank)
      .def_prop_ro("cross_size", &Group::cross_size)
      .def_prop_ro("hosts", &Group::hosts)
      .def("transport", transport_name, "peer"_a)
      .def("failure",
           [](const Group& group) {
             const std::optional<Error> failure = group.failure();
             return failure ? to_python(*failure) : nb::none();
           })
      .def("world", &Group::world)
      .def("open", &Group::open, "ranks"_a, unlocked)
      .def("close", &Group::close, "process_set"_a, unlocked)
      .def(
          "start_timeline",
          [](Group& group, const nb::bytes& path, bool mark_cycles) {
            group.start_timeline({path.c_str(), path.size()}, mark_cycles);
          },
          "path"_a, "mark_cycles"_a)
      .def("stop_timeline", &Group::stop_timeline)
      .def("shutdown", &Group::shutdown, unlocked);
}

}  // namespace roundel::bindings
