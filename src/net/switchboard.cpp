#include "net/switchboard.h"

#include "base/thread.h"
#include "net/dial.h"
#include "net/segment.h"
#include "net/socket.h"
#include "roundel/error.h"

namespace roundel::net {
namespace {

void answer_probe(const Fd& socket) {
  const Fd segment = create_segment(kMagic.size());
  std::memcpy(Mapping(segment, 0, kMagic.size()).data(), kMagic.data(), kMagic.size());
  send_descriptor(socket, segment);
}

}  // namespace

Switchboard::Switchboard(const GateOptions& options, Intercept intercept)
    : gate_(options),
      intercept_(std::move(intercept)),
      thread_(start_thread("roundel-gate", [this] { serve(); })) {}

void Switchboard::serve() {
  for (;;) {
    try {
      std::optional<Arrival> arrival = gate_.accept();
      if (!arrival) return;
      if (arrival->purpose.channel == kProbeChannel) {
        answer_probe(arrival->stream.socket());
        continue;
      }
      intercept_(*arrival);
      if (!arrival->stream) continue;
      const std::lock_guard lock(mutex_);
      waiting_[arrival->purpose] = std::move(arrival->stream);
      arrived_.notify_all();
    } catch (const std::exception&) {
      nap({});  // Out of some resource. The caller sees its connection close, and reports that.
    }
  }
}

Stream Switchboard::take(Purpose purpose, const Check& check) {
  for (;; check()) {
    std::unique_lock lock(mutex_);
    if (arrived_.wait_for(lock, kCheckInterval, [&] { return waiting_.contains(purpose); })) {
      return std::move(waiting_.extract(purpose).mapped());
    }
  }
}

void Switchboard::close() {
  gate_.close();
  if (thread_.joinable()) thread_.join();
  const std::lock_guard lock(mutex_);
  waiting_.clear();
}

bool shares_host(std::string_view local_address, std::string_view secret, Seconds timeout,
                 const Check& check) {
  try {
    const Fd socket =
        dial({local_address, secret, {kProbeChannel}, timeout, /*persist=*/false}, check).release();
    if (!wait_readable(socket.get(), after(timeout), check)) return false;
    const Fd segment = receive_descriptor(socket);
    return segment && segment_size(segment) == kMagic.size() &&
           std::memcmp(Mapping(segment, 0, kMagic.size()).data(), kMagic.data(), kMagic.size()) == 0;
  } catch (const Error&) {
    return false;  // If the group has failed, the caller's next wait says so.
  }
}

}  // namespace roundel::net
