#include "runtime/scheduler.h"

#include <algorithm>
#include <utility>

#include "base/ranks.h"
#include "base/text.h"
#include "base/thread.h"
#include "runtime/callers.h"
#include "runtime/stand_in.h"
#include "runtime/validate.h"

namespace roundel::runtime {
namespace {

Error closed_error() { return Error("this process set was removed, or its group was shut down"); }

collective::Topology topology_of(const net::Roster& roster, const std::vector<int>& ranks, int index) {
  std::vector<int> hosts;
  hosts.reserve(ranks.size());
  for (const int rank : ranks) hosts.push_back(roster.at(rank).host);
  return {hosts, index};
}

}  // namespace

Scheduler::Scheduler(std::shared_ptr<Context> context, std::vector<int> ranks, std::uint64_t channel)
    : context_(std::move(context)),
      ranks_(std::move(ranks)),
      index_(collective::position_of(ranks_, context_->options.rank)),
      channel_(channel),
      mesh_(std::make_unique<transport::Mesh>(context_->directory, ranks_, channel, [this] { check(); })),
      executor_(std::make_unique<Executor>(*mesh_, topology_of(context_->directory->roster(), ranks_, index_),
                                           ranks_)) {}

Result Scheduler::run(Request&& request) {
  const CallScope scope(context_->forks);
  Lock lock(mutex_);
  const std::shared_ptr<Operation> operation = enqueue(std::move(request));
  return await(lock, *operation);
}

std::shared_ptr<Operation> Scheduler::submit(Request&& request) {
  const CallScope scope(context_->forks);
  const Lock lock(mutex_);
  std::shared_ptr<Operation> operation = enqueue(std::move(request));
  dispatch();
  return operation;
}

Result Scheduler::wait(Operation& operation) {
  const CallScope scope(context_->forks);
  Lock lock(mutex_);
  return await(lock, operation);
}

void Scheduler::start(Request&& request, ProcessSet::Completion done, bool may_wait) {
  std::shared_ptr<Operation> operation;
  {
    const CallScope scope(context_->forks);
    Lock lock(mutex_);
    operation = enqueue(std::move(request));
    if (may_wait && !negotiating_ && queue_.size() == 1 && can_drive()) {
      awaited_.push_back(operation.get());
      drive(lock, Role::kGuest);
      std::erase(awaited_, operation.get());
    }
    const bool has_ended = operation->done;
    if (has_ended) names_.erase({operation->request.kind, operation->request.name});
    dispatch();
    if (!has_ended) {
      operation->completion = std::move(done);
      return;
    }
  }
  done(std::move(operation->result), operation->error);  // Outside the call, since it may make the next.
}

void Scheduler::give_up(const std::string& reason) {
  escalate(std::runtime_error(reason));
  notice_trouble();
}

std::shared_ptr<Operation> Scheduler::enqueue(Request&& request) {
  validate(request, ranks_);
  if (broken_) throw Error(*broken_);
  auto operation = std::make_shared<Operation>();
  if (!request.name.empty()) claim_name(request, operation);
  operation->submitted = context_->timeline.now();
  if (request.kind == Kind::kJoin) {
    unnamed_ = 0;  // Members make different numbers of requests before they join.
  } else if (request.name.empty()) {
    operation->number = ++unnamed_;
  }
  operation->request = std::move(request);
  queue_.push_back(operation);
  if (negotiating_) announce(queue_.end() - 1);
  return operation;
}

// A request that has ended and lost its handle can never be waited for, so it holds its name no longer.
void Scheduler::claim_name(const Request& request, const std::shared_ptr<Operation>& operation) {
  std::weak_ptr<Operation>& holder = names_[{request.kind, request.name}];
  if (!holder.expired()) {
    throw std::invalid_argument(concat(label_of(request.kind, request.name),
                                       " is already in flight: synchronize it before using the name again"));
  }
  holder = operation;
}

bool Scheduler::broken() const {
  const Lock lock(mutex_);
  return broken_.has_value();
}

Result Scheduler::await(Lock& lock, Operation& operation) {
  if (std::exchange(operation.collected, true))
    throw std::invalid_argument("this request was already waited for");
  const auto leave = [&] {
    std::erase(awaited_, &operation);
    if (!operation.request.name.empty()) names_.erase({operation.request.kind, operation.request.name});
    dispatch();
  };
  operation.holds_up_program = !is_background_thread();
  awaited_.push_back(&operation);
  try {
    while (!operation.done) can_drive() ? drive(lock, Role::kCaller) : doze(lock, operation);
  } catch (...) {
    leave();
    throw;
  }
  leave();
  if (operation.error) std::rethrow_exception(operation.error);
  return std::move(operation.result);
}

// Waits for another thread's round, or for an order.
void Scheduler::doze(Lock& lock, const Operation& operation) {
  if (changed_.wait_for(lock, net::kCheckInterval) == std::cv_status::no_timeout) return;
  lock.unlock();
  try {
    context_->check_interrupt();
  } catch (const std::exception& interrupt) {
    // The caller is about to take its memory back, so the request must end first.
    const Error error = escalate(interrupt);
    lock.lock();
    changed_.wait(lock, [&] { return operation.done || driver_ == std::thread::id(); });
    if (!operation.done) break_down(error);
    throw;
  }
  lock.lock();
}

// Finds a driver for whatever can be done now.
void Scheduler::dispatch() {
  if (!awaited_.empty()) return changed_.notify_all();
  if (can_drive()) wake_thread();
}

void Scheduler::wake_thread() {
  if (closed_) return;
  if (!thread_.joinable()) thread_ = start_thread("roundel-progress", [this] { serve(); });
  has_work_.notify_one();
}

void Scheduler::serve() {
  Lock lock(mutex_);
  for (;;) {
    has_work_.wait(lock, [&] { return closed_ || !completed_.empty() || (awaited_.empty() && can_drive()); });
    if (closed_) return;
    completed_.empty() ? drive(lock, Role::kBackground) : complete(lock);
  }
}

void Scheduler::complete(Lock& lock) {
  const Queue ended = std::exchange(completed_, {});
  lock.unlock();
  for (const auto& operation : ended) operation->completion(std::move(operation->result), operation->error);
  lock.lock();
}

void Scheduler::deliver(Order order) {
  const Lock lock(mutex_);
  orders_.push_back(std::move(order));
  dispatch();
}

void Scheduler::notice_trouble() {
  const Lock lock(mutex_);
  dispatch();
}

void Scheduler::report(Status& status) const {
  const Lock lock(mutex_);
  status.sets.push_back(
      {channel_, rounds_, running_ != nullptr ? label_of(running_->kind, running_->name) : ""});
  std::vector<const Operation*> waits = awaited_;
  for (const auto& operation : queue_) {
    if (!operation->completion) continue;
    waits.push_back(operation.get());
    status.other_threads = true;  // Its graph may still be on its way to another request.
  }
  for (const Operation* operation : waits) {
    if (!operation->holds_up_program) continue;
    const Request& request = operation->request;
    std::string label = request.finished ? "the end of the job" : label_of(request.kind, request.name);
    if (channel_ != net::kWorldChannel) label += concat(" among ", name_ranks(ranks_));
    status.waits.push_back(std::move(label));
  }
}

std::uint64_t Scheduler::close() {
  Lock lock(mutex_);
  closed_ = true;
  has_work_.notify_one();
  if (driver_ == std::this_thread::get_id()) return rounds_;  // The round ends at its next check.
  changed_.wait(lock, [&] { return driver_ == std::thread::id(); });
  break_down(closed_error());
  complete(lock);
  std::thread thread = std::move(thread_);
  lock.unlock();
  if (thread.joinable()) thread.join();
  return rounds_;
}

bool Scheduler::can_drive() const {
  if (driver_ != std::thread::id() || broken_) return false;
  return negotiating_ ? !orders_.empty() || (!queue_.empty() && obstacle()) : !queue_.empty();
}

// Takes one step. Only what is not a roundel::Error, such as an interrupt, is thrown, and only at a caller.
void Scheduler::drive(Lock& lock, Role role) {
  driver_ = std::this_thread::get_id();
  role_ = role;
  mesh_->set_background(role == Role::kBackground);
  std::exception_ptr foreign;
  try {
    if (!orders_.empty()) {
      const Order order = std::move(orders_.front());
      orders_.pop_front();
      follow(lock, order);
    } else if (const std::optional<Error> error = obstacle()) {
      break_down(*error);
    } else {
      run_oldest(lock);
    }
  } catch (const std::exception& error) {
    if (dynamic_cast<const Error*>(&error) == nullptr && role == Role::kCaller)
      foreign = std::current_exception();
    break_down(escalate(error));
  }
  driver_ = {};
  changed_.notify_all();
  if (foreign) std::rethrow_exception(foreign);
}

void Scheduler::run_oldest(Lock& lock) {
  Operation& operation = *queue_.front();
  if (operation.request.kind == Kind::kJoin && ranks_.size() == 1) {
    operation.result = {.last_joined = ranks_.front(), .all_finished = operation.request.finished};
  } else if (!run_round(lock, operation, digest_of(operation.request, operation.number), true)) {
    negotiating_ = true;
    ++epoch_;
    return announce(queue_.begin());
  }
  finish(queue_.begin());
}

void Scheduler::follow(Lock& lock, const Order& order) {
  switch (order.type) {
    case Order::kRun:
      run_ordered(lock, order);
      break;
    case Order::kDisagree:
      finish(find(order.signature.key), std::make_exception_ptr(Disagreement(order.error)));
      break;
    case Order::kAbandon:
      abandon(order);
      break;
    case Order::kRelease:
      const auto join =
          std::ranges::find(queue_, Kind::kJoin, [](const auto& each) { return each->request.kind; });
      if (join != queue_.end())
        (*join)->result = {.last_joined = order.last_joined, .all_finished = order.all_finished};
      finish(join);
      break;
  }
  if (order.resume) negotiating_ = false;
}

void Scheduler::run_ordered(Lock& lock, const Order& order) {
  const auto run = [&](Operation& operation) {
    if (!run_round(lock, operation, 0, order.all_present)) throw Error("the ranks lost step with each other");
  };
  if (const auto mine = find(order.signature.key); mine != queue_.end()) {
    const auto position = mine - queue_.begin();  // Requests made during the round move the queue.
    run(**mine);
    return finish(queue_.begin() + position);
  }
  StandIn stand_in(order.signature);
  Operation operation{.request = std::move(stand_in.request())};
  run(operation);
}

void Scheduler::abandon(const Order& order) {
  for (const Offer& offer : order.abandoned) {
    if (offer.rank == ranks_[index_])
      finish(find(offer.signature.key), std::make_exception_ptr(Error(order.error)));
  }
  // Some may have been made since the deadlock, by a thread that another set's order freed.
  unnamed_ = 0;
  for (const auto& operation : queue_) {
    if (operation->number != 0) operation->number = ++unnamed_;
  }
}

Scheduler::Queue::iterator Scheduler::find(const Key& key) {
  return std::ranges::find_if(queue_, [&](const auto& operation) {
    const Request& request = operation->request;
    return request.name == key.name &&
           (key.name.empty() ? operation->number == key.number : request.kind == key.kind);
  });
}

bool Scheduler::run_round(Lock& lock, Operation& operation, std::uint64_t digest, bool all_present) {
  running_ = &operation.request;
  unwatched_deadline_.reset();
  lock.unlock();
  const auto relock = [&] {
    lock.lock();
    running_ = nullptr;
  };
  bool agreed = false;
  try {
    const Timeline::Time started = context_->timeline.now();
    agreed = executor_->run(operation.request, digest, all_present, operation.result);
    if (agreed) context_->timeline.record(operation.request, operation.submitted, started);
  } catch (...) {
    relock();
    throw;
  }
  relock();
  ++rounds_;
  return agreed;
}

void Scheduler::announce(const Queue::const_iterator& first) {
  Announcement announcement{channel_, epoch_};
  for (auto at = first; at != queue_.end(); ++at) {
    announcement.requests.push_back(Signature::of((*at)->request, (*at)->number));
  }
  context_->uplink.send(net::encode(net::Topic::kAnnounce, announcement));
}

void Scheduler::finish(const Queue::iterator& position, std::exception_ptr error) {
  if (position == queue_.end()) return;  // A member that has joined has no such request.
  (*position)->error = std::move(error);
  (*position)->done = true;
  if (const Operation& operation = **position; operation.completion) {
    names_.erase({operation.request.kind, operation.request.name});
    completed_.push_back(*position);
    wake_thread();
  }
  queue_.erase(position);
}

// Why the next round cannot end, if that is known.
std::optional<Error> Scheduler::obstacle() const {
  if (closed_) return closed_error();
  const net::Health& health = context_->health;
  if (!health.troubled()) return std::nullopt;
  if (std::optional<Error> error = health.obstacle(channel_, rounds_ + 1, ranks_)) return error;
  const bool needs_matchmaker = negotiating_ && running_ == nullptr;
  return needs_matchmaker && health.has_left(0) ? std::optional(net::left(0).error()) : std::nullopt;
}

// Runs on the driver's thread whenever a round has to sleep.
void Scheduler::check() {
  if (role_ == Role::kCaller) context_->check_interrupt();
  if (const std::optional<Error> error = obstacle()) throw Error(*error);
  if (!context_->health.has_left(0)) return;
  // A set without rank 0 may finish its work, but nobody watches its members any more.
  if (!unwatched_deadline_) unwatched_deadline_ = net::after(context_->options.timeout);
  if (net::Clock::now() >= *unwatched_deadline_) throw net::left(0).error();
}

// A round that one member gives up leaves the others waiting, so they are told, unless they know the cause.
Error Scheduler::escalate(const std::exception& error) {
  const int me = context_->options.rank;
  const auto* const ours = dynamic_cast<const Error*>(&error);
  const net::Failure failure =
      ours != nullptr ? net::Failure{ours->what(), ours->rank().value_or(-1)}
                      : net::Failure{concat("rank ", me, " gave up a collective: ", error.what()), me};
  const bool known = ours != nullptr && (closed_ || context_->health.has_left(failure.rank));
  if (!known) context_->uplink.fail(failure);
  return failure.error();
}

void Scheduler::break_down(const Error& error) {
  if (!broken_) broken_ = error;
  while (!queue_.empty()) finish(queue_.begin(), std::make_exception_ptr(*broken_));
  orders_.clear();
  if (closed_) {
    executor_.reset();
    mesh_.reset();
  }
  changed_.notify_all();
}

}  // namespace roundel::runtime
