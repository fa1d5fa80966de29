// The collectives of one process set, on flat memory. One thread uses a communicator at a time.
//
// A round starts with begin() and may hold several calls, the same on every member. The first of them checks
// the digests: if it returns false, no output has been touched and the round is over for everybody.
#pragma once

#include "collective/opening.h"
#include "collective/plan.h"

namespace roundel::collective {

class Communicator {
 public:
  Communicator(Fabric& fabric, Topology topology)
      : fabric_(fabric), topology_(std::move(topology)), opening_(fabric, topology_) {}

  int size() const { return topology_.size(); }
  int me() const { return topology_.me; }

  /// A member that is not `willing` makes the round fail, as a differing digest does.
  void begin(std::uint64_t digest, bool willing = true);
  /// Checks the digests, unless an earlier call in this round has. It is also a barrier.
  [[nodiscard]] bool agree();
  bool agreed() const { return agreed_; }
  /// After agree(): the rest of the round is encrypted, whatever the options say.
  void keep_private() { fabric_.set_private(true); }

  [[nodiscard]] bool allreduce(const Reduction& reduction, const std::byte* input, std::byte* output,
                               std::size_t count);

  /// These need agree() first. All but the reductions count in bytes.
  void reduce_scatter(const Reduction& reduction, const std::byte* input, std::byte* output,
                      const Bounds& bounds);
  /// The result takes the place of this member's block, and the other blocks are spoilt.
  void reduce_scatter_in_place(const Reduction& reduction, std::byte* data, const Bounds& bounds);
  void allgather(const std::byte* input, std::byte* output, const Bounds& bounds);
  void broadcast(std::byte* data, std::size_t size, int root);
  void alltoall(const std::byte* input, const Bounds& sent, std::byte* output, const Bounds& received);
  /// An alltoall of one number for each member, in logarithmic steps and with as few links.
  std::vector<std::int64_t> transpose(std::span<const std::int64_t> numbers);
  /// Sends `mine` to `peer`, and fills `theirs` with what it sends.
  void swap(int peer, ConstBytes mine, Bytes theirs);

 private:
  struct Buffers {
    const std::byte* input = nullptr;
    std::byte* partial = nullptr;
    std::byte* output = nullptr;
    std::size_t output_offset = 0;  // The element that stands first in `output`.
  };

  bool is_pair_with_trays();
  void execute(const Plan& plan, const Buffers& buffers, const Reduction* reduction = nullptr);

  Fabric& fabric_;
  Topology topology_;
  Opening opening_;
  Scratch partial_;
  std::uint64_t digest_ = 0;
  bool willing_ = true;
  bool agreed_ = false;
};

}  // namespace roundel::collective
