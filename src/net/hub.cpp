#include "net/hub.h"

#include <utility>

#include "base/ranks.h"
#include "base/text.h"
#include "base/thread.h"

namespace roundel::net {
namespace {

// So many departures are passed on at once, since an early one often leaves the others waiting. The rest go
// together with each heartbeat, or the end of a job would take a message for every pair of ranks.
constexpr int kPromptDepartures = 8;

}  // namespace

Hub::Hub(const Options& options)
    : timeout_(options.timeout),
      start_timeout_(options.start_timeout),
      start_deadline_(after(options.start_timeout)),
      members_(options.size) {}

void Hub::start(Handler handler) {
  handler_ = std::move(handler);
  thread_ = start_thread("roundel-hub", [this] { serve(); });
}

void Hub::admit(Arrival arrival) {
  const std::lock_guard lock(mutex_);
  arrivals_.push_back(std::move(arrival));
  bell_.ring();
}

void Hub::stop() {
  stopping_ = true;
  bell_.ring();
  if (thread_.joinable()) thread_.join();
}

void Hub::send(int rank, std::string_view message) { members_.at(rank).connection.send(message); }

void Hub::broadcast(std::string_view message) {
  for (Member& member : members_) member.connection.send(message);
}

void Hub::fail(const Failure& failure) {
  if (!verdict_.empty()) return;
  verdict_ = encode(Topic::kFailure, failure);
  tell_departures();
  broadcast(verdict_);
}

void Hub::serve() {
  const Seconds interval = heartbeat_interval(timeout_);
  Deadline next_beat = after(interval);
  std::vector<pollfd> fds;
  for (bool last = false; !last;) {
    last = stopping_;  // One more pass follows the request to stop, to pass on rank 0's departure.
    fds.clear();
    for (const Member& member : members_) fds.push_back(member.connection.interest());
    fds.push_back({bell_.fd(), POLLIN, 0});
    nap(fds, last ? Seconds::zero() : next_beat - Clock::now());
    for (std::size_t rank = 0; rank < members_.size(); ++rank) {
      if (fds[rank].revents != 0) listen_to(static_cast<int>(rank));
    }
    if (fds.back().revents != 0) seat_arrivals();
    if (Clock::now() >= next_beat) {
      next_beat = after(interval);
      keep_time();
    }
  }
  tell_departures();
  const Deadline deadline = after(Seconds{1});
  for (Member& member : members_) member.connection.close(deadline);
}

void Hub::seat_arrivals() {
  bell_.clear();
  const std::lock_guard lock(mutex_);
  for (Arrival& arrival : std::exchange(arrivals_, {})) {
    const std::int64_t rank = arrival.purpose.caller;
    Connection connection(std::move(arrival.stream));
    const bool in_range = rank >= 0 && std::cmp_less(rank, members_.size());
    if (in_range && members_[rank].state == State::kAwaited) {
      if (!verdict_.empty()) connection.send(verdict_);
      members_[rank] = {State::kPresent, std::move(connection)};
      continue;
    }
    const Failure refusal{in_range ? concat("two processes claim to be rank ", rank)
                                   : concat("a process claims to be rank ", rank,
                                            ", but rank 0 has a group of size ", members_.size())};
    connection.send(encode(Topic::kFailure, refusal));
    // A group that is still forming cannot tell which process is the wrong one. A complete one carries on.
    if (std::ranges::count(members_, State::kAwaited, &Member::state) != 0) fail(refusal);
  }
}

void Hub::listen_to(int rank) {
  Member& member = members_[rank];
  try {
    member.connection.flush();
    while (const auto message = member.connection.receive()) {
      member.silence.reset();
      Reader reader(*message);
      const auto topic = reader.read<Topic>();
      if (topic == Topic::kFailure) {
        fail(reader.read<Failure>());
        continue;
      }
      if (topic == Topic::kDeparture) {
        member.state = State::kGone;
        note_departure(reader.read<Departure>());
      }
      if (verdict_.empty()) handler_(rank, topic, reader);
    }
  } catch (const std::exception& error) {
    fail({concat("rank ", rank, ": ", error.what()), rank});
    member.connection.close(Clock::now());
  }
  if (!member.connection.open() && std::exchange(member.state, State::kGone) == State::kPresent)
    fail(died(rank));
}

void Hub::note_departure(Departure departure) {
  const bool is_last_chance = departure.rank == 0;
  untold_.push_back(std::move(departure));
  if (++departures_ <= kPromptDepartures || is_last_chance) tell_departures();
}

void Hub::tell_departures() {
  if (!untold_.empty()) broadcast(encode(Topic::kDeparture, std::exchange(untold_, {})));
}

void Hub::keep_time() {
  tell_departures();
  broadcast(encode(Topic::kHeartbeat));
  std::vector<int> awaited;
  for (int rank = 0; std::cmp_less(rank, members_.size()); ++rank) {
    Member& member = members_[rank];
    if (member.state == State::kAwaited) awaited.push_back(rank);
    const bool due = member.state == State::kPresent || (member.state == State::kAwaited && expected_);
    // Rank 0 is this process, and sends no heartbeat while it is still sharing its address.
    if (rank != 0 && due && member.silence.tick(heartbeat_interval(timeout_)) >= timeout_) {
      fail(went_silent(rank, timeout_));
      member.state = State::kGone;
      member.connection.close(Clock::now());
    }
  }
  if (!awaited.empty() && Clock::now() >= start_deadline_) {
    fail({concat(name_ranks(awaited), " did not call init() within the start timeout of ",
                 start_timeout_.count(), " s"),
          awaited.front()});
  }
}

}  // namespace roundel::net
