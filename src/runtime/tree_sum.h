// Sums over numbered leaves, in one binary tree, so that their bits do not depend on which member has a leaf.
//
// A node adds its two halves, and its leaves begin at a multiple of their count. Each member has a
// consecutive range of leaves, in the members' order, and sums the whole subtrees within it. Small sums are
// then finished by everybody. Large ones are cut into slices, each of which one member finishes.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/bytes.h"
#include "roundel/group.h"

namespace roundel::runtime {

class TreeSum {
 public:
  TreeSum() = default;
  TreeSum(const TreeSum&) = delete;
  TreeSum& operator=(const TreeSum&) = delete;

  /// Forgets all leaves, and keeps their memory.
  void clear();

  /// Adds the next leaf's term to each sum, times `weight`. A tensor with no input, or none, adds nothing.
  /// Half types are summed as float32.
  void add(std::int64_t leaf, std::span<const Tensor> terms, double weight);

  /// Completes the sums over all members, and returns each one's note. Collective.
  std::vector<std::string> finish(ProcessSet& set, std::string_view note);

  /// After finish(): whether any leaf had a term of each sum.
  std::vector<bool> present() const;
  /// Writes a sum that is present, times `factor`, to the tensor's output.
  void read(std::size_t sum, const Tensor& tensor, double factor);

 private:
  struct Term {
    DType dtype = DType::kFloat32;  // Or kFloat64.
    std::int64_t count = -1;        // Negative if it is absent.
    std::byte* data = nullptr;      // In `memory`, or in a block that has been received.
    Scratch memory;

    std::size_t bytes() const { return count < 0 ? 0 : count * size_of(dtype); }
    /// The offset and the size in bytes of one of `parts` slices.
    std::pair<std::size_t, std::size_t> slice(std::size_t part, std::size_t parts) const;
  };
  struct Subtree {
    std::int64_t level = 0;  // It covers 2^level leaves.
    std::int64_t index = 0;  // Among those of its level.
    std::vector<Term> terms;
  };
  using Forest = std::vector<Subtree>;

  static void absorb(Subtree& left, Subtree& right);
  static void grow(Forest& forest, Subtree next, Forest& spare);
  static Subtree fold(Forest parts);

  std::span<std::byte> message(std::string_view note, std::size_t members);
  bool finish_as_pair(ProcessSet& set, const std::vector<Forest>& members);
  void finish_in_slices(ProcessSet& set, std::vector<Forest> members);

  Forest own_;
  Forest spare_;
  Forest totals_;  // The slices of the sums, in order.
  Scratch outgoing_;
  Block received_;
};

}  // namespace roundel::runtime
