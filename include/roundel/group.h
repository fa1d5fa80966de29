// A group of processes and its collectives.
//
// Every function is thread-safe. A request that fails throws roundel::Error. After a disagreement between
// ranks the group stays usable; after the loss of a rank every request fails, and outputs are unspecified.
#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "roundel/error.h"
#include "roundel/options.h"
#include "roundel/request.h"

namespace roundel {

namespace runtime {
class Mailbox;
class Node;
class Scheduler;
struct Claim;
struct Operation;
}  // namespace runtime

/// A request in progress. Its memory must stay valid until wait() ends or the group shuts down.
class Handle {
 public:
  /// Whether wait() would return at once.
  bool ready() const;
  /// Returns the result, once, and frees the request's name for reuse.
  Result wait();

 private:
  friend class ProcessSet;
  std::shared_ptr<runtime::Scheduler> scheduler_;
  std::shared_ptr<runtime::Operation> operation_;
};

/// A letter that is expected.
class Receipt {
 public:
  /// Whether the letter has come.
  bool ready() const;
  /// Returns the letter, once. After `limit` it throws instead, and a letter that comes later is unclaimed.
  Letter wait(Seconds limit = Seconds::max());

 private:
  friend class ProcessSet;
  std::shared_ptr<runtime::Mailbox> mailbox_;
  std::shared_ptr<runtime::Claim> claim_;
};

/// Ranks that run collectives together. Sets may overlap, and work at the same time.
class ProcessSet {
 public:
  /// Gets a request's result, or its error. It must not throw, or hold a ProcessSet.
  using Completion = std::function<void(Result, const std::exception_ptr&)>;

  /// The members' global ranks, ascending.
  const std::vector<int>& ranks() const;
  /// This process's position in ranks().
  int index() const;
  /// Whether a request has failed for good, so that every later one will.
  bool broken() const;

  /// Runs the request on the calling thread.
  Result run(Request request);
  /// Starts the request on a background thread.
  Handle submit(Request request);
  /// Starts the request, and unless this throws, calls `done` when it has ended, on this thread or another.
  /// If it `may_wait` and nothing else is in flight, this thread waits for the others to make some request,
  /// which is as quick as run(). It never waits for them to make this very one.
  void start(Request request, Completion done, bool may_wait);
  /// Fails the whole group on every rank, and blames this one.
  void give_up(const std::string& reason);

  /// Returns once the bytes are on their way to the member with this global rank. It need not expect them
  /// yet: they wait in its memory. Letters from one sender with one tag arrive in order.
  void send(int rank, std::int64_t tag, std::span<const std::byte> bytes);
  /// Claims the next letter with this tag from `rank`, or with no rank from any member.
  Receipt receive(std::optional<int> rank, std::int64_t tag);

 private:
  friend class Group;
  std::shared_ptr<runtime::Scheduler> scheduler_;
  std::shared_ptr<runtime::Mailbox> mailbox_;
};

enum class Transport : std::uint8_t { kSelf, kSharedMemory, kTcp };

class Group {
 public:
  /// Blocks until every rank has arrived.
  explicit Group(Options options);
  ~Group();
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;

  int rank() const;
  int size() const;
  /// Position among, and count of, the ranks on this host.
  int local_rank() const;
  int local_size() const;
  /// Position among, and count of, the hosts that have a rank with this local rank.
  int cross_rank() const;
  int cross_size() const;
  /// For each rank, the number of its host. Hosts are numbered by their lowest rank.
  const std::vector<int>& hosts() const;
  Transport transport(int peer) const;
  /// What ended the group, if anything has. A rank's orderly shutdown is no failure.
  std::optional<Error> failure() const;

  ProcessSet world();
  /// Every member calls this with the same ranks; other processes do not. It does not communicate.
  ProcessSet open(std::vector<int> ranks);
  /// Frees the set's connections and fails its unfinished requests.
  void close(const ProcessSet& set);

  /// Writes this rank's requests to `path` as a Chrome trace, until stop_timeline() or shutdown().
  /// `mark_cycles` adds a mark at the start of each collective.
  void start_timeline(const std::string& path, bool mark_cycles = false);
  void stop_timeline();

  /// Leaves the group without waiting for the others. They can finish what this rank had finished.
  void shutdown();

 private:
  std::unique_ptr<runtime::Node> node_;
};

}  // namespace roundel
