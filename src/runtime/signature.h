// What the members of a collective must agree on.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "roundel/request.h"

namespace roundel::runtime {

/// What pairs a request with those of other ranks: its kind and name or, with no name, its number alone.
/// Unnamed requests of different kinds then meet, and fail with a diagnosis instead of waiting.
struct Key {
  Kind kind = Kind::kBarrier;
  std::string name;
  std::uint64_t number = 0;

  static Key of(const Request& request, std::uint64_t number) {
    return request.name.empty() ? Key{.number = number} : Key{request.kind, request.name};
  }
  auto operator<=>(const Key&) const = default;
  void fields(auto& io) { io(kind, name, number); }
};

struct Layout {
  DType dtype = DType::kFloat32;
  /// Where members may differ in the first dimension, it is given as 0.
  std::vector<std::int64_t> shape;

  bool is_valid() const;
  void fields(auto& io) { io(dtype, shape); }
};

/// A request without its data.
struct Signature {
  Key key;
  Kind kind = Kind::kBarrier;
  std::vector<Layout> tensors;
  ReduceOp op = ReduceOp::kSum;
  double prescale = 1;
  double postscale = 1;
  int root = 0;
  bool offloaded = false;
  bool finished = false;
  std::uint32_t divided = 0;

  static Signature of(const Request& request, std::uint64_t number);
  bool is_valid() const { return kind <= Kind::kJoin && op <= ReduceOp::kProduct; }
  void fields(auto& io) {
    io(key, kind, tensors, op, prescale, postscale, root, offloaded, finished, divided);
  }
};

/// A hash of the request's signature, made without building it.
std::uint64_t digest_of(const Request& request, std::uint64_t number);

std::string_view name_of(Kind kind);
std::string_view name_of(ReduceOp op);
/// How messages refer to a request: `allreduce "loss"`, or just `allreduce`.
std::string label_of(Kind kind, std::string_view name);

struct Offer {
  int rank = 0;
  Signature signature;

  void fields(auto& io) { io(rank, signature); }
};

/// Says what the ranks disagree on and gives each rank's value, or is empty if they agree. Ranks ascend.
std::string describe_disagreement(const std::vector<Offer>& offers);

}  // namespace roundel::runtime
