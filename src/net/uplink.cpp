#include "net/uplink.h"

#include <array>

#include "base/thread.h"

namespace roundel::net {

void Uplink::start(Stream stream, Handlers handlers) {
  connection_ = Connection(std::move(stream));
  handlers_ = std::move(handlers);
  thread_ = start_thread("roundel-uplink", [this] {
    try {
      serve();
    } catch (const std::exception& error) {
      fail({error.what()});
    }
    handlers_.trouble();
  });
}

void Uplink::send(std::string_view message) {
  const std::lock_guard lock(mutex_);
  connection_.send(message);
  if (!connection_.flush()) bell_.ring();
}

void Uplink::fail(const Failure& failure) {
  if (health_.fail(failure)) send(encode(Topic::kFailure, failure));
}

void Uplink::stop() {
  stopping_ = true;
  bell_.ring();
  if (thread_.joinable()) thread_.join();
  const std::lock_guard lock(mutex_);
  connection_.close(after(Seconds{1}));
}

void Uplink::serve() {
  const Seconds interval = heartbeat_interval(timeout_);
  Deadline next_beat = after(interval);
  silence_.reset();
  while (!stopping_) {
    std::unique_lock lock(mutex_);
    std::array<pollfd, 2> fds{{connection_.interest(), {bell_.fd(), POLLIN, 0}}};
    lock.unlock();
    nap(fds, next_beat - Clock::now());
    if (fds[1].revents != 0) bell_.clear();
    if (fds[0].revents != 0 && !read_messages()) {
      if (!health_.has_left(0)) health_.fail(died(0));
      return;
    }
    if (Clock::now() < next_beat) continue;
    next_beat = after(interval);
    // A beat later than the hub, which can tell better who is cut off from whom.
    if (silence_.tick(interval) >= timeout_ + interval) return fail(went_silent(0, timeout_));
    send(handlers_.heartbeat());
  }
}

// Returns whether the connection is still open.
bool Uplink::read_messages() {
  for (;;) {
    std::unique_lock lock(mutex_);
    connection_.flush();
    const std::optional<std::string> message = connection_.receive();
    if (!message) return connection_.open();
    lock.unlock();

    silence_.reset();
    Reader reader(*message);
    switch (const auto topic = reader.read<Topic>()) {
      case Topic::kHeartbeat:
        break;
      case Topic::kFailure:
        health_.fail(reader.read<Failure>());
        handlers_.trouble();
        break;
      case Topic::kDeparture:
        for (const Departure& each : reader.read<std::vector<Departure>>()) health_.record(each);
        handlers_.trouble();
        break;
      default:
        handlers_.message(topic, reader);
    }
  }
}

}  // namespace roundel::net
