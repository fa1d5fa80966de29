// Encrypted connections for the engines' own messages, and facts about this machine.
#include <fcntl.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings/areas.h"
#include "bindings/errors.h"
#include "bindings/gil.h"
#include "collective/kernels.h"
#include "net/dial.h"
#include "net/endpoint.h"
#include "net/gate.h"
#include "net/pulse.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace roundel::bindings {
namespace {

struct Session {
  std::shared_ptr<net::Tls> tls;
};

// A blocking socket, which the caller owns, and the session for what passes through it.
using Line = std::pair<int, std::optional<Session>>;

Line hand_over(net::Stream stream) {
  const int fd = stream.release().release();
  ::fcntl(fd, F_SETFL, ::fcntl(fd, F_GETFL) & ~O_NONBLOCK);
  return {fd, stream.tls() ? std::optional(Session{stream.tls()}) : std::nullopt};
}

std::optional<Line> accept(net::Gate& gate) {
  const net::Check check = signal_check();
  const GilRelease unlocked;
  std::optional<net::Arrival> arrival = gate.accept(check);
  return arrival ? std::optional(hand_over(std::move(arrival->stream))) : std::nullopt;
}

Line dial(std::string_view address, const nb::bytes& secret, double timeout) {
  const net::Call call{address, {secret.c_str(), secret.size()}, {}, Seconds{timeout}};
  const net::Check check = signal_check();
  const GilRelease unlocked;
  return hand_over(net::dial(call, check));
}

void start_pulse(int fd, const Session& session, double interval) {
  net::Fd copy([fd] { return ::fcntl(fd, F_DUPFD_CLOEXEC, 0); });
  if (!copy) net::throw_errno("start the heartbeats to the driver");
  net::start_pulse(net::Stream(std::move(copy), session.tls), Seconds{interval});
}

// These keep the GIL, which is what keeps a sending and a receiving thread apart.
nb::bytes seal(const Session& session, const nb::bytes& plain) {
  session.tls->seal({static_cast<const std::byte*>(plain.data()), plain.size()});
  std::string& output = session.tls->output();
  nb::bytes sealed(output.data(), output.size());
  output.clear();
  return sealed;
}

nb::bytearray unseal(const Session& session, const nb::bytes& sealed) {
  ConstBytes input(static_cast<const std::byte*>(sealed.data()), sealed.size());
  nb::bytearray plain;
  plain.resize(input.size() + net::Tls::kRecord);  // With room for a record that began earlier.
  plain.resize(session.tls->open(input, {static_cast<std::byte*>(plain.data()), plain.size()}));
  return plain;
}

}  // namespace

void bind_net(nb::module_& module) {
  nb::class_<Session>(module, "Tls")
      .def("seal", seal, "plain"_a)
      .def("open", unseal, "sealed"_a)
      .def_prop_ro("is_within_record", [](const Session& self) { return self.tls->is_within_record(); });
  nb::class_<net::Gate>(module, "Gate")
      .def(
          "__init__",
          [](net::Gate* self, const nb::bytes& secret, bool loopback_only,
             std::vector<std::string> interfaces, std::string endpoint, std::vector<std::uint16_t> ports) {
            new (self) net::Gate({{secret.c_str(), secret.size()},
                                  loopback_only,
                                  std::move(interfaces),
                                  std::move(endpoint),
                                  /*local_socket=*/false,
                                  std::move(ports)});
          },
          "secret"_a, "loopback_only"_a, "interfaces"_a = std::vector<std::string>(), "endpoint"_a = "",
          "ports"_a = std::vector<std::uint16_t>())
      .def_prop_ro("address", &net::Gate::address)
      .def("accept", accept)
      .def("close", &net::Gate::close, nb::call_guard<GilRelease>());
  module.def("dial", dial, "address"_a, "secret"_a, "timeout"_a);
  module.def("start_pulse", start_pulse, "fd"_a, "tls"_a, "interval"_a);
  module.def("vector_instructions", [] { return collective::name_of(collective::supported_isas().back()); });
  module.def("interface_addresses", [] {
    std::vector<std::pair<std::string, std::string>> found;
    for (const net::InterfaceAddress& entry : net::interface_addresses())
      found.emplace_back(entry.name, entry.endpoint.host());
    return found;
  });
}

}  // namespace roundel::bindings
