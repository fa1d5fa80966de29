// TensorFlow's operations RoundelCollective and RoundelPlace.
#include <nanobind/stl/string.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <functional>
#include <memory>
#include <regex>

#include "base/bytes.h"
#include "base/refuse.h"
#include "base/text.h"
#include "bindings/areas.h"
#include "bindings/graph_calls.h"
#include "bindings/tensorflow_api.h"

namespace nb = nanobind;

namespace roundel::bindings {
namespace {

const tf::Api* api = nullptr;

// TF_DataType, by DType.
constexpr std::array<int, kDTypeCount> kTypes{10, 6, 5, 3, 9, 4, 17, 22, 23, 19, 14, 1, 2, 8, 18};

// Passed where the API wants a status. It throws what went wrong at the end of that statement.
class Checked {
 public:
  Checked() = default;
  Checked(const Checked&) = delete;
  Checked& operator=(const Checked&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape,bugprone-unsafe-to-allow-exceptions)
  ~Checked() noexcept(false) {
    if (api->code(get()) == 0) return;
    const std::string message = api->message(get());
    api->set_status(get(), 0, "");
    throw std::runtime_error(message);
  }
  // NOLINTNEXTLINE(readability-convert-member-functions-to-static)
  tf::Status* get() const {
    thread_local const std::unique_ptr<tf::Status, void (*)(tf::Status*)> status{api->new_status(),
                                                                                 api->delete_status};
    return status.get();
  }
};

template <typename Context>
void report(void (*fail)(Context*, tf::Status*), Context* context, const std::exception_ptr& thrown) {
  const GraphError error(thrown);
  tf::Status* const status = api->new_status();
  api->set_status(status, error.code, error.message.c_str());
  fail(context, status);
  api->delete_status(status);
}

template <typename Kernel>
void* create(tf::Construction* construction) {
  try {
    return new Kernel(construction);
  } catch (const std::exception&) {
    report(api->fail_construction, construction, std::current_exception());
    return nullptr;
  }
}

template <typename Kernel>
void destroy(void* kernel) {
  delete static_cast<Kernel*>(kernel);
}

// The context keeps its inputs and outputs until the kernel is done, so their memory outlives these handles.
Tensor input_of(tf::Context* context, int index) {
  tf::Tensor* given = nullptr;
  api->input(context, index, &given, Checked().get());
  const auto code = static_cast<std::size_t>(std::ranges::find(kTypes, api->type(given)) - kTypes.begin());
  Tensor tensor{static_cast<DType>(code), std::vector<std::int64_t>(api->dimensions(given)),
                api->data(given)};
  for (int i = 0; i < std::ssize(tensor.shape); ++i) tensor.shape[i] = api->length(given, i);
  api->delete_tensor(given);
  if (code == kDTypeCount) refuse("collectives take only tensors of numbers or booleans");
  return tensor;
}

void* output_for(tf::Context* context, int index, DType dtype, std::span<const std::int64_t> shape) {
  tf::Tensor* const made =
      api->allocate_output(context, index, kTypes[static_cast<std::size_t>(dtype)], shape.data(),
                           static_cast<int>(shape.size()), bytes_in(dtype, shape), Checked().get());
  void* const data = api->data(made);
  api->delete_tensor(made);
  return data;
}

// It is the input's own memory if nothing else needs that.
void* output_like(tf::Context* context, int index, const Tensor& input) {
  int reused = 0;
  tf::Tensor* const made = api->reuse_input(context, &index, 1, index, input.shape.data(),
                                            static_cast<int>(input.shape.size()), &reused, Checked().get());
  void* const data = api->data(made);
  api->delete_tensor(made);
  return data;
}

bool is_on_this_stack(const void* address) {
  thread_local const std::span<const std::byte> stack = [] {
    pthread_attr_t attributes;
    void* lowest = nullptr;
    std::size_t size = 0;
    if (::pthread_getattr_np(::pthread_self(), &attributes) == 0) {
      ::pthread_attr_getstack(&attributes, &lowest, &size);
      ::pthread_attr_destroy(&attributes);
    }
    return std::span(static_cast<const std::byte*>(lowest), size);
  }();
  return reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(stack.data()) <
         stack.size();
}

// Older releases point at a std::function in the caller's frame, which is gone by the time that it is due.
std::function<void()> kept(tf::Done* done) {
  if (is_on_this_stack(done)) return std::move(*reinterpret_cast<std::function<void()>*>(done));
  return [done] { api->run_done(done); };
}

std::string text_attr(tf::Construction* construction, const char* name) {
  std::int32_t items = 0;
  std::int32_t size = 0;
  api->attr_size(construction, name, &items, &size, Checked().get());
  std::string text(size, '\0');
  api->attr_text(construction, name, text.data(), text.size(), Checked().get());
  return text;
}

// A nested function is copied into each of its callers, whose names go before that of the node as it was
// traced. The parts such as "_12" count the graph's nodes, so they are left out.
std::string call_site(tf::Construction* construction) {
  const tf::Text now = api->node_name(construction);
  const std::string name(now.data, now.size);
  const std::string traced = text_attr(construction, "node");
  if (traced.empty() || !name.ends_with(traced)) return {};
  return std::regex_replace(name.substr(0, name.size() - traced.size()), std::regex("/_[0-9]+(?=/)"), "");
}

// The inputs are the tensors and then any splits. The outputs are the tensors, and then the result's splits.
struct CollectiveKernel {
  explicit CollectiveKernel(tf::Construction* construction) : call(text_attr(construction, "call")) {
    call.request.name.insert(0, call_site(construction));
    api->attr_number(construction, "extras", &extras, Checked().get());
  }

  GraphCall call_in(tf::Context* context) const {
    GraphCall own = call;
    Request& request = own.request;
    const int count = api->input_count(context) - extras;
    request.tensors.reserve(count);
    for (int i = 0; i < count; ++i) {
      Tensor& tensor = request.tensors.emplace_back(input_of(context, i));
      if (request.kind == Kind::kAllreduce || request.kind == Kind::kBroadcast)
        tensor.output = output_like(context, i, tensor);
    }
    if (request.kind == Kind::kAlltoall) {
      const Tensor splits = input_of(context, count);
      if (splits.shape.size() != 1) refuse("splits must have one dimension, not ", splits.shape.size());
      const auto* const first = static_cast<const std::int64_t*>(splits.input);
      request.splits.assign(first, first + splits.shape[0]);
    }
    // The iterations of a loop may run side by side.
    const std::int64_t iteration = own.is_ordered || request.name.empty() ? 0 : api->iteration(context);
    if (!own.is_ordered && is_second_use(request.name, api->step(context), this)) {
      refuse("one graph has several collectives with the name \"", request.name,
             "\"; give each its own, or leave ignore_name_scope off");
    }
    if (iteration > 0) request.name += concat('@', iteration);
    return own;
  }

  void write(tf::Context* context, Result result) const {
    if (extras == 0) return;
    for (int i = 0; i < std::ssize(result.blocks); ++i) {
      Tensor like = input_of(context, i);
      like.shape.front() = result.blocks[i].rows;
      copy_bytes(output_for(context, i, like.dtype, like.shape), result.blocks[i].data.get(),
                 bytes_in(like.dtype, like.shape));
    }
    if (result.last_joined >= 0) result.splits = {result.last_joined};
    const std::array<std::int64_t, 1> shape{std::ssize(result.splits)};
    copy_bytes(output_for(context, api->input_count(context) - 1, DType::kInt64, shape), result.splits.data(),
               bytes_in(DType::kInt64, shape));
  }

  static void compute(void* kernel, tf::Context* context, tf::Done* done) {
    const auto* const self = static_cast<const CollectiveKernel*>(kernel);
    const auto complete = [self, context, finish = kept(done)](Result result,
                                                               const std::exception_ptr& error) {
      try {
        if (error) std::rethrow_exception(error);
        self->write(context, std::move(result));
      } catch (const std::exception&) {
        report(api->fail, context, std::current_exception());
      }
      finish();
    };
    try {
      start_graph_call(self->call_in(context), complete);
    } catch (const std::exception&) {
      complete({}, std::current_exception());
    }
  }

  GraphCall call;
  std::int32_t extras = 0;  // 1 if it has splits. They would slow the commonest calls, which need none.
};

struct PlaceKernel {
  explicit PlaceKernel(tf::Construction* construction) {
    api->attr_number(construction, "what", &what, Checked().get());
    api->attr_number(construction, "set_id", &set_id, Checked().get());
  }

  static void compute(void* kernel, tf::Context* context) {
    const auto& self = *static_cast<const PlaceKernel*>(kernel);
    try {
      const std::int32_t value = place_now(static_cast<Place>(self.what), self.set_id);
      copy_bytes(output_for(context, 0, DType::kInt32, {}), &value, sizeof value);
    } catch (const std::exception&) {
      report(api->fail, context, std::current_exception());
    }
  }

  std::int32_t what = 0;
  std::int32_t set_id = 0;
};

using Specs = std::initializer_list<const char*>;

// Stateful, so that one is neither pruned, merged with its like, nor folded into a constant.
void define(const char* name, Specs attrs, Specs inputs, Specs outputs, tf::KernelBuilder* kernel) {
  tf::OpBuilder* const op = api->new_op(name);
  for (const char* spec : attrs) api->add_attr(op, spec);
  for (const char* spec : inputs) api->add_input(op, spec);
  for (const char* spec : outputs) api->add_output(op, spec);
  api->set_stateful(op, true);
  api->set_shapes(op, api->unknown_shapes);
  api->register_op(op, Checked().get());
  api->register_kernel(name, kernel, Checked().get());
}

void register_operations(const std::string& library) {
  if (api != nullptr) return;
  api = new tf::Api(library);
  define("RoundelCollective", {"T: list(type) >= 0", "extras: int >= 0", "call: string", "node: string = ''"},
         {"tensors: T", "splits: extras * int64"}, {"outputs: T", "counts: extras * int64"},
         api->new_async_kernel("RoundelCollective", "CPU", create<CollectiveKernel>,
                               CollectiveKernel::compute, destroy<CollectiveKernel>));
  define("RoundelPlace", {"what: int", "set_id: int"}, {}, {"value: int32"},
         api->new_kernel("RoundelPlace", "CPU", create<PlaceKernel>, PlaceKernel::compute,
                         destroy<PlaceKernel>));
}

}  // namespace

void bind_tensorflow(nb::module_& module) {
  module.def("register_tensorflow_operations", register_operations);
}

}  // namespace roundel::bindings
