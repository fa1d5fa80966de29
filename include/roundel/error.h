// The failure of a collective. A bad argument is a std::invalid_argument instead.
#pragma once

#include <optional>
#include <stdexcept>
#include <string>

namespace roundel {

class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message, std::optional<int> rank = std::nullopt)
      : std::runtime_error(message), rank_(rank) {}

  /// The rank whose death, silence or departure caused the failure, if one did.
  std::optional<int> rank() const { return rank_; }

 private:
  std::optional<int> rank_;
};

/// The members asked for different things. No output was touched, and the group stays usable.
class Disagreement : public Error {
 public:
  using Error::Error;
};

}  // namespace roundel
