// Control messages, from their bytes to the code that acts on them.
#include "fuzz/input.h"
#include "net/rendezvous.h"
#include "net/socket.h"
#include "runtime/stand_in.h"
#include "runtime/watchdog.h"

namespace roundel::fuzz {
namespace {

using net::Topic;
using namespace runtime;

constexpr int kSize = 3;

/// Fills records with small values, which match each other. Raw bytes seldom get past the first length.
struct Inventor {
  Input& input;

  template <typename... Fields>
  void operator()(Fields&... fields) {
    (fill(fields), ...);
  }

  template <typename T>
  void fill(T& value) {
    if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T>) {
      value = static_cast<T>(input.below(std::is_enum_v<T> ? 8 : 3));
    } else if constexpr (requires { typename T::value_type; }) {
      value.resize(input.below(3));
      for (auto& item : value) fill(item);
    } else {
      value.fields(*this);
    }
  }
};

template <typename Record>
std::string wire_bytes(Input& input) {
  if (input.rarely()) return std::string(input.take(input.any<std::uint8_t>()));
  Record record{};
  Inventor{input}(record);
  std::string bytes = net::encode(Topic::kHello, record).substr(1);
  while (input.rarely()) bytes[input.any<std::uint8_t>() % bytes.size()] = input.any<char>();
  return bytes;
}

template <typename Record>
Record decode(Input& input) {
  const std::string bytes = wire_bytes<Record>(input);
  net::Reader reader(bytes);
  auto record = reader.read<Record>();
  const std::string once = net::encode(Topic::kHello, record);
  net::Reader again(std::string_view(once).substr(1));
  require(net::encode(Topic::kHello, again.read<Record>()) == once, "a record survives the wire");
  return record;
}

void follow(const Order& order) {
  for (const runtime::Layout& layout : order.signature.tensors) {
    double count = 1;
    for (const std::int64_t length : layout.shape) count *= static_cast<double>(length);
    if (count > 4096) return;  // Valid, but only slow.
  }
  const StandIn stand_in(order.signature);
}

/// The state of a hub and of a rank, with no threads and no clock.
struct Receiver {
  net::Hub hub{{.size = kSize}};
  net::Registrar registrar{hub, kSize};
  net::Health health;
  Watchdog watchdog{kSize, Seconds{5}};
  std::map<std::uint64_t, Matchmaker> sets{{0, Matchmaker(0, {0, 1, 2})}};
  Watchdog::Time now;

  void hear(int rank, Topic topic, Input& input) {
    switch (topic) {
      case Topic::kHeartbeat:
        watchdog.hear(rank, decode<Status>(input), now += std::chrono::seconds(2));
        return watch();
      case Topic::kFailure:
        health.fail(decode<net::Failure>(input));
        return;
      case Topic::kDeparture:
        watchdog.note_departure(rank);
        health.record(decode<net::Departure>(input));
        health.obstacle(0, 1, {0, 1, 2});
        return;
      case Topic::kHello:
        return registrar.on_hello(rank, decode<net::Hello>(input));
      case Topic::kProbed:
        return registrar.on_probed(rank, decode<bool>(input));
      case Topic::kMembers: {
        const auto membership = decode<Membership>(input);
        sets.try_emplace(membership.channel, membership.channel, membership.ranks);
        return;
      }
      case Topic::kAnnounce: {
        auto announcement = decode<Announcement>(input);
        Matchmaker& set = sets.contains(announcement.channel) ? sets.at(announcement.channel) : sets.at(0);
        for (const Order& order : set.hear(rank, std::move(announcement))) follow(order);
        return;
      }
      case Topic::kOrder:
        return follow(decode<Order>(input));
      case Topic::kProbe:
      case Topic::kRoster:
        decode<net::Roster>(input);
    }
  }

  void watch() {
    const std::optional<Deadlock> deadlock = watchdog.deadlock(sets);
    for (auto& [channel, set] : sets) {
      set.stalls();
      watchdog.stalls(channel, set.ranks());
      if (deadlock) set.abandon(deadlock->message);
    }
  }
};

}  // namespace

void messages(Input& input) {
  Receiver receiver;
  try {
    while (!input.empty()) {
      const int rank = input.below(kSize);
      const auto topic = static_cast<Topic>(input.below(10));
      receiver.hear(rank, input.one_of({topic, Topic::kAnnounce, Topic::kHeartbeat}), input);
    }
  } catch (const std::exception&) {
    return;  // The hub and the uplink turn any exception into the group's failure.
  }
}

void framing(Input& input) {
  auto [theirs, ours] = net::socket_pair();
  net::Connection connection{net::Stream(std::move(ours))};
  const std::size_t piece = 1 + input.below(64);
  Input expected = input;
  try {
    while (!input.empty()) {
      net::send_some(theirs, std::as_bytes(std::span(input.take(piece))));
      while (const std::optional<std::string> message = connection.receive()) {
        const auto size = expected.any<std::uint32_t>();
        require(message->size() == size && *message == expected.take(size),
                "messages arrive as they were sent");
      }
    }
    const std::size_t left = expected.rest().size();
    require(left < 4 || left - 4 < expected.any<std::uint32_t>(), "no whole message is held back");
  } catch (const Error&) {
    require(expected.any<std::uint32_t>() > net::kMaxMessageSize, "only an oversized message is refused");
  }
}

}  // namespace roundel::fuzz
