// The handler of XLA's custom call "roundel_collective", through which JAX's compiled programs reach the
// core.
#include <algorithm>
#include <array>
#include <functional>
#include <utility>

#include "base/bytes.h"
#include "base/refuse.h"
#include "base/text.h"
#include "bindings/areas.h"
#include "bindings/graph_calls.h"
#include "bindings/xla_api.h"

namespace nb = nanobind;

namespace roundel::bindings {
namespace {

// XLA's PrimitiveType, by DType.
constexpr std::array<int, kDTypeCount> kTypes{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 16, 11, 12, 15, 18};
constexpr int kToken = 17;

std::vector<Tensor> tensors_in(const xla::Buffers& buffers) {
  std::vector<Tensor> tensors;
  tensors.reserve(buffers.count);
  for (const xla::Buffer* buffer : std::span(buffers.items, buffers.count)) {
    if (buffer->dtype == kToken) continue;
    const auto code = static_cast<std::size_t>(std::ranges::find(kTypes, buffer->dtype) - kTypes.begin());
    if (code == kDTypeCount) refuse("collectives do not support one of these arrays' dtypes");
    tensors.push_back({static_cast<DType>(code),
                       {buffer->shape, buffer->shape + buffer->dimensions},
                       buffer->data,
                       buffer->data});
  }
  return tensors;
}

// XLA copies a function that is called in several places, and the ranks could then pair different copies.
// Each copy has attributes of its own, which tells them from one call that a loop repeats.
void refuse_copies(const xla::Frame& frame, const std::string& name) {
  xla::RunId run{.context = frame.context};
  frame.api->run_id(&run);
  if (is_second_use(name, run.id, frame.attributes.values[0])) {
    refuse("the collective \"", name,
           "\" stands in a function or an unrolled loop that one compiled program has ",
           "several times, so its name does not tell the calls apart; give name=None, which keeps them in "
           "order");
  }
}

void write(const std::vector<Tensor>& outputs, const Result& result) {
  for (std::size_t i = 0; i < result.blocks.size(); ++i) {
    const Tensor& output = outputs[i];
    // Every rank sees all the counts of an allgather, so all refuse alike.
    const auto counts = std::span(result.splits)
                            .subspan(result.splits.size() / outputs.size() * i)
                            .first(result.splits.size() / outputs.size());
    if (result.blocks[i].rows != output.shape.front() ||
        std::ranges::adjacent_find(counts, std::not_equal_to<>()) != counts.end()) {
      refuse("a compiled program needs as many rows from each rank as it has itself, but they gave [",
             join(counts), "]; call the collective outside jit");
    }
    copy_bytes(output.output, result.blocks[i].data.get(), bytes_in(output.dtype, output.shape));
  }
}

xla::Error* error_of(const xla::Api& api, const std::exception_ptr& thrown) {
  const GraphError error(thrown);
  xla::NewError arguments{.message = error.message.c_str(), .code = error.code};
  return api.new_error(&arguments);
}

xla::Error* handle(xla::Frame* frame) {
  if (xla::Extension* const asks = frame->head.extension;
      asks != nullptr && asks->type == asks->kAsksForMetadata) {
    asks->metadata->version = {{sizeof(xla::Version)}, 0, 1};
    asks->metadata->traits = 0;
    return nullptr;
  }
  const xla::Api& api = *frame->api;
  try {
    const auto& text = *static_cast<const xla::Text*>(frame->attributes.values[0]);
    GraphCall call({text.data, text.size});
    if (!call.is_ordered) refuse_copies(*frame, call.request.name);
    call.request.tensors = tensors_in(frame->arguments);
    // The results of these two are in the arguments' own buffers.
    const bool is_in_place = call.request.kind == Kind::kAllreduce || call.request.kind == Kind::kBroadcast;
    std::vector<Tensor> outputs = is_in_place ? std::vector<Tensor>() : tensors_in(frame->results);

    xla::WithFuture made;
    if (xla::Error* const error = api.new_future(&made)) return error;
    frame->future = made.future;
    start_graph_call(std::move(call), [&api, made, outputs = std::move(outputs)](
                                          const Result& result, const std::exception_ptr& error) mutable {
      try {
        if (error) std::rethrow_exception(error);
        write(outputs, result);
        api.complete_future(&made);
      } catch (const std::exception&) {
        xla::FailFuture arguments{.future = made.future, .error = error_of(api, std::current_exception())};
        api.fail_future(&arguments);
      }
    });
    return nullptr;
  } catch (const std::exception&) {
    return error_of(api, std::current_exception());
  }
}

}  // namespace

void bind_xla(nb::module_& module) {
  module.def("xla_handler", [] { return nb::capsule(reinterpret_cast<void*>(&handle)); });
}

}  // namespace roundel::bindings
