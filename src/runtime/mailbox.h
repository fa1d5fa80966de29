// Letters between pairs of ranks. Thread-safe.
//
// A sender opens one socket to each rank that it writes to. A thread on the receiving side, started with the
// first such socket, reads every letter at once and keeps it until it is claimed. Sending therefore never
// waits for the other rank's program, and no order of sends and receives can deadlock.
#pragma once

#include <condition_variable>
#include <list>
#include <map>
#include <mutex>
#include <thread>

#include "runtime/context.h"
#include "runtime/protocol.h"

namespace roundel::runtime {

struct Envelope {
  std::uint64_t channel = 0;
  std::int64_t tag = 0;
  std::uint64_t size = 0;
};

struct Claim {
  std::uint64_t channel = 0;
  std::int64_t tag = 0;
  std::vector<int> sources;  // Ascending.
  Letter letter;
  std::atomic<bool> met = false;
  bool collected = false;
};

class Mailbox {
 public:
  explicit Mailbox(std::shared_ptr<Context> context) : context_(std::move(context)) {}
  ~Mailbox() { close(); }

  void send(int rank, std::uint64_t channel, std::int64_t tag, ConstBytes bytes);
  std::shared_ptr<Claim> claim(std::vector<int> sources, std::uint64_t channel, std::int64_t tag);
  Letter wait(Claim& claim, Seconds limit);

  /// Takes a sender's socket.
  void admit(net::Arrival arrival);
  void report(Status& status) const;
  /// Returns how many letters went to each rank, which tells those ranks when to stop expecting more.
  std::vector<net::Departure::Progress> close();

 private:
  struct Outlet {
    std::mutex mutex;
    net::Stream stream;
    std::atomic<std::uint64_t> letters = 0;
  };
  struct Inlet {
    int source = 0;
    net::Stream stream;
    Envelope envelope;
    std::unique_ptr<std::byte[]> data;
    std::size_t filled = 0;  // Of the envelope until there is `data`, and then of that.
  };
  struct Parcel {
    Envelope envelope;
    Letter letter;
  };

  void write(Outlet& outlet, int rank, const Envelope& envelope, ConstBytes bytes);
  void serve();
  bool read(Inlet& inlet);
  void deliver(Parcel parcel);
  std::optional<Error> obstacle(const Claim& claim);

  const std::shared_ptr<Context> context_;
  std::atomic<bool> closed_ = false;
  net::Bell bell_;
  mutable std::mutex mutex_;
  std::condition_variable delivered_;
  std::thread thread_;
  std::map<int, Outlet> outlets_;
  std::list<Inlet> new_inlets_;
  std::list<Parcel> unclaimed_;
  std::list<std::shared_ptr<Claim>> claims_;
  std::vector<const Claim*> awaited_;
  std::map<int, std::uint64_t> received_;
  std::uint64_t letters_sent_ = 0;
};

}  // namespace roundel::runtime
