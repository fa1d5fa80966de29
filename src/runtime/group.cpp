#include "roundel/group.h"

#include <algorithm>

#include "runtime/node.h"
#include "runtime/validate.h"

namespace roundel {
namespace {

// How many hosts before `end` have a rank with this local rank.
int hosts_with(const std::vector<int>& hosts, int local_rank, int end) {
  std::vector<int> sizes(hosts.size());
  for (const int host : hosts) ++sizes[host];
  return static_cast<int>(
      std::count_if(sizes.begin(), sizes.begin() + end, [&](int size) { return size > local_rank; }));
}

bool inherited(const runtime::Node& node) { return node.context().forks != net::fork_count(); }

}  // namespace

bool Handle::ready() const { return operation_->done; }
Result Handle::wait() { return scheduler_->wait(*operation_); }

bool Receipt::ready() const { return claim_->met; }
Letter Receipt::wait(Seconds limit) { return mailbox_->wait(*claim_, limit); }

const std::vector<int>& ProcessSet::ranks() const { return scheduler_->ranks(); }
int ProcessSet::index() const { return scheduler_->index(); }
bool ProcessSet::broken() const { return scheduler_->broken(); }
Result ProcessSet::run(Request request) { return scheduler_->run(std::move(request)); }

Handle ProcessSet::submit(Request request) {
  Handle handle;
  handle.operation_ = scheduler_->submit(std::move(request));
  handle.scheduler_ = scheduler_;
  return handle;
}

void ProcessSet::start(Request request, Completion done, bool may_wait) {
  scheduler_->start(std::move(request), std::move(done), may_wait);
}

void ProcessSet::give_up(const std::string& reason) { scheduler_->give_up(reason); }

void ProcessSet::send(int rank, std::int64_t tag, std::span<const std::byte> bytes) {
  runtime::require_member("destination rank", rank, ranks());
  mailbox_->send(rank, scheduler_->channel(), tag, bytes);
}

Receipt ProcessSet::receive(std::optional<int> rank, std::int64_t tag) {
  if (rank) runtime::require_member("source rank", *rank, ranks());
  Receipt receipt;
  receipt.claim_ = mailbox_->claim(rank ? std::vector{*rank} : ranks(), scheduler_->channel(), tag);
  receipt.mailbox_ = mailbox_;
  return receipt;
}

Group::Group(Options options) : node_(std::make_unique<runtime::Node>(std::move(options))) {}

// A forked child has the parent's objects but not their threads, and cannot destroy them safely.
Group::~Group() {
  if (inherited(*node_)) std::ignore = node_.release();
}

int Group::rank() const { return node_->context().options.rank; }
int Group::size() const { return node_->context().options.size; }
const std::vector<int>& Group::hosts() const { return node_->hosts(); }

int Group::local_rank() const {
  return static_cast<int>(std::count(hosts().begin(), hosts().begin() + rank(), hosts()[rank()]));
}

int Group::local_size() const { return static_cast<int>(std::ranges::count(hosts(), hosts()[rank()])); }
int Group::cross_rank() const { return hosts_with(hosts(), local_rank(), hosts()[rank()]); }
int Group::cross_size() const { return hosts_with(hosts(), local_rank(), size()); }

Transport Group::transport(int peer) const {
  runtime::require_member("rank", peer, node_->world()->ranks());
  return node_->context().directory->transport(peer);
}

std::optional<Error> Group::failure() const { return node_->context().health.failure(); }

ProcessSet Group::world() {
  ProcessSet set;
  set.scheduler_ = node_->world();
  set.mailbox_ = node_->mailbox();
  return set;
}

ProcessSet Group::open(std::vector<int> ranks) {
  ProcessSet set = world();
  set.scheduler_ = node_->open(std::move(ranks));
  return set;
}

void Group::close(const ProcessSet& set) {
  if (!inherited(*node_)) node_->close(*set.scheduler_);
}

void Group::start_timeline(const std::string& path, bool mark_cycles) {
  node_->context().timeline.start(path, mark_cycles);
}

void Group::stop_timeline() { node_->context().timeline.stop(); }

void Group::shutdown() {
  if (!inherited(*node_)) node_->shutdown();
}

}  // namespace roundel
