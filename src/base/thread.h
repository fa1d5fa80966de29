// Background threads.
#pragma once

#include <functional>
#include <thread>

namespace roundel {

/// Starts a named thread that takes no signals, so that they reach the program's own threads.
std::thread start_thread(const char* name, std::function<void()> body);

}  // namespace roundel
