#include "transport/mesh.h"

#include <sched.h>

#include <array>

namespace roundel::transport {
namespace {

using std::chrono::microseconds;

// A wait spins, then yields its core, then sleeps. A sleeper tends to be woken on its peer's core, where the
// two then share a step's work. So once a few waits in a row have ended between these two times, as those
// of training do, the next ones yield for the longer.
constexpr microseconds kSpinTime{50};
constexpr microseconds kShortestYieldTime{1000};
constexpr microseconds kLongestYieldTime{20'000};
constexpr unsigned kStreakForPatience = 4;
// Reading the clock takes as long as a small message does, so a spin does it only once in so many turns.
constexpr unsigned kBlindSpins = 32;
// With no core to itself, a rank that spins only keeps its peer from running.
constexpr microseconds kSharedYieldTime{100};

// A yield that takes this long gave the core to a busy thread for its whole time slice, though the data may
// have come at once. A sleeper would have been woken ahead of that thread, so waits then skip yielding.
constexpr microseconds kCostlyYield{500};
constexpr microseconds kYieldPause{200'000};

constexpr std::uint64_t kClearBit = std::uint64_t{1} << 62;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

Mesh::Mesh(std::shared_ptr<const Directory> directory, std::vector<int> ranks, std::uint64_t channel,
           net::Check check)
    : directory_(std::move(directory)),
      ranks_(std::move(ranks)),
      channel_(channel),
      check_(std::move(check)),
      links_(ranks_.size()),
      clear_links_(ranks_.size()),
      crowded_(directory_->roster().at(directory_->rank()).crowded) {
  allows_clear_.reserve(ranks_.size());
  for (const int rank : ranks_) allows_clear_.push_back(static_cast<char>(directory_->allows_clear(rank)));
}

std::uint64_t Mesh::channel_to(int member) const {
  return is_clear(member) ? channel_ ^ kClearBit : channel_;
}

void Mesh::connect(Route route) {
  const auto is_new = [&](int member) { return member != kNobody && !slot(member); };
  // The higher rank calls. Both calls come before either answer, so no two ranks wait for each other's call.
  for (const int member : {route.to, route.from}) {
    if (is_new(member) && ranks_[member] < directory_->rank()) {
      slot(member) = directory_->call(ranks_[member], channel_to(member), is_clear(member), check_);
    }
  }
  for (const int member : {route.to, route.from}) {
    if (is_new(member))
      slot(member) = directory_->answer(ranks_[member], channel_to(member), is_clear(member), check_);
  }
}

void Mesh::idle(Route route, std::size_t bytes, IdleSince& since) {
  if (since && blind_spins_ != 0) {
    --blind_spins_;
    return relax();
  }
  const auto now = net::Clock::now();
  if (!since) {
    if (last_wait_ > kShortestYieldTime) streak_ = last_wait_ < kLongestYieldTime ? streak_ + 1 : 0;
    since = now;
  }
  const auto waited = last_wait_ = now - *since;
  const microseconds yield_time = streak_ >= kStreakForPatience ? kLongestYieldTime : kShortestYieldTime;
  const bool shares_core = crowded_ || background_;
  // On a busy host two ranks can end up on one core, though each could have its own.
  const bool holds_peer_up = route.from != kNobody && link(route.from).is_on_my_core();
  if (!shares_core && !holds_peer_up && waited < kSpinTime) {
    blind_spins_ = kBlindSpins;
  } else if (waited < (shares_core ? kSharedYieldTime : yield_time) && now >= yield_again_) {
    ::sched_yield();
    if (const auto after = net::Clock::now(); after - now > kCostlyYield) yield_again_ = after + kYieldPause;
  } else {
    sleep(route, bytes);
    last_wait_ = net::Clock::now() - *since;
  }
}

void Mesh::sleep(Route route, std::size_t bytes) {
  const bool one_link = route.to == route.from;
  const std::array<int, 2> members{route.from, one_link ? kNobody : route.to};
  const std::array<Need, 2> needs{{{one_link, bytes}, {true, 0}}};
  std::array<pollfd, 2> fds{{{-1, 0, 0}, {-1, 0, 0}}};
  bool blocked = true;
  int lost = kNobody;
  for (std::size_t i = 0; i < members.size(); ++i) {
    if (members[i] == kNobody) continue;
    Link& peer = link(members[i]);
    if (peer.closed()) lost = members[i];
    const std::optional<pollfd> entry = peer.begin_sleep(needs[i]);
    blocked &= entry.has_value();
    fds[i] = entry.value_or(fds[i]);
  }
  if (blocked && lost != kNobody) throw_lost(ranks_[lost], check_);
  const bool woken = !blocked || net::nap(fds);
  for (const int member : members) {
    if (member != kNobody) link(member).end_sleep();
  }
  if (!woken) check_();
}

}  // namespace roundel::transport
