// The links of one process set, as the algorithms see them. One thread uses a fabric at a time.
#pragma once

#include <chrono>
#include <optional>

#include "transport/link.h"

namespace roundel::transport {

inline constexpr int kNobody = -1;

/// The members that a rank sends to and receives from in one step. Either may be kNobody.
struct Route {
  int to = kNobody;
  int from = kNobody;
};

class Fabric {
 public:
  /// When the present wait began. The caller resets it whenever bytes move.
  using IdleSince = std::optional<std::chrono::steady_clock::time_point>;

  virtual ~Fabric() = default;

  /// While this is on, no link is in the clear. All members turn it on and off at the same points.
  virtual void set_private(bool /*is_private*/) {}
  /// Opens the route's links if they are new. The members at their other ends must do the same.
  virtual void connect(Route route) = 0;
  virtual Link& link(int member) = 0;
  /// Lets some time pass while there is no room towards `route.to` and fewer than `bytes` from `route.from`.
  /// Throws if they will never come.
  virtual void idle(Route route, std::size_t bytes, IdleSince& since) = 0;
};

}  // namespace roundel::transport
