// The fabric of a real process set. Links open on first use, so a rank has only those its algorithms need.
#pragma once

#include <memory>
#include <vector>

#include "transport/directory.h"
#include "transport/fabric.h"

namespace roundel::transport {

class Mesh final : public Fabric {
 public:
  /// `check` runs during every wait that goes to sleep.
  Mesh(std::shared_ptr<const Directory> directory, std::vector<int> ranks, std::uint64_t channel,
       net::Check check);

  void set_private(bool is_private) override { is_private_ = is_private; }
  void connect(Route route) override;
  Link& link(int member) override { return *slot(member); }
  void idle(Route route, std::size_t bytes, IdleSince& since) override;

  /// A background thread shares its core with the program's own work, so it does not spin.
  void set_background(bool background) { background_ = background; }

 private:
  bool is_clear(int member) const { return !is_private_ && allows_clear_[member] != 0; }
  std::unique_ptr<Link>& slot(int member) { return (is_clear(member) ? clear_links_ : links_)[member]; }
  std::uint64_t channel_to(int member) const;
  void sleep(Route route, std::size_t bytes);

  std::shared_ptr<const Directory> directory_;
  std::vector<int> ranks_;
  std::uint64_t channel_;
  net::Check check_;
  std::vector<std::unique_ptr<Link>> links_;
  std::vector<std::unique_ptr<Link>> clear_links_;
  std::vector<char> allows_clear_;
  bool is_private_ = false;
  bool crowded_;
  bool background_ = false;
  unsigned blind_spins_ = 0;
  net::Clock::duration last_wait_{};
  unsigned streak_ = 0;
  net::Deadline yield_again_;
};

}  // namespace roundel::transport
