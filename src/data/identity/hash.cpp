#include "data/identity/hash.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <utility>

#include "base/refuse.h"
#include "data/cast.h"

namespace roundel::data {
namespace {

static_assert(XXH_VERSION_NUMBER >= 800, "XXH3 gave other hashes before xxHash 0.8");
static_assert(std::endian::native == std::endian::little && sizeof(Copy) == 24);

using Word = std::uint64_t;

constexpr Word kNull = Word{0x7ff8} << 48;
constexpr Word kInteger = Word{0x7ff9} << 48;
constexpr Word kTime = Word{0x7ffa} << 48;
constexpr Word kBytes = Word{0x7ffb} << 48;
constexpr Word kList = Word{0x7ffc} << 48;
constexpr Word kZeros = Word{0x7ffd} << 48;

constexpr std::size_t kMaxWords = 3;  // Of one value.
constexpr std::int64_t kSecond = 1'000'000'000;
// Columns are written into this many words of rows at a time, which stay in the first-level cache.
constexpr std::size_t kTileWords = 4096;
constexpr std::size_t kMinTileRows = 16;

Hash hash_of(const void* bytes, std::size_t size) {
  const XXH128_hash_t hash = XXH3_128bits(bytes, size);
  return {hash.low64, hash.high64};
}

Hash hash_of(const Word* begin, const Word* end) {
  return hash_of(begin, static_cast<std::size_t>(end - begin) * sizeof(Word));
}

// Each function that writes words returns their end.

Word* write_digest(Word tag, std::int64_t length, Hash hash, Word* to) {
  *to++ = tag | static_cast<Word>(length);
  *to++ = hash.low;
  *to++ = hash.high;
  return to;
}

Word* write_null(Word* to) {
  *to = kNull;
  return to + 1;
}

template <typename T>
Word* write_number(T value, Word* to) {
  if constexpr (std::is_floating_point_v<T>) {
    // Adding zero turns -0 into 0.
    *to = std::isnan(value) ? kNull : std::bit_cast<Word>(static_cast<double>(value) + 0.0);
  } else {
    if constexpr (sizeof(T) == sizeof(Word)) {
      const bool negative = std::cmp_less(value, 0);
      const Word magnitude = negative ? -static_cast<Word>(value) : static_cast<Word>(value);
      if (magnitude >> 53 != 0 && magnitude >> std::countr_zero(magnitude) >> 53 != 0) {
        *to++ = kInteger | Word{negative};
        *to++ = magnitude;
        return to;
      }
    }
    *to = std::bit_cast<Word>(static_cast<double>(value));
  }
  return to + 1;
}

Word* write_time(std::int64_t ticks, std::int64_t tick, Word* to) {
  std::int64_t nanoseconds = 0;
  if (tick >= kSecond) {
    ticks *= tick / kSecond;  // Days have 32 bits, so this cannot overflow.
  } else {
    const std::int64_t per_second = kSecond / tick;
    const std::int64_t rest = ticks % per_second;
    nanoseconds = rest * tick + (rest < 0 ? kSecond : 0);
    ticks = ticks / per_second - (rest < 0 ? 1 : 0);
  }
  *to++ = kTime | static_cast<Word>(nanoseconds);
  *to++ = static_cast<Word>(ticks);
  return to;
}

/// The words of a list's items, in which each run of zeros is one.
class Items {
 public:
  Items(std::vector<Word>& words, std::size_t most_words) {
    if (words.size() < most_words) words.resize(most_words);
    begin_ = end_ = words.data();
  }

  Word* end() const { return end_; }

  /// Takes in the item that has been written at `end()`. Without a branch, as zeros come unpredictably.
  void add(Word* item_end) {
    const Word first = *end_;
    const Word zero = -Word{first == 0};
    const Word goes_on = zero & Word{zeros_ != 0};
    zeros_ = (zeros_ + 1) & zero;
    *(end_ - goes_on) = first | ((kZeros | zeros_) & zero);
    end_ = item_end - goes_on;
  }

  void add_zeros(std::int64_t count) {
    if (count == 0) return;
    if (zeros_ == 0) ++end_;
    zeros_ += static_cast<Word>(count);
    end_[-1] = kZeros | zeros_;
  }

  Word* finish(std::int64_t length, Word* to) const {
    return write_digest(kList, length, hash_of(begin_, end_), to);
  }

 private:
  Word* begin_;
  Word* end_;
  Word zeros_ = 0;  // The length of the run that the words end in.
};

/// Room for a list's words at each depth, which all columns share.
using Scratch = std::vector<std::vector<Word>>;

/// Writes the words of a column whose innermost values are of type T.
template <typename T>
class Writer {
 public:
  Writer(const HashedColumn& hashed, Scratch& scratch)
      : column_(hashed.column), tensor_(hashed.tensor), scratch_(scratch) {}

  /// Adds to each of `rows`, whose words so far end at `ends`.
  void operator()(Range rows, Word** ends) const {
    const auto each = [&](const auto& write) {
      for (std::int64_t row = rows.begin; row < rows.end; ++row, ++ends) *ends = write(row, *ends);
    };
    if (column_.vectors) {
      each([&](std::int64_t row, Word* to) { return write_vector(row, to); });
    } else if (column_.levels.empty()) {
      each(value_writer());
    } else {
      each([&](std::int64_t row, Word* to) { return write_list(0, row, to); });
    }
  }

 private:
  /// It holds copies, which the compiler knows that writing a word cannot change.
  auto value_writer() const {
    return [values = column_.values](std::int64_t index, Word* to) {
      if (values.validity.is_null(index)) return write_null(to);
      const auto value = read_value<T>(values.data, values.offset + index);
      if constexpr (std::is_same_v<T, std::int32_t> || std::is_same_v<T, std::int64_t>) {
        if (values.tick != 0) return write_time(value, values.tick, to);
      }
      return write_number(value, to);
    };
  }

  Word* write_values(std::size_t depth, Range range, Word* to) const {
    const std::size_t each = sizeof(T) == sizeof(Word) || column_.values.tick != 0 ? 2 : 1;
    Items items(scratch_[depth], each * static_cast<std::size_t>(range.size()));
    const auto write = value_writer();
    for (std::int64_t i = range.begin; i < range.end; ++i) items.add(write(i, items.end()));
    return items.finish(range.size(), to);
  }

  template <typename Write>
  Word* write_lists(std::size_t depth, std::int64_t count, const Write& write, Word* to) const {
    Items items(scratch_[depth], kMaxWords * static_cast<std::size_t>(count));
    for (std::int64_t i = 0; i < count; ++i) items.add(write(i, items.end()));
    return items.finish(count, to);
  }

  Word* write_list(std::size_t depth, std::int64_t index, Word* to) const {
    const Level& level = column_.levels[depth];
    if (level.validity.is_null(index)) return write_null(to);
    const Range range = level.items(index);
    if (depth + 1 < column_.levels.size()) {
      const auto write = [&](std::int64_t i, Word* at) { return write_list(depth + 1, range.begin + i, at); };
      return write_lists(depth, range.size(), write, to);
    }
    if (!column_.holds_strings) return write_tensor(depth, 0, range, to);
    const auto* bytes = static_cast<const std::byte*>(column_.values.data);
    const auto size = static_cast<std::size_t>(range.size());
    return write_digest(kBytes, range.size(), hash_of(size == 0 ? bytes : bytes + range.begin, size), to);
  }

  /// A tensor is written as the nested lists that it stands for.
  Word* write_tensor(std::size_t depth, std::size_t axis, Range range, Word* to) const {
    if (axis + 1 >= tensor_.size()) return write_values(depth, range, to);
    const std::int64_t count = tensor_[axis];
    const std::int64_t step = count > 0 ? range.size() / count : 0;
    if (count < 0 || step * count != range.size()) refuse("a tensor's values do not fill its shape");
    const auto write = [&](std::int64_t i, Word* at) {
      return write_tensor(depth + 1, axis + 1, {range.begin + i * step, range.begin + (i + 1) * step}, at);
    };
    return write_lists(depth, count, write, to);
  }

  /// A sparse vector is written as its dense list, in time that follows the values that it stores.
  Word* write_vector(std::int64_t row, Word* to) const {
    const Vectors& vectors = *column_.vectors;
    if (vectors.validity.is_null(row)) return write_null(to);
    const Range values = column_.levels[0].items(row);
    if (!vectors.is_sparse(row)) return write_values(0, values, to);

    places_.clear();
    std::int64_t at = vectors.index_lists.start(row);
    for (std::int64_t i = values.begin; i < values.end; ++i) places_.emplace_back(vectors.index(at++), i);
    if (!std::ranges::is_sorted(places_)) std::ranges::sort(places_);

    Items items(scratch_[0], kMaxWords * (places_.size() + 1));
    const auto write = value_writer();
    std::int64_t written = 0;
    for (std::size_t i = 0; i < places_.size(); ++i) {
      const auto [place, value] = places_[i];
      if (i + 1 < places_.size() && places_[i + 1].first == place) continue;  // As in a batch, the last wins.
      items.add_zeros(place - written);
      items.add(write(value, items.end()));
      written = place + 1;
    }
    items.add_zeros(vectors.sparse_size(row) - written);
    return items.finish(vectors.sparse_size(row), to);
  }

  const Column& column_;
  const std::vector<std::int64_t>& tensor_;
  Scratch& scratch_;
  mutable std::vector<std::pair<std::int64_t, std::int64_t>> places_;
};

}  // namespace

Hash hash_rows(std::span<const HashedColumn> columns, std::span<Copy> rows) {
  Scratch scratch;
  std::vector<std::function<void(Range, Word**)>> writers;
  for (const HashedColumn& hashed : columns) {
    if (hashed.column.rows != std::ssize(rows)) refuse("the columns differ in length");
    scratch.resize(std::max(scratch.size(), hashed.column.levels.size() + hashed.tensor.size()));
    with_type(hashed.column.values.dtype,
              [&]<typename T>(T) { writers.emplace_back(Writer<T>(hashed, scratch)); });
  }

  const std::size_t stride = kMaxWords * columns.size() + 1;
  const std::size_t tile_rows = std::min(std::max(kTileWords / stride, kMinTileRows), rows.size());
  std::vector<Word> tile(tile_rows * stride);
  std::vector<Word*> ends(tile_rows);
  __uint128_t sum = 0;
  for (std::size_t first = 0; first < rows.size(); first += tile_rows) {
    const std::size_t count = std::min(tile_rows, rows.size() - first);
    for (std::size_t i = 0; i < count; ++i) ends[i] = &tile[i * stride];
    const Range range{static_cast<std::int64_t>(first), static_cast<std::int64_t>(first + count)};
    for (const auto& write : writers) write(range, ends.data());
    for (std::size_t i = 0; i < count; ++i) {
      const Hash hash = hash_of(&tile[i * stride], ends[i]);
      rows[first + i] = {hash, 1};
      sum += (static_cast<__uint128_t>(hash.high) << 64) | hash.low;
    }
  }
  return {static_cast<Word>(sum), static_cast<Word>(sum >> 64)};
}

void draw_lots(std::span<const Copy> copies, std::uint64_t seed, std::span<std::uint64_t> lots) {
  if (lots.size() != copies.size()) refuse("each copy needs one lot");
  for (std::size_t i = 0; i < copies.size(); ++i)
    lots[i] = XXH3_64bits_withSeed(&copies[i], sizeof(Copy), seed);
}

}  // namespace roundel::data
