// What the process sets of one rank share. Handles may keep it alive after the group has shut down.
#pragma once

#include <memory>

#include "net/uplink.h"
#include "runtime/timeline.h"
#include "transport/directory.h"

namespace roundel::runtime {

struct Context {
  explicit Context(Options given) : options(std::move(given)), uplink(health, options.timeout) {}

  void check_interrupt() const {
    if (options.check_interrupt) options.check_interrupt();
  }

  const Options options;
  const unsigned forks = net::fork_count();
  net::Health health;
  net::Uplink uplink;
  Timeline timeline;
  /// Set once the ranks have met.
  std::shared_ptr<const transport::Directory> directory;
};

}  // namespace roundel::runtime
