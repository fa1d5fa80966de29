#include "runtime/validate.h"

#include <algorithm>
#include <bit>
#include <span>

#include "base/ranks.h"
#include "base/refuse.h"
#include "base/text.h"
#include "runtime/signature.h"

namespace roundel::runtime {
namespace {

void validate_reduction(const Request& request, std::size_t members) {
  if (request.op > ReduceOp::kProduct) refuse("unknown op ", static_cast<int>(request.op));
  const bool adasum = request.op == ReduceOp::kAdasum;
  if (adasum && request.kind != Kind::kAllreduce) refuse("Adasum works only in allreduce");
  if (adasum && !std::has_single_bit(members)) refuse("Adasum needs a power of two of ranks, not ", members);
  for (const Tensor& tensor : request.tensors) {
    const bool complex = tensor.dtype >= DType::kComplex64;
    const bool ordered = request.op == ReduceOp::kMin || request.op == ReduceOp::kMax;
    if ((adasum && (complex || tensor.dtype < DType::kFloat16)) || (ordered && complex)) {
      refuse(name_of(request.op), " is not defined for ", roundel::name_of(tensor.dtype));
    }
  }
}

void validate_division(const Request& request) {
  const bool sums = request.kind == Kind::kAllreduce && request.op != ReduceOp::kAdasum;
  if (!sums && request.kind != Kind::kBroadcast) refuse("only an allreduce or a broadcast can be divided");
  if (request.divided > request.tensors.size()) refuse("more tensors are divided than there are");
  for (const Tensor& tensor : std::span(request.tensors).first(request.divided)) {
    if (tensor.dtype < DType::kFloat16)
      refuse("a tensor of ", roundel::name_of(tensor.dtype), " cannot be divided");
  }
}

void validate_splits(Request& request, std::int64_t members) {
  if (request.tensors.size() != 1) refuse("alltoall takes one tensor, not ", request.tensors.size());
  const std::int64_t rows = request.tensors.front().shape.front();
  if (request.splits.empty()) {
    if (rows % members != 0) {
      refuse("alltoall without splits needs a first dimension that ", members, " ranks divide, not ", rows);
    }
    request.splits.assign(members, rows / members);
  }
  if (std::ssize(request.splits) != members) {
    refuse("splits has ", request.splits.size(), " entries, but the process set has ", members, " ranks");
  }
  std::int64_t left = rows;
  for (const std::int64_t split : request.splits) {
    if (split < 0) refuse("splits has a negative entry: ", split);
    if (split > left) refuse("splits [", join(request.splits), "] add up to more than the ", rows, " rows");
    left -= split;
  }
}

}  // namespace

void require_member(const char* role, int rank, const std::vector<int>& ranks) {
  if (!std::ranges::binary_search(ranks, rank)) {
    refuse(role, ' ', rank, " is not in the process set, which has ", name_ranks(ranks));
  }
}

void validate(Request& request, const std::vector<int>& ranks) {
  const Kind kind = request.kind;
  if (kind > Kind::kJoin) refuse("unknown kind of request ", static_cast<int>(kind));
  const bool by_rows = kind == Kind::kAllgather || kind == Kind::kAlltoall || kind == Kind::kReducescatter;
  for (const Tensor& tensor : request.tensors) {
    if (by_rows && tensor.shape.empty()) refuse(name_of(kind), " needs a tensor with at least one dimension");
    if (std::ranges::any_of(tensor.shape, [](std::int64_t length) { return length < 0; })) {
      refuse("a shape has a negative length: [", join(tensor.shape), ']');
    }
    const bool needs_memory = !request.offload && std::ranges::count(tensor.shape, 0) == 0;
    if (needs_memory && (tensor.input == nullptr || (!by_rows && tensor.output == nullptr))) {
      refuse("a tensor of ", name_of(kind), " has no memory");
    }
  }
  if (kind == Kind::kAllreduce || kind == Kind::kReducescatter) validate_reduction(request, ranks.size());
  if (kind == Kind::kBroadcast) require_member("root rank", request.root, ranks);
  if (request.divided != 0) validate_division(request);
  if (kind == Kind::kAlltoall) validate_splits(request, std::ssize(ranks));
}

}  // namespace roundel::runtime
