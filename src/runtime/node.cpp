#include "runtime/node.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/digest.h"
#include "base/text.h"
#include "net/dial.h"
#include "net/socket.h"
#include "runtime/callers.h"
#include "runtime/validate.h"

namespace roundel::runtime {
namespace {

using net::Topic;

Options checked(Options options) {
  if (options.rank < 0 || options.rank >= options.size) {
    throw std::invalid_argument(concat("rank ", options.rank, " is not in a group of size ", options.size));
  }
  if (options.size > 1 && (options.secret.empty() || !options.share_address)) {
    throw std::invalid_argument("a group of several ranks needs a secret and share_address");
  }
  if (!(options.timeout > Seconds::zero())) throw std::invalid_argument("the timeout must be positive");
  return options;
}

}  // namespace

Node::Node(Options options)
    : context_(std::make_shared<Context>(checked(std::move(options)))),
      mailbox_(std::make_shared<Mailbox>(context_)) {
  note_caller();
  try {
    net::Roster roster = context_->options.size == 1 ? net::Roster(1) : meet();
    for (const net::Seat& seat : roster) hosts_.push_back(seat.host);
    context_->directory =
        std::make_shared<transport::Directory>(context_->options, std::move(roster), switchboard_);
    std::vector<int> everyone(hosts_.size());
    std::iota(everyone.begin(), everyone.end(), 0);
    world_ = std::make_shared<Scheduler>(context_, std::move(everyone), net::kWorldChannel);
    const std::lock_guard lock(mutex_);
    sets_[net::kWorldChannel] = world_;
  } catch (const std::exception& error) {
    const int me = context_->options.rank;
    const auto* const ours = dynamic_cast<const Error*>(&error);
    context_->uplink.fail(ours != nullptr && ours->rank()
                              ? net::Failure{error.what(), *ours->rank()}
                              : net::Failure{concat("rank ", me, " gave up in init(): ", error.what()), me});
    disconnect();
    throw;
  }
}

net::Roster Node::meet() {
  const Options& options = context_->options;
  if (options.rank == 0) coordinator_ = std::make_unique<Coordinator>(options);
  const net::GateOptions gate{options.secret,        options.one_host, options.interfaces, "",
                              /*local_socket=*/true, options.ports};
  switchboard_ = std::make_shared<net::Switchboard>(gate, [this](net::Arrival& arrival) {
    if (arrival.purpose.channel == net::kControlChannel && coordinator_) {
      coordinator_->hub().admit(std::move(arrival));
    } else if (arrival.purpose.channel == net::kRosterChannel) {
      applicant_.on_courier(std::move(arrival.stream));
    } else if (arrival.purpose.channel == net::kMailChannel + context_->options.rank) {
      mailbox_->admit(std::move(arrival));
    }
  });

  net::Deadline give_up = net::Deadline::max();
  const net::Check check = [&] {
    context_->check_interrupt();
    if (const std::optional<Error> failure = context_->health.failure()) throw Error(*failure);
    // Rank 0 can be done while the roster is still on its way. Nobody would then report a rank that was lost.
    if (context_->health.has_left(0)) give_up = std::min(give_up, net::after(options.timeout));
    if (net::Clock::now() >= give_up) throw net::left(0).error();
  };
  const net::Uplink::Handlers handlers{
      [this](Topic topic, net::Reader& reader) { route(topic, reader); },
      [this] { std::ranges::for_each(sets(), &Scheduler::notice_trouble); },
      [this] { return heartbeat(); },
  };
  if (coordinator_) {
    auto [mine, hubs] = net::socket_pair();
    coordinator_->hub().admit({{net::kControlChannel, 0}, net::Stream(std::move(hubs))});
    context_->uplink.start(net::Stream(std::move(mine)), handlers);
    options.share_address(switchboard_->gate().address());
    if (options.share_address_gathers) coordinator_->hub().expect_everyone();
  } else {
    const std::string address = options.share_address("");
    try {
      // Rank 0 listened before it shared its address, so a refusal means that it is gone.
      const net::Call call{address,
                           options.secret,
                           {net::kControlChannel, options.rank},
                           std::min(options.start_timeout, options.timeout),
                           /*persist=*/false};
      context_->uplink.start(net::dial(call, check), handlers);
    } catch (const Error& error) {
      throw Error(concat("rank 0 is out of reach of rank ", options.rank, ": ", error.what()), 0);
    }
  }
  return applicant_.apply(options, switchboard_->gate(), context_->uplink, check);
}

void Node::route(Topic topic, net::Reader& reader) {
  if (topic == Topic::kProbe) return applicant_.on_probe(reader.read<std::string>());
  if (topic == Topic::kRoster) return applicant_.on_roster(reader.read<net::Roster>());
  if (topic != Topic::kOrder) throw Error(concat("unexpected control message ", static_cast<int>(topic)));
  auto order = reader.read<Order>();
  const std::lock_guard lock(mutex_);
  if (const auto set = sets_.find(order.channel); set != sets_.end()) set->second->deliver(std::move(order));
}

std::vector<std::shared_ptr<Scheduler>> Node::sets() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Scheduler>> sets;
  sets.reserve(sets_.size());
  for (const auto& [channel, set] : sets_) sets.push_back(set);
  return sets;
}

std::string Node::heartbeat() const {
  Status status;
  for (const auto& set : sets()) set->report(status);
  mailbox_->report(status);
  status.other_threads |= caller_count() > status.waits.size();
  return net::encode(Topic::kHeartbeat, status);
}

// The channel follows from the members and from how often they were opened before, so no talk is needed.
std::shared_ptr<Scheduler> Node::open(std::vector<int> ranks) {
  const CallScope scope(context_->forks);
  std::ranges::sort(ranks);
  if (std::ranges::adjacent_find(ranks) != ranks.end()) {
    throw std::invalid_argument(concat("a process set names a rank twice: ", join(ranks)));
  }
  for (const int rank : ranks) require_member("rank", rank, world_->ranks());
  require_member("rank", context_->options.rank, ranks);

  const std::lock_guard lock(mutex_);
  if (shut_down_) throw Error("the group was shut down");
  Digest digest;
  digest.add(++times_opened_[ranks]);
  for (const int rank : ranks) digest.add(static_cast<std::uint64_t>(rank));
  const std::uint64_t channel = digest.value() | net::kWorldChannel;
  context_->uplink.send(net::encode(Topic::kMembers, Membership{channel, ranks}));
  return sets_[channel] = std::make_shared<Scheduler>(context_, std::move(ranks), channel);
}

void Node::close(Scheduler& set) {
  if (&set == world_.get()) throw std::invalid_argument("the set of all ranks closes only with its group");
  const std::uint64_t rounds = set.close();
  const std::lock_guard lock(mutex_);
  if (sets_.erase(set.channel()) == 0) return;
  closed_sets_.push_back({set.channel(), rounds});
  context_->uplink.send(net::encode(Topic::kMembers, Membership{set.channel()}));
}

void Node::shutdown() {
  std::unique_lock lock(mutex_);
  if (std::exchange(shut_down_, true)) return;
  net::Departure departure{context_->options.rank, closed_sets_};
  lock.unlock();
  for (const auto& set : sets()) departure.completed.push_back({set->channel(), set->close()});
  std::ranges::copy(mailbox_->close(), std::back_inserter(departure.completed));
  context_->uplink.send(net::encode(Topic::kDeparture, departure));
  context_->timeline.stop();
  disconnect();
}

void Node::disconnect() {
  context_->uplink.stop();
  if (switchboard_) switchboard_->close();
  mailbox_->close();
  coordinator_.reset();
}

}  // namespace roundel::runtime
