#include "net/dial.h"

#include <array>
#include <cerrno>
#include <charconv>
#include <system_error>
#include <utility>
#include <vector>

#include "base/text.h"
#include "net/socket.h"
#include "roundel/error.h"

namespace roundel::net {
namespace {

// One endpoint, and how far the greeting from it has come.
struct Line {
  Endpoint endpoint;
  Fd socket;
  Greeting greeting;
  std::size_t received = 0;
  Deadline next_try{};
  Seconds pause{0.002};
  std::string trouble = "no answer";
  bool turned_away = false;  // By a gate that greeted it, as happens when other callers crowd it out.

  void hang_up(std::string reason) {
    socket.reset();
    trouble = std::move(reason);
    turned_away = false;
    next_try = after(pause);
    pause = std::min<Seconds>(2 * pause, kCheckInterval);
  }
  void hang_up_with_errno() { hang_up(std::generic_category().message(errno)); }
};

class Dialler {
 public:
  Dialler(const Call& call, const Check& check) : call_(call), check_(check), deadline_(after(call.timeout)) {
    std::string_view rest = call.address;
    if (const std::size_t slash = rest.find('/'); slash != std::string_view::npos && !rest.starts_with('@')) {
      std::from_chars(std::to_address(rest.begin()), &rest[slash], gate_, 16);
      rest.remove_prefix(slash + 1);
    }
    do {
      const std::string_view text = rest.substr(0, rest.find(','));
      for (const Endpoint& endpoint : resolve(text)) lines_.push_back({endpoint});
      rest.remove_prefix(std::min(text.size() + 1, rest.size()));
    } while (!rest.empty());
  }

  Stream run() {
    for (Line& line : lines_) ring(line);
    do {
      std::vector<pollfd> fds;
      Deadline wake = after(kCheckInterval);
      bool hopeful = false;
      for (Line& line : lines_) {
        const bool again = call_.persist || line.turned_away;
        if (again && !line.socket && Clock::now() >= line.next_try) ring(line);
        if (again && !line.socket) wake = std::min(wake, line.next_try);
        hopeful |= again || line.socket;
        fds.push_back({line.socket.get(), POLLIN, 0});
      }
      if (!hopeful) break;
      nap(fds, wake - Clock::now());
      for (std::size_t i = 0; i < lines_.size(); ++i) {
        if (fds[i].revents == 0 || !greeted(lines_[i])) continue;
        if (Stream stream = secure(lines_[i])) return stream;
      }
      if (check_) check_();
    } while (Clock::now() < deadline_);

    std::vector<std::string> troubles;
    troubles.reserve(lines_.size());
    for (const Line& line : lines_) troubles.push_back(concat(line.endpoint.text(), " (", line.trouble, ')'));
    const std::string waited =
        Clock::now() < deadline_ ? "" : concat("within ", call_.timeout.count(), " s ");
    throw Error(concat("cannot connect ", waited, "to ", join(troubles, " or ")));
  }

 private:
  static void ring(Line& line) {
    line.received = 0;
    line.socket = connect_to(line.endpoint);
    if (!line.socket) line.hang_up_with_errno();
  }

  bool greeted(Line& line) const {
    const auto received = receive_some(line.socket, writable_bytes_of(line.greeting).subspan(line.received));
    if (!received) line.hang_up_with_errno();
    line.received += received.value_or(0);
    if (line.received < sizeof(Greeting)) return false;
    if (line.greeting.magic != kMagic || (gate_ != 0 && line.greeting.gate != gate_)) {
      line.hang_up("another program listens there");
      return false;
    }
    if (line.greeting.version != kProtocolVersion) {
      throw Error(concat(line.endpoint.text(), " speaks protocol version ", line.greeting.version,
                         " and this process speaks version ", kProtocolVersion,
                         "; install the same Roundel everywhere"));
    }
    return true;
  }

  Stream secure(Line& line) const {
    auto tls = std::make_shared<Tls>(call_.secret, line.greeting, call_.purpose);
    std::array<std::byte, 4096> buffer;
    for (std::optional<std::size_t> received = 0; received; received = await(line, buffer)) {
      const Tls::Progress progress = tls->shake(std::span(buffer).first(*received));
      if (progress == Tls::Progress::kRefused) {
        throw Error(concat(line.endpoint.text(), " has another secret: it belongs to another job, or ",
                           "ROUNDEL_SECRET differs between hosts, or the handshake was altered on its way"));
      }
      if (progress == Tls::Progress::kNothingInCommon) {
        throw Error(concat("OpenSSL's settings here and at ", line.endpoint.text(),
                           " allow no key exchange in common; compare Groups in each openssl.cnf"));
      }
      const std::string said = std::exchange(tls->output(), {});
      if (send_some(line.socket, std::as_bytes(std::span(said))) != said.size()) break;
      if (progress == Tls::Progress::kWaiting) continue;
      char word = 0;
      if (!await(line, writable_bytes_of(word)) || word != kAdmitted) break;
      return Stream::secured(std::move(line.socket), std::move(tls));
    }
    line.hang_up("the handshake was not completed");
    line.turned_away = true;
    return {};
  }

  std::optional<std::size_t> await(const Line& line, Bytes into) const {
    std::optional<std::size_t> received = 0;
    while (received == 0) {
      if (!wait_readable(line.socket.get(), deadline_, check_)) return std::nullopt;
      received = receive_some(line.socket, into);
    }
    return received;
  }

  const Call& call_;
  const Check& check_;
  Deadline deadline_;
  std::uint64_t gate_ = 0;
  std::vector<Line> lines_;
};

}  // namespace

Stream dial(const Call& call, const Check& check) { return Dialler(call, check).run(); }

}  // namespace roundel::net
