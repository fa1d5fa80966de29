#include "runtime/signature.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <functional>

#include "base/digest.h"
#include "base/ranks.h"
#include "base/text.h"

namespace roundel::runtime {
namespace {

bool rows_may_differ(Kind kind) { return kind == Kind::kAllgather || kind == Kind::kAlltoall; }

// The shortest text that tells this number from every other.
std::string exact(double number) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.begin(), text.end(), number).ptr};
}

std::string shape_text(const Signature& signature, std::size_t position) {
  std::vector<std::string> lengths;
  for (const std::int64_t length : signature.tensors[position].shape) lengths.push_back(concat(length));
  if (rows_may_differ(signature.kind) && !lengths.empty()) lengths.front().assign(1, '*');
  return concat('[', join(lengths), ']');
}

using Property = std::function<std::string(const Signature&)>;

// "ranks 0, 2: a; rank 1: b", or empty if all have one value.
std::string contrast(const std::vector<Offer>& offers, const Property& property) {
  std::vector<std::pair<std::string, std::vector<int>>> camps;
  for (const Offer& offer : offers) {
    std::string value = property(offer.signature);
    auto camp = std::ranges::find_if(camps, [&](const auto& other) { return other.first == value; });
    if (camp == camps.end()) camp = camps.emplace(camp, std::move(value), std::vector<int>());
    camp->second.push_back(offer.rank);
  }
  if (camps.size() == 1) return {};
  std::vector<std::string> parts;
  parts.reserve(camps.size());
  for (const auto& [value, ranks] : camps) parts.push_back(concat(name_ranks(ranks), ": ", value));
  return join(parts, "; ");
}

}  // namespace

// A rank that has joined allocates and fills a tensor from this alone.
bool Layout::is_valid() const {
  if (static_cast<std::size_t>(dtype) >= kDTypeCount) return false;
  auto bytes = static_cast<std::int64_t>(size_of(dtype));
  return std::ranges::all_of(shape, [&](std::int64_t length) {
    return length >= 0 && !__builtin_mul_overflow(bytes, length, &bytes);
  });
}

Signature Signature::of(const Request& request, std::uint64_t number) {
  Signature signature{
      Key::of(request, number), request.kind,      {},           request.op,
      request.prescale,         request.postscale, request.root, static_cast<bool>(request.offload),
      request.finished,         request.divided};
  for (const Tensor& tensor : request.tensors) {
    Layout& layout = signature.tensors.emplace_back(Layout{tensor.dtype, tensor.shape});
    if (rows_may_differ(request.kind)) layout.shape.front() = 0;
  }
  return signature;
}

std::uint64_t digest_of(const Request& request, std::uint64_t number) {
  Digest digest;
  digest.add(request.name);
  digest.add(number ^ std::uint64_t{request.divided} << 40);
  digest.add(static_cast<std::uint64_t>(request.kind) | static_cast<std::uint64_t>(request.op) << 8 |
             static_cast<std::uint64_t>(static_cast<bool>(request.offload)) << 16 |
             static_cast<std::uint64_t>(request.root) << 32);
  digest.add(std::bit_cast<std::uint64_t>(request.prescale));
  digest.add(std::bit_cast<std::uint64_t>(request.postscale));
  for (const Tensor& tensor : request.tensors) {
    digest.add(static_cast<std::uint64_t>(tensor.dtype) | tensor.shape.size() << 8);
    for (std::size_t i = rows_may_differ(request.kind) ? 1 : 0; i < tensor.shape.size(); ++i) {
      digest.add(static_cast<std::uint64_t>(tensor.shape[i]));
    }
  }
  return digest.value();
}

std::string_view name_of(Kind kind) {
  constexpr std::array kNames{"allreduce",     "allgather", "broadcast", "alltoall",
                              "reducescatter", "barrier",   "join"};
  return kNames.at(static_cast<std::size_t>(kind));
}

std::string_view name_of(ReduceOp op) {
  constexpr std::array kNames{"Average", "Sum", "Adasum", "Min", "Max", "Product"};
  return kNames.at(static_cast<std::size_t>(op));
}

std::string label_of(Kind kind, std::string_view name) {
  return name.empty() ? std::string(name_of(kind)) : concat(name_of(kind), " \"", name, '"');
}

std::string describe_disagreement(const std::vector<Offer>& offers) {
  const Signature& first = offers.front().signature;
  const std::string kinds = contrast(offers, [](const Signature& s) { return std::string(name_of(s.kind)); });
  if (!kinds.empty()) return concat("ranks disagree on the next operation (", kinds, ')');

  std::vector<std::pair<std::string, Property>> properties{
      {"number of tensors", [](const Signature& s) { return concat(s.tensors.size()); }},
      {"op", [](const Signature& s) { return std::string(name_of(s.op)); }},
      {"root rank", [](const Signature& s) { return concat(s.root); }},
      {"number of sharded tensors", [](const Signature& s) { return concat(s.divided); }},
      {"prescale factor", [](const Signature& s) { return exact(s.prescale); }},
      {"postscale factor", [](const Signature& s) { return exact(s.postscale); }},
      {"device", [](const Signature& s) { return std::string(s.offloaded ? "GPU" : "CPU"); }},
  };
  for (std::size_t i = 0; i < first.tensors.size(); ++i) {
    const std::string which = first.tensors.size() == 1 ? "" : concat(" of tensor ", i);
    properties.emplace_back("dtype" + which, [i](const Signature& s) {
      return std::string(roundel::name_of(s.tensors[i].dtype));
    });
    properties.emplace_back("shape" + which, [i](const Signature& s) { return shape_text(s, i); });
  }
  for (const auto& [name, property] : properties) {
    if (const std::string values = contrast(offers, property); !values.empty()) {
      return concat("ranks disagree on the ", name, " in ", label_of(first.kind, first.key.name), " (",
                    values, ')');
    }
  }
  return {};
}

}  // namespace roundel::runtime
