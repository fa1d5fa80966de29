#include "runtime/executor.h"

#include <algorithm>
#include <numeric>

#include "collective/adasum.h"
#include "collective/whole_average.h"
#include "runtime/callers.h"

namespace roundel::runtime {
namespace {

using collective::Bounds;
using collective::Reduction;

// Below this many bytes, copying a tensor in with its neighbours costs less than giving it steps of its own.
constexpr std::size_t kSmallTensor = std::size_t{32} << 10;
// Small tensors travel in packs of about this many bytes, which stay in the cache.
constexpr std::size_t kPack = std::size_t{256} << 10;

std::size_t product(std::span<const std::int64_t> lengths) {
  return std::accumulate(lengths.begin(), lengths.end(), std::int64_t{1}, std::multiplies<>());
}

std::size_t count_of(const Tensor& tensor) { return product(tensor.shape); }
std::size_t bytes_in(const Tensor& tensor) { return count_of(tensor) * size_of(tensor.dtype); }
std::size_t row_length(const Tensor& tensor) { return product(std::span(tensor.shape).subspan(1)); }
std::size_t row_bytes(const Tensor& tensor) { return row_length(tensor) * size_of(tensor.dtype); }
const std::byte* input_of(const Tensor& tensor) { return static_cast<const std::byte*>(tensor.input); }
std::byte* output_of(const Tensor& tensor) { return static_cast<std::byte*>(tensor.output); }
double input_factor(const Request& request) { return request.prescale * request.weight; }

std::byte* raw(std::vector<std::int64_t>& numbers) { return reinterpret_cast<std::byte*>(numbers.data()); }
Reduction int64_sum() { return {DType::kInt64, ReduceOp::kSum}; }

Bounds bounds_of(std::span<const std::int64_t> rows, std::size_t unit) {
  Bounds bounds{0};
  for (const std::int64_t count : rows) bounds.push_back(bounds.back() + count * unit);
  return bounds;
}

Bounds shares_of(const Tensor& tensor, std::size_t members, std::size_t unit) {
  Bounds bounds(members + 1);
  for (std::size_t i = 0; i <= members; ++i) bounds[i] = share_start(count_of(tensor), i, members) * unit;
  return bounds;
}

std::byte* add_block(Result& result, const Tensor& like, std::size_t rows) {
  result.blocks.push_back(
      {std::make_unique_for_overwrite<std::byte[]>(rows * row_bytes(like)), static_cast<std::int64_t>(rows)});
  return result.blocks.back().data.get();
}

std::size_t total(std::span<const std::int64_t> rows) {
  return std::accumulate(rows.begin(), rows.end(), std::int64_t{0});
}

}  // namespace

bool Executor::run(Request& request, std::uint64_t digest, bool all_present, Result& result) {
  communicator_.begin(digest, request.kind != Kind::kJoin);
  const bool plain_allreduce = request.kind == Kind::kAllreduce && request.op != ReduceOp::kAdasum;
  if (plain_allreduce && !request.offload) return allreduce(request);

  if (!count_rows(request, result) || !communicator_.agree()) return false;
  if (request.offload) {
    const OffloadScope scope;
    if (request.offload(request.tensors, all_present, result.splits)) return true;
  }
  if (plain_allreduce) return allreduce(request);
  if (std::ranges::count(request.tensors, DType::kUInt8, &Tensor::dtype) != 0) communicator_.keep_private();
  switch (request.kind) {
    case Kind::kAllreduce:
      adasum(request);
      break;
    case Kind::kAllgather:
      allgather(request, result);
      break;
    case Kind::kBroadcast:
      broadcast(request);
      break;
    case Kind::kAlltoall:
      alltoall(request, result);
      break;
    case Kind::kReducescatter:
      reducescatter(request, result);
      break;
    case Kind::kBarrier:
    case Kind::kJoin:
      break;
  }
  return true;
}

bool Executor::count_rows(const Request& request, Result& result) {
  if (request.kind == Kind::kAlltoall) {
    if (!communicator_.agree()) return false;
    result.splits = communicator_.transpose(request.splits);
  } else if (request.kind == Kind::kAllgather) {
    // Each member fills its own cells of a table of zeros. The table's sum rides in the opening.
    std::vector<std::int64_t> table(request.tensors.size() * ranks_.size());
    for (std::size_t i = 0; i < request.tensors.size(); ++i) {
      table[i * ranks_.size() + communicator_.me()] = request.tensors[i].shape.front();
    }
    if (!communicator_.allreduce(int64_sum(), raw(table), raw(table), table.size())) return false;
    result.splits = std::move(table);
  }
  return true;
}

bool Executor::allreduce(const Request& request) {
  const double factor = input_factor(request);
  small_.clear();
  for (const Tensor& tensor : std::span(request.tensors).first(request.divided)) {
    if (!communicator_.agree()) return false;
    reduce_share(request, tensor);
  }
  for (const Tensor& tensor : std::span(request.tensors).subspan(request.divided)) {
    if (collective::averages_whole_numbers(tensor.dtype, request.op)) {
      if (!allreduce_whole(request, tensor)) return false;
      continue;
    }
    // The choice may not depend on `factor`, whose weight differs between members.
    if (request.tensors.size() > 1 && bytes_in(tensor) < kSmallTensor) {
      small_.push_back(&tensor);
      continue;
    }
    // Until the members are known to agree, an input that is also the output must survive. A large one
    // waits for that, which costs it little, and a small one is scaled into a copy.
    if (bytes_in(tensor) > kPack && !communicator_.agree()) return false;
    const std::byte* input = input_of(tensor);
    if (factor != 1) {
      std::byte* const scaled = tensor.input == tensor.output && !communicator_.agreed()
                                    ? packed_.reserve(bytes_in(tensor))
                                    : output_of(tensor);
      collective::scale(tensor.dtype, scaled, input, count_of(tensor), factor);
      input = scaled;
    }
    const Reduction reduction(tensor.dtype, request.op, communicator_.size(), request.postscale);
    if (!communicator_.allreduce(reduction, input, output_of(tensor), count_of(tensor))) return false;
  }

  // Addresses ascend with positions, so every member gets the same order.
  std::ranges::sort(small_, {}, [](const Tensor* tensor) { return std::pair(tensor->dtype, tensor); });
  for (auto first = small_.begin(); first != small_.end();) {
    auto end = first;
    for (std::size_t bytes = 0; end != small_.end() && (*end)->dtype == (*first)->dtype && bytes < kPack;
         ++end) {
      bytes += bytes_in(**end);
    }
    if (!allreduce_packed(request, {first, end})) return false;
    first = end;
  }
  return communicator_.agree();
}

void Executor::reduce_share(const Request& request, const Tensor& tensor) {
  std::byte* const output = output_of(tensor);
  collective::scale(tensor.dtype, output, input_of(tensor), count_of(tensor), input_factor(request));
  communicator_.reduce_scatter_in_place({tensor.dtype, request.op, communicator_.size(), request.postscale},
                                        output, shares_of(tensor, ranks_.size(), 1));
}

bool Executor::allreduce_whole(const Request& request, const Tensor& tensor) {
  auto parts =
      collective::split_into_parts(tensor.dtype, input_of(tensor), count_of(tensor), input_factor(request));
  if (!communicator_.allreduce(int64_sum(), raw(parts), raw(parts), parts.size())) return false;
  collective::average_from_parts(tensor.dtype, output_of(tensor), parts, request.postscale,
                                 communicator_.size());
  return true;
}

bool Executor::allreduce_packed(const Request& request, std::span<const Tensor* const> tensors) {
  const DType dtype = tensors.front()->dtype;
  std::byte* const pack = packed_.reserve(kPack + kSmallTensor);
  std::size_t bytes = 0;
  for (const Tensor* tensor : tensors) {
    collective::scale(dtype, pack + bytes, input_of(*tensor), count_of(*tensor), input_factor(request));
    bytes += bytes_in(*tensor);
  }
  const Reduction reduction(dtype, request.op, communicator_.size(), request.postscale);
  if (!communicator_.allreduce(reduction, pack, pack, bytes / size_of(dtype))) return false;
  bytes = 0;
  for (const Tensor* tensor : tensors) {
    copy_bytes(tensor->output, pack + bytes, bytes_in(*tensor));
    bytes += bytes_in(*tensor);
  }
  return true;
}

void Executor::adasum(const Request& request) {
  for (const Tensor& tensor : request.tensors) {
    std::byte* const output = output_of(tensor);
    collective::scale(tensor.dtype, output, input_of(tensor), count_of(tensor), input_factor(request));
    collective::adasum(communicator_, tensor.dtype, output, count_of(tensor));
    collective::scale(tensor.dtype, output, output, count_of(tensor), request.postscale);
  }
}

void Executor::allgather(const Request& request, Result& result) {
  for (std::size_t i = 0; i < request.tensors.size(); ++i) {
    const Tensor& tensor = request.tensors[i];
    const auto rows = std::span(result.splits).subspan(i * ranks_.size(), ranks_.size());
    communicator_.allgather(input_of(tensor), add_block(result, tensor, total(rows)),
                            bounds_of(rows, row_bytes(tensor)));
  }
}

void Executor::broadcast(const Request& request) {
  const int root = collective::position_of(ranks_, request.root);
  for (const Tensor& tensor : std::span(request.tensors).first(request.divided)) {
    const Bounds bounds = shares_of(tensor, ranks_.size(), size_of(tensor.dtype));
    communicator_.allgather(input_of(tensor) + bounds[communicator_.me()], output_of(tensor), bounds);
  }
  for (const Tensor& tensor : std::span(request.tensors).subspan(request.divided)) {
    if (root == communicator_.me()) copy_bytes(tensor.output, tensor.input, bytes_in(tensor));
    communicator_.broadcast(output_of(tensor), bytes_in(tensor), root);
  }
}

void Executor::alltoall(const Request& request, Result& result) {
  const Tensor& tensor = request.tensors.front();
  communicator_.alltoall(input_of(tensor), bounds_of(request.splits, row_bytes(tensor)),
                         add_block(result, tensor, total(result.splits)),
                         bounds_of(result.splits, row_bytes(tensor)));
}

void Executor::reducescatter(const Request& request, Result& result) {
  const std::size_t me = communicator_.me();
  const double factor = input_factor(request);
  for (const Tensor& tensor : request.tensors) {
    Bounds bounds = collective::even_bounds(0, tensor.shape.front(), ranks_.size());
    std::byte* const output = add_block(result, tensor, bounds[me + 1] - bounds[me]);
    for (std::size_t& bound : bounds) bound *= row_length(tensor);
    if (collective::averages_whole_numbers(tensor.dtype, request.op)) {
      auto parts = collective::split_into_parts(tensor.dtype, input_of(tensor), count_of(tensor), factor);
      for (std::size_t& bound : bounds) bound *= collective::parts_in(tensor.dtype);
      std::vector<std::int64_t> sums(bounds[me + 1] - bounds[me]);
      communicator_.reduce_scatter(int64_sum(), raw(parts), raw(sums), bounds);
      collective::average_from_parts(tensor.dtype, output, sums, request.postscale, communicator_.size());
      continue;
    }
    Scratch scaled;
    const std::byte* input = input_of(tensor);
    if (factor != 1) {
      std::byte* const copy = scaled.reserve(bytes_in(tensor));
      collective::scale(tensor.dtype, copy, input, count_of(tensor), factor);
      input = copy;
    }
    const Reduction reduction(tensor.dtype, request.op, communicator_.size(), request.postscale);
    communicator_.reduce_scatter(reduction, input, output, bounds);
  }
}

}  // namespace roundel::runtime
