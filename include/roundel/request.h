// What a collective is asked to do, and what it gives back.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "roundel/dtype.h"

namespace roundel {

enum class Kind : std::uint8_t {
  kAllreduce,
  kAllgather,
  kBroadcast,
  kAlltoall,
  kReducescatter,
  kBarrier,
  kJoin
};

enum class ReduceOp : std::uint8_t { kAverage, kSum, kAdasum, kMin, kMax, kProduct };

/// A contiguous, row-major tensor in the caller's memory, which must stay untouched until the request ends.
struct Tensor {
  DType dtype = DType::kFloat32;
  std::vector<std::int64_t> shape;
  const void* input = nullptr;
  /// Where allreduce and broadcast write; it may equal `input`. The other kinds return a Block.
  void* output = nullptr;
};

struct Request {
  Kind kind = Kind::kBarrier;
  /// Ranks match requests by kind and name, in any order. Unnamed requests match in the order made.
  std::string name;
  /// Several tensors form one group, matched by position. Alltoall takes one; barrier and join take none.
  std::vector<Tensor> tensors;

  /// Reductions give postscale * op(prescale * weight * input). Only `weight` may differ between ranks.
  ReduceOp op = ReduceOp::kSum;
  double prescale = 1;
  double postscale = 1;
  double weight = 1;

  /// Allreduce and broadcast: so many of the first tensors, which hold floats, are cut into a share for each
  /// member (see share_start). An allreduce then writes only this member's share, and leaves the rest of the
  /// output unspecified. A broadcast takes each share from its member. Both fail if a member has joined.
  std::uint32_t divided = 0;

  /// Broadcast: the global rank that has the values.
  int root = 0;
  /// Alltoall: how many consecutive rows go to each member. Empty means equal parts.
  std::vector<std::int64_t> splits;
  /// Join: this rank will make no further request.
  bool finished = false;

  /// Set for tensors that live on an accelerator. Once the members agree, it is called on each of them in
  /// the same order, with the result's `splits`. If no member has joined (`all_present`), it may move the
  /// data itself and return true. Otherwise it points `tensors` at host memory and returns false.
  /// It may send and receive letters, but not start a collective.
  std::function<bool(std::vector<Tensor>& tensors, bool all_present, const std::vector<std::int64_t>& splits)>
      offload;
};

/// The element at which a member's share of a divided tensor starts. Member `members` gives the end. Cuts are
/// at multiples of 1,024, so that a vectorised loop computes the same bits on a share as on the whole.
constexpr std::size_t share_start(std::size_t count, std::size_t member, std::size_t members) {
  constexpr std::size_t kGrain = 1024;
  return member == members ? count : count / kGrain * member / members * kGrain;
}

/// An output whose first dimension only the collective knows. The other dimensions are the input's.
struct Block {
  std::unique_ptr<std::byte[]> data;
  std::int64_t rows = 0;
};

struct Result {
  /// Allgather, alltoall and reducescatter: one for each tensor.
  std::vector<Block> blocks;
  /// Allgather and alltoall: the rows that came from each member, tensor after tensor.
  std::vector<std::int64_t> splits;
  /// Join: the global rank that joined last, and whether every member had `finished`.
  int last_joined = -1;
  bool all_finished = false;
};

/// Bytes that one rank sent to another.
struct Letter {
  int source = 0;
  std::unique_ptr<std::byte[]> data;
  std::size_t size = 0;
};

}  // namespace roundel
