#include "runtime/tree_sum.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <numeric>
#include <utility>

#include "base/refuse.h"
#include "collective/element.h"
#include "collective/reduction.h"

namespace roundel::runtime {
namespace {

// Up to this many bytes in all, one allgather of whole subtrees is quicker than two exchanges of slices.
constexpr std::size_t kWholeBytes = std::size_t{1} << 20;
constexpr std::size_t kWholeBytesOfPair = std::size_t{1} << 15;
constexpr const char* kName = "the virtual workers' sum";

/// The type in which a tensor is summed, and how many values of that it has.
std::pair<DType, std::int64_t> summed_as(const Tensor& tensor) {
  if (collective::is_whole(tensor.dtype)) refuse("a tree cannot sum ", roundel::name_of(tensor.dtype));
  const std::int64_t parts = collective::is_complex(tensor.dtype) ? 2 : 1;
  const bool is_double = tensor.dtype == DType::kFloat64 || tensor.dtype == DType::kComplex128;
  return {is_double ? DType::kFloat64 : DType::kFloat32,
          std::accumulate(tensor.shape.begin(), tensor.shape.end(), parts, std::multiplies<>())};
}

Result exchange(ProcessSet& set, Kind kind, ConstBytes data, std::vector<std::int64_t> splits = {}) {
  return set.run({.kind = kind,
                  .name = kName,
                  .tensors = {{DType::kUInt8, {std::ssize(data)}, data.data()}},
                  .splits = std::move(splits)});
}

class Reader {
 public:
  explicit Reader(Bytes data) : rest_(data) {}

  std::byte* take(std::size_t size) {
    if (size > rest_.size()) refuse("the members of a tree's sum have terms of different sizes");
    return std::exchange(rest_, rest_.subspan(size)).data();
  }
  std::int64_t word() { return collective::load<std::int64_t>(take(sizeof(std::int64_t)), 0); }

 private:
  Bytes rest_;
};

Reader all_of(Result& result) {
  return Reader({result.blocks[0].data.get(), static_cast<std::size_t>(result.blocks[0].rows)});
}

}  // namespace

std::pair<std::size_t, std::size_t> TreeSum::Term::slice(std::size_t part, std::size_t parts) const {
  const auto start = [&](std::size_t i) { return bytes() / size_of(dtype) * i / parts * size_of(dtype); };
  return {start(part), start(part + 1) - start(part)};
}

void TreeSum::absorb(Subtree& left, Subtree& right) {
  left.terms.resize(std::max(left.terms.size(), right.terms.size()));
  for (std::size_t i = 0; i < right.terms.size(); ++i) {
    Term& sum = left.terms[i];
    Term& term = right.terms[i];
    if (sum.count < 0) {
      std::swap(sum, term);
    } else if (term.count >= 0) {
      if (term.count != sum.count || term.dtype != sum.dtype) refuse("the terms of sum ", i, " differ");
      collective::combine_kernel(sum.dtype, ReduceOp::kSum)(sum.data, sum.data, term.data, sum.count, 1);
    }
  }
}

void TreeSum::grow(Forest& forest, Subtree next, Forest& spare) {
  while (!forest.empty() && next.index % 2 == 1 && forest.back().level == next.level &&
         forest.back().index == next.index - 1) {
    absorb(forest.back(), next);
    spare.push_back(std::exchange(next, std::move(forest.back())));
    forest.pop_back();
    next.level += 1;
    next.index /= 2;
  }
  forest.push_back(std::move(next));
}

TreeSum::Subtree TreeSum::fold(Forest parts) {
  Forest forest;
  Forest spare;
  for (Subtree& part : parts) grow(forest, std::move(part), spare);
  // Unless the leaves are a power of two, the last nodes lack their right halves.
  for (; forest.size() > 1; forest.pop_back()) absorb(forest[forest.size() - 2], forest.back());
  return forest.empty() ? Subtree{} : std::move(forest.front());
}

void TreeSum::clear() {
  std::ranges::move(own_, std::back_inserter(spare_));
  own_.clear();
  totals_.clear();
}

void TreeSum::add(std::int64_t leaf, std::span<const Tensor> terms, double weight) {
  if (!own_.empty() && leaf != (own_.back().index + 1) << own_.back().level) {
    refuse("leaf ", leaf, " does not follow the last one");
  }
  Subtree next{.index = leaf};
  if (!spare_.empty()) {
    next.terms = std::move(spare_.back().terms);
    spare_.pop_back();
  }
  next.terms.resize(std::max(next.terms.size(), terms.size()));
  for (std::size_t i = 0; i < next.terms.size(); ++i) {
    Term& term = next.terms[i];
    term.count = -1;
    if (i >= terms.size() || terms[i].input == nullptr) continue;
    std::tie(term.dtype, term.count) = summed_as(terms[i]);
    term.data = term.memory.reserve(term.bytes());
    const auto* values = static_cast<const std::byte*>(terms[i].input);
    if (collective::is_half(terms[i].dtype)) {
      collective::widen_kernel(terms[i].dtype)(term.data, values, term.count);
      values = term.data;
    }
    collective::scale(term.dtype, term.data, values, term.count, weight);
  }
  grow(own_, std::move(next), spare_);
}

// Words that describe the subtrees, the note, and the terms if they are small.
std::span<std::byte> TreeSum::message(std::string_view note, std::size_t members) {
  std::vector<std::int64_t> words{std::ssize(note), 0, std::ssize(own_)};
  std::size_t bytes = 0;
  for (const Subtree& subtree : own_) {
    words.insert(words.end(), {subtree.level, subtree.index, std::ssize(subtree.terms)});
    for (const Term& term : subtree.terms) {
      words.insert(words.end(), {term.dtype == DType::kFloat64 ? 1 : 0, term.count});
      bytes += term.bytes();
    }
  }
  const bool is_whole =
      bytes * members <= (members == 2 && own_.size() == 1 ? kWholeBytesOfPair : kWholeBytes);
  words[1] = is_whole ? 1 : 0;
  std::byte* const start =
      outgoing_.reserve(std::span(words).size_bytes() + note.size() + (is_whole ? bytes : 0));
  std::byte* end = start;
  const auto append = [&](const void* data, std::size_t size) {
    copy_bytes(std::exchange(end, end + size), data, size);
  };
  append(words.data(), std::span(words).size_bytes());
  append(note.data(), note.size());
  for (const Subtree& subtree : is_whole ? std::span(own_) : std::span<Subtree>()) {
    for (const Term& term : subtree.terms) append(term.data, term.bytes());
  }
  return {start, end};
}

std::vector<std::string> TreeSum::finish(ProcessSet& set, std::string_view note) {
  std::vector<Forest> members(set.ranks().size());
  std::vector<std::string> notes;
  Result result = exchange(set, Kind::kAllgather, message(note, members.size()));
  Reader reader = all_of(result);
  bool are_whole = true;
  for (Forest& forest : members) {
    const auto note_size = static_cast<std::size_t>(reader.word());
    const bool is_whole = reader.word() != 0;
    for (std::int64_t left = reader.word(); left > 0; --left) {
      Subtree& subtree = forest.emplace_back(Subtree{.level = reader.word(), .index = reader.word()});
      for (std::int64_t terms = reader.word(); terms > 0; --terms) {
        subtree.terms.push_back({reader.word() != 0 ? DType::kFloat64 : DType::kFloat32, reader.word()});
      }
    }
    notes.emplace_back(reinterpret_cast<const char*>(reader.take(note_size)), note_size);
    for (Subtree& subtree : is_whole ? std::span(forest) : std::span<Subtree>()) {
      for (Term& term : subtree.terms) term.data = reader.take(term.bytes());
    }
    are_whole = are_whole && is_whole;
  }
  totals_.clear();
  if (!are_whole) {
    if (!finish_as_pair(set, members)) finish_in_slices(set, std::move(members));
    return notes;
  }
  Forest parts;
  for (Forest& forest : members) std::ranges::move(forest, std::back_inserter(parts));
  totals_.push_back(fold(std::move(parts)));
  received_ = std::move(result.blocks[0]);
  return notes;
}

// Two values have one sum in either order, so an allreduce in place gives the tree's bits.
bool TreeSum::finish_as_pair(ProcessSet& set, const std::vector<Forest>& members) {
  const auto are_alike = [](const Term& a, const Term& b) {
    return a.count == b.count && (a.count < 0 || a.dtype == b.dtype);
  };
  if (members.size() != 2 || members[0].size() != 1 || members[1].size() != 1 ||
      !std::ranges::equal(members[0][0].terms, members[1][0].terms, are_alike)) {
    return false;
  }
  Request request{.kind = Kind::kAllreduce, .name = kName, .op = ReduceOp::kSum};
  Subtree total;
  for (const Term& term : own_[0].terms) {
    total.terms.push_back({term.dtype, term.count, term.data});
    if (term.count > 0) request.tensors.push_back({term.dtype, {term.count}, term.data, term.data});
  }
  set.run(request);
  totals_.push_back(std::move(total));
  return true;
}

void TreeSum::finish_in_slices(ProcessSet& set, std::vector<Forest> members) {
  const std::size_t size = members.size();
  std::size_t bytes = 0;
  std::vector<Term> whole;  // Only the sizes.
  for (const Forest& forest : members) {
    for (const Subtree& subtree : forest) {
      whole.resize(std::max(whole.size(), subtree.terms.size()));
      for (std::size_t i = 0; i < subtree.terms.size(); ++i) {
        const Term& term = subtree.terms[i];
        if (term.count >= 0) whole[i] = {term.dtype, term.count};
        bytes += &forest == &members[set.index()] ? term.bytes() : 0;
      }
    }
  }
  for (const Term& term : whole) bytes += term.slice(set.index(), size).second;
  const auto point = [&](Term& term, std::size_t part, Reader& reader) {
    if (term.count < 0) return;
    term.count = static_cast<std::int64_t>(term.slice(part, size).second / size_of(term.dtype));
    term.data = reader.take(term.bytes());
  };

  std::byte* const start = outgoing_.reserve(bytes);
  std::byte* end = start;
  std::vector<std::int64_t> splits;
  for (std::size_t part = 0; part < size; ++part) {
    const std::byte* const before = end;
    for (const Subtree& subtree : own_) {
      for (const Term& term : subtree.terms) {
        const auto [offset, length] = term.slice(part, size);
        if (length != 0) copy_bytes(std::exchange(end, end + length), term.data + offset, length);
      }
    }
    splits.push_back(end - before);
  }
  Result slices = exchange(set, Kind::kAlltoall, {start, end}, std::move(splits));
  Reader reader = all_of(slices);
  Forest parts;
  for (Forest& forest : members) std::ranges::move(forest, std::back_inserter(parts));
  for (Subtree& subtree : parts) {
    for (Term& term : subtree.terms) point(term, set.index(), reader);
  }

  end = start;
  const Subtree finished = fold(std::move(parts));
  for (const Term& term : finished.terms) {
    copy_bytes(std::exchange(end, end + term.bytes()), term.data, term.bytes());
  }
  Result sums = exchange(set, Kind::kAllgather, {start, end});
  reader = all_of(sums);
  for (std::size_t part = 0; part < size; ++part) {
    Subtree& total = totals_.emplace_back();
    for (const Term& term : whole)
      point(total.terms.emplace_back(Term{term.dtype, term.count}), part, reader);
  }
  received_ = std::move(sums.blocks[0]);
}

std::vector<bool> TreeSum::present() const {
  std::vector<bool> flags;
  if (!totals_.empty()) {
    for (const Term& term : totals_.front().terms) flags.push_back(term.count >= 0);
  }
  return flags;
}

void TreeSum::read(std::size_t sum, const Tensor& tensor, double factor) {
  const auto [dtype, count] = summed_as(tensor);
  std::int64_t found = 0;
  for (const Subtree& total : totals_) found += total.terms.at(sum).count;
  if (totals_.empty() || found != count || totals_.front().terms[sum].dtype != dtype) {
    refuse("sum ", sum, " does not fit its tensor");
  }
  auto* to = static_cast<std::byte*>(tensor.output);
  for (const Subtree& total : totals_) {
    const Term& term = total.terms[sum];
    if (collective::is_half(tensor.dtype)) {
      std::byte* const wide = outgoing_.reserve(term.bytes());
      collective::scale(dtype, wide, term.data, term.count, factor);
      collective::narrow_kernel(tensor.dtype)(std::exchange(to, to + term.bytes() / 2), wide, term.count);
    } else {
      collective::scale(dtype, std::exchange(to, to + term.bytes()), term.data, term.count, factor);
    }
  }
}

}  // namespace roundel::runtime
