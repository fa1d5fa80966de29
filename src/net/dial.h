// Connecting to a Gate.
#pragma once

#include <string_view>

#include "net/stream.h"
#include "net/wait.h"

namespace roundel::net {

struct Call {
  /// A gate's address, or one bare endpoint.
  std::string_view address;
  std::string_view secret;
  Purpose purpose;
  Seconds timeout;
  /// Whether to call again, until the timeout, when nobody listens.
  bool persist = true;
};

/// Tries all of the address's endpoints at once, so that a dead end costs no time, and sets up TLS
/// with the first to answer. Throws roundel::Error.
Stream dial(const Call& call, const Check& check = {});

}  // namespace roundel::net
