// Knowing a row by its values. Checkpoints record these hashes, so they must stay the same on every platform
// and in every release.
//
// A row's hash is XXH3-128 of its values, each written as little-endian words of 64 bits. A word with a tag
// has it in the top 16 bits, which makes it a NaN, and so never a number:
//
//   a number that float64 holds   that float64; -0 is 0
//   any other integer             0x7ff9 and 1 if it is negative; its magnitude
//   a time or a duration          0x7ffa and the nanoseconds in its second; the seconds, rounded down
//   text or bytes                 0x7ffb and the length; the hash of the bytes
//   a list, tensor or vector      0x7ffc and the length; the hash of its items' words
//   a run of zeros in a list      0x7ffd and its length
//   null or NaN                   0x7ff8
//
// A hash is two words, the low one first.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "data/column.h"

namespace roundel::data {

struct Hash {
  std::uint64_t low = 0;
  std::uint64_t high = 0;

  bool operator==(const Hash&) const = default;
};

/// A row's hash, with a number that says how many copies of the row are meant, or which.
struct Copy {
  Hash hash;
  std::uint64_t number = 0;
};

struct HashedColumn {
  Column column;
  std::vector<std::int64_t> tensor;  // The shape of each innermost list, if it has several dimensions.
};

/// Fills `rows` with each row's hash and the number 1. Returns the sum of the hashes, modulo 2^128.
Hash hash_rows(std::span<const HashedColumn> columns, std::span<Copy> rows);

/// For each copy, XXH3-64 of its three words under `seed`.
void draw_lots(std::span<const Copy> copies, std::uint64_t seed, std::span<std::uint64_t> lots);

}  // namespace roundel::data
