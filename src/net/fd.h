// File descriptors that a forked child does not keep.
//
// Peers learn that a process has died when its sockets close. A forked child, such as a DataLoader worker,
// would hold them open, so every descriptor made here is closed in the child at the fork.
#pragma once

#include <functional>
#include <string_view>

namespace roundel::net {

/// Changes in the child at each fork. An object made under another value belongs to the parent.
unsigned fork_count();

/// Throws roundel::Error: "cannot `action`: " and the text of errno.
[[noreturn]] void throw_errno(std::string_view action);

class Fd {
 public:
  Fd() = default;
  /// Owns what `open` returns, with no fork in between. If that is negative, it is empty and errno is kept.
  explicit Fd(const std::function<int()>& open);
  Fd(Fd&& other) noexcept;
  Fd& operator=(Fd&& other) noexcept;
  ~Fd() { reset(); }

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }
  void reset() noexcept;
  /// Gives up ownership, and with it the closing at a fork.
  int release() noexcept;

 private:
  int fd_ = -1;
  unsigned forks_ = 0;
};

/// Wakes a thread that sleeps in poll().
class Bell {
 public:
  Bell();
  int fd() const { return fd_.get(); }
  void ring() const;
  void clear() const;

 private:
  Fd fd_;
};

}  // namespace roundel::net
