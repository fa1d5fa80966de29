// A trace of one rank's collectives, in the Chrome format that Perfetto opens. Thread-safe.
#pragma once

#include <atomic>
#include <fstream>
#include <map>
#include <mutex>
#include <string>

#include "net/wait.h"
#include "roundel/request.h"

namespace roundel::runtime {

class Timeline {
 public:
  using Time = net::Clock::time_point;

  /// Throws std::invalid_argument if the file cannot be written. Naming the present file again continues it.
  void start(const std::string& path, bool mark_cycles);
  void stop();

  /// The present time, or nothing while no trace is being written, which spares reading the clock.
  Time now() const { return active_.load(std::memory_order_relaxed) ? net::Clock::now() : Time{}; }
  /// Adds a request that has just ended. The times are from now().
  void record(const Request& request, Time submitted, Time started);

 private:
  struct Lane {
    std::size_t id = 0;
    Time free_from;
  };

  Lane& lane_of(const Request& request);
  double micros(Time time) const;
  void append(const std::string& event);

  std::atomic<bool> active_ = false;
  std::mutex mutex_;
  std::string path_;
  std::ofstream file_;
  bool mark_cycles_ = false;
  Time origin_;
  std::map<std::string, Lane> lanes_;
};

}  // namespace roundel::runtime
