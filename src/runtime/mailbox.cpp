#include "runtime/mailbox.h"

#include <algorithm>
#include <utility>

#include "base/ranks.h"
#include "base/text.h"
#include "base/thread.h"
#include "net/socket.h"
#include "runtime/callers.h"

namespace roundel::runtime {
namespace {

Error shutdown_error() { return Error("the group was shut down"); }

bool meets(const Claim& claim, const Envelope& envelope, int source) {
  return claim.channel == envelope.channel && claim.tag == envelope.tag &&
         std::ranges::binary_search(claim.sources, source);
}

std::string describe(const Claim& claim) {
  return concat("a message with tag ", claim.tag, " from ", name_ranks(claim.sources));
}

}  // namespace

void Mailbox::send(int rank, std::uint64_t channel, std::int64_t tag, ConstBytes bytes) {
  const CallScope scope(context_->forks, Errand::kLetter);
  const Envelope envelope{channel, tag, bytes.size()};
  std::unique_lock lock(mutex_);
  ++letters_sent_;
  Outlet& outlet = outlets_[rank];
  lock.unlock();
  if (rank == context_->options.rank) {
    Letter letter{rank, std::make_unique_for_overwrite<std::byte[]>(bytes.size()), bytes.size()};
    copy_bytes(letter.data.get(), bytes.data(), bytes.size());
    return deliver({envelope, std::move(letter)});
  }
  const std::lock_guard sending(outlet.mutex);
  try {
    write(outlet, rank, envelope, bytes);
  } catch (const std::exception& error) {
    // Half a letter may have gone out, so nothing can follow it.
    const int me = context_->options.rank;
    const auto* const ours = dynamic_cast<const Error*>(&error);
    if (!closed_ && !context_->health.has_left(rank)) {
      context_->uplink.fail(ours != nullptr && ours->rank() == rank
                                ? net::Failure{error.what(), rank}
                                : net::Failure{concat("rank ", me, " gave up a send: ", error.what()), me});
    }
    throw;
  }
  ++outlet.letters;
}

void Mailbox::write(Outlet& outlet, int rank, const Envelope& envelope, ConstBytes bytes) {
  const net::Check check = [&] {
    context_->check_interrupt();
    if (closed_) throw shutdown_error();
    if (const std::optional<Error> failure = context_->health.failure()) throw Error(*failure);
    if (context_->health.has_left(rank)) throw net::left(rank).error();
  };
  if (closed_ || context_->health.troubled()) check();
  if (!outlet.stream) outlet.stream = context_->directory->dial(rank, net::kMailChannel + rank, check);
  for (ConstBytes head = bytes_of(envelope); !head.empty() || !bytes.empty();) {
    const std::optional<std::size_t> sent = outlet.stream.send(head, bytes);
    if (!sent) transport::throw_lost(rank, check);
    const std::size_t from_head = std::min(*sent, head.size());
    head = head.subspan(from_head);
    bytes = bytes.subspan(*sent - from_head);
    pollfd entry{outlet.stream.socket().get(), POLLOUT, 0};
    if (*sent != 0 || net::nap({&entry, 1})) continue;
    check();
    if (net::is_unanswered(outlet.stream.socket())) transport::throw_lost(rank, check);
  }
}

std::shared_ptr<Claim> Mailbox::claim(std::vector<int> sources, std::uint64_t channel, std::int64_t tag) {
  const CallScope scope(context_->forks, Errand::kLetter);
  auto claim = std::make_shared<Claim>();
  claim->channel = channel;
  claim->tag = tag;
  claim->sources = std::move(sources);
  const std::lock_guard lock(mutex_);
  const auto parcel = std::ranges::find_if(unclaimed_, [&](const Parcel& waiting) {
    return meets(*claim, waiting.envelope, waiting.letter.source);
  });
  if (parcel == unclaimed_.end()) return claims_.emplace_back(std::move(claim));
  claim->letter = std::move(parcel->letter);
  claim->met = true;
  unclaimed_.erase(parcel);
  return claim;
}

Letter Mailbox::wait(Claim& claim, Seconds limit) {
  const CallScope scope(context_->forks, Errand::kLetter);
  std::unique_lock lock(mutex_);
  if (std::exchange(claim.collected, true)) throw std::invalid_argument("this letter was already waited for");
  if (!is_background_thread()) awaited_.push_back(&claim);
  const net::Deadline deadline = net::after(limit);
  try {
    std::optional<net::Deadline> unwatched_deadline;
    while (!delivered_.wait_until(lock, std::min(deadline, net::after(net::kCheckInterval)),
                                  [&] { return claim.met.load(); })) {
      if (const std::optional<Error> error = obstacle(claim)) throw Error(*error);
      if (net::Clock::now() >= deadline)
        throw Error(concat("timed out after ", limit.count(), " s waiting for ", describe(claim)));
      if (context_->health.has_left(0)) {  // Nobody watches the ranks any more.
        if (!unwatched_deadline) unwatched_deadline = net::after(context_->options.timeout);
        if (net::Clock::now() >= *unwatched_deadline) throw net::left(0).error();
      }
      lock.unlock();
      context_->check_interrupt();
      lock.lock();
    }
  } catch (...) {
    if (!lock) lock.lock();
    std::erase(awaited_, &claim);
    claims_.remove_if([&](const auto& other) { return other.get() == &claim; });
    throw;
  }
  std::erase(awaited_, &claim);
  return std::move(claim.letter);
}

std::optional<Error> Mailbox::obstacle(const Claim& claim) {
  if (closed_) return shutdown_error();
  const int me = context_->options.rank;
  std::optional<Error> error = context_->health.failure();
  if (error) return error;
  for (const int source : claim.sources) {
    if (source == me) continue;
    error = context_->health.obstacle(net::kMailChannel + me, received_[source] + 1, {source});
    if (!error) break;
  }
  return error;
}

void Mailbox::admit(net::Arrival arrival) {
  const std::lock_guard lock(mutex_);
  if (closed_) return;
  new_inlets_.push_back({static_cast<int>(arrival.purpose.caller), std::move(arrival.stream)});
  if (!thread_.joinable()) thread_ = start_thread("roundel-mail", [this] { serve(); });
  bell_.ring();
}

void Mailbox::serve() {
  std::list<Inlet> inlets;
  std::vector<pollfd> fds;
  try {
    while (!closed_) {
      fds.assign({{bell_.fd(), POLLIN, 0}});
      for (const Inlet& inlet : inlets) fds.push_back({inlet.stream.socket().get(), POLLIN, 0});
      net::nap(fds, Seconds::max());
      std::size_t position = 0;
      inlets.remove_if([&](Inlet& inlet) { return fds[++position].revents != 0 && !read(inlet); });
      if (fds.front().revents == 0) continue;
      bell_.clear();
      const std::lock_guard lock(mutex_);
      inlets.splice(inlets.end(), new_inlets_);
    }
  } catch (const std::exception& error) {
    const int me = context_->options.rank;
    context_->uplink.fail({concat("rank ", me, " could not take in a letter: ", error.what()), me});
  }
}

// Reads what has arrived, up to the end of a letter. Returns whether the socket is still open.
bool Mailbox::read(Inlet& inlet) {
  for (;;) {
    const Bytes whole =
        inlet.data ? Bytes(inlet.data.get(), inlet.envelope.size) : writable_bytes_of(inlet.envelope);
    if (inlet.filled < whole.size()) {
      const std::optional<std::size_t> size = inlet.stream.receive(whole.subspan(inlet.filled));
      if (size.value_or(0) == 0) return size.has_value();
      inlet.filled += *size;
      continue;
    }
    inlet.filled = 0;
    if (!inlet.data) {
      inlet.data = std::make_unique_for_overwrite<std::byte[]>(inlet.envelope.size);
      continue;
    }
    deliver({inlet.envelope, {inlet.source, std::move(inlet.data), inlet.envelope.size}});
    if (!inlet.stream.has_unread()) return true;
  }
}

void Mailbox::deliver(Parcel parcel) {
  const std::lock_guard lock(mutex_);
  ++received_[parcel.letter.source];
  const auto claim = std::ranges::find_if(
      claims_, [&](const auto& waiting) { return meets(*waiting, parcel.envelope, parcel.letter.source); });
  if (claim == claims_.end()) return unclaimed_.push_back(std::move(parcel));
  (*claim)->letter = std::move(parcel.letter);
  (*claim)->met = true;
  claims_.erase(claim);
  delivered_.notify_all();
}

void Mailbox::report(Status& status) const {
  const std::lock_guard lock(mutex_);
  for (const Claim* claim : awaited_) status.waits.push_back(describe(*claim));
  status.expects_letter = !awaited_.empty();
  status.letters_sent = letters_sent_;
  for (const auto& [source, letters] : received_) status.letters_received += letters;
}

std::vector<net::Departure::Progress> Mailbox::close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  bell_.ring();
  std::vector<net::Departure::Progress> sent;
  for (auto& [rank, outlet] : outlets_) {
    sent.push_back({net::kMailChannel + rank, outlet.letters});
    if (const std::unique_lock idle(outlet.mutex, std::try_to_lock); idle) outlet.stream = {};
  }
  unclaimed_.clear();
  std::thread thread = std::move(thread_);
  lock.unlock();
  if (thread.joinable()) thread.join();
  return sent;
}

}  // namespace roundel::runtime
