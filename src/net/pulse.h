// Heartbeats for a driver, which must tell a frozen worker from a busy one where no peer can.
#pragma once

#include "net/stream.h"
#include "roundel/options.h"

namespace roundel::net {

/// Sends a byte now and after each `interval`, from a thread that ends when the connection does.
void start_pulse(Stream stream, Seconds interval);

}  // namespace roundel::net
