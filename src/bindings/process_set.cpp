// Requests and letters. Every call that can wait, or take a lock that a waiter holds, gives up the GIL.
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <list>

#include "bindings/areas.h"
#include "bindings/gil.h"
#include "bindings/tensors.h"
#include "roundel/group.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace roundel::bindings {
namespace {

bool describe_all(nb::handle inputs, nb::handle outputs, std::vector<Tensor>& tensors) {
  const auto input_list = nb::cast<nb::list>(inputs);
  const auto output_list = nb::cast<nb::list>(outputs);
  tensors.resize(input_list.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (!describe(input_list[i], i < output_list.size() ? nb::handle(output_list[i]) : nb::handle(),
                  tensors[i]))
      return false;
  }
  return true;
}

// It may run on the progress thread, so a Python exception becomes text. The caller keeps `callback` alive.
auto offload_to(nb::handle callback) {
  return [callback](std::vector<Tensor>& tensors, bool all_present, const std::vector<std::int64_t>& splits) {
    const nb::gil_scoped_acquire gil;
    try {
      const nb::object staged = callback(all_present, splits);
      if (staged.is_none()) return true;
      if (!describe_all(staged[0], staged[1], tensors))
        throw std::runtime_error("a staged tensor is not in host memory");
      return false;
    } catch (const nb::python_error& error) {
      throw std::runtime_error(error.what());
    }
  };
}

std::string name_from(nb::handle name) {
  if (name.is_none()) return {};
  if (!nb::isinstance<nb::str>(name)) throw nb::type_error("name must be a string or None");
  Py_ssize_t size = 0;
  const char* const text = PyUnicode_AsUTF8AndSize(name.ptr(), &size);
  if (text == nullptr) throw nb::python_error();
  return {text, static_cast<std::size_t>(size)};
}

// `call` is a roundel._comm.calls.Call, which is a tuple.
std::optional<Request> request_from(const nb::tuple& call, nb::handle inputs, nb::handle outputs,
                                    nb::handle offload) {
  enum Field : std::uint8_t {
    kKind,
    kName = 2,
    kOp = 5,
    kPrescale,
    kPostscale,
    kWeight,
    kRoot,
    kSplits,
    kDivided
  };
  const auto field = [&](Field position) { return nb::handle(call[static_cast<std::size_t>(position)]); };
  Request request{.kind = static_cast<Kind>(nb::cast<std::uint8_t>(field(kKind))),
                  .name = name_from(field(kName)),
                  .op = static_cast<ReduceOp>(nb::cast<std::uint8_t>(field(kOp))),
                  .prescale = nb::cast<double>(field(kPrescale)),
                  .postscale = nb::cast<double>(field(kPostscale)),
                  .weight = nb::cast<double>(field(kWeight)),
                  .divided = nb::cast<std::uint32_t>(field(kDivided)),
                  .root = nb::cast<int>(field(kRoot)),
                  .splits = nb::cast<std::vector<std::int64_t>>(field(kSplits))};
  if (!offload.is_none()) request.offload = offload_to(offload);
  return describe_all(inputs, outputs, request.tensors) ? std::optional(std::move(request)) : std::nullopt;
}

nb::object memory_of(std::unique_ptr<std::byte[]> data, std::size_t size) {
  const nb::capsule owner(data.get(), [](void* bytes) noexcept { delete[] static_cast<std::byte*>(bytes); });
  return nb::ndarray<nb::memview, std::uint8_t>(data.release(), {size}, owner).cast();
}

// Bytes in a row of each tensor, for the kinds that return blocks.
std::vector<std::size_t> row_sizes(const Request& request) {
  std::vector<std::size_t> sizes;
  if (request.kind == Kind::kAllreduce || request.kind == Kind::kBroadcast) return sizes;
  for (const Tensor& tensor : request.tensors) {
    std::size_t& size = sizes.emplace_back(size_of(tensor.dtype));
    for (std::size_t i = 1; i < tensor.shape.size(); ++i) size *= tensor.shape[i];
  }
  return sizes;
}

nb::object outcome_of(Result result, const std::vector<std::size_t>& sizes) {
  nb::list blocks;
  for (std::size_t i = 0; i < result.blocks.size(); ++i) {
    Block& block = result.blocks[i];
    blocks.append(nb::make_tuple(memory_of(std::move(block.data), block.rows * sizes[i]), block.rows));
  }
  return nb::make_tuple(blocks, result.splits);
}

// A submitted request, with the Python objects whose memory it uses.
class Pending {
 public:
  Pending(Handle handle, std::vector<std::size_t> sizes, nb::object owners)
      : state_{{std::move(handle), std::move(sizes), std::move(owners)}} {}
  Pending(Pending&&) = default;
  ~Pending() {
    if (!state_.empty() && !ready()) orphans().splice(orphans().end(), state_);
  }

  static void bury_orphans() {
    orphans().remove_if([](const State& orphan) { return orphan.handle.ready(); });
  }

  bool ready() const { return state_.front().handle.ready(); }
  nb::object wait() {
    State& state = state_.front();
    return outcome_of(without_gil([&] { return state.handle.wait(); }), state.sizes);
  }

 private:
  struct State {
    Handle handle;
    std::vector<std::size_t> sizes;
    nb::object owners;
  };

  // Requests that were dropped while they ran. The list outlives the interpreter, so it is never destroyed.
  static std::list<State>& orphans() {
    static auto* const list = new std::list<State>;
    return *list;
  }

  std::list<State> state_;  // One item, which can move to the orphans without allocating.
};

bool allreduce(ProcessSet& set, nb::handle input, nb::handle output, nb::handle name, std::uint8_t op,
               double prescale, double postscale) {
  Request request{Kind::kAllreduce,          name_from(name), std::vector<Tensor>(1),
                  static_cast<ReduceOp>(op), prescale,        postscale};
  if (PyTuple_Check(input.ptr()) || !describe(input, output, request.tensors.front())) return false;
  without_gil([&] { return set.run(std::move(request)); });
  return true;
}

nb::object run(ProcessSet& set, const nb::tuple& call, nb::handle inputs, nb::handle outputs,
               nb::handle offload) {
  std::optional<Request> request = request_from(call, inputs, outputs, offload);
  if (!request) return nb::none();
  const std::vector<std::size_t> sizes = row_sizes(*request);
  return outcome_of(without_gil([&] { return set.run(*std::move(request)); }), sizes);
}

Pending submit(ProcessSet& set, const nb::tuple& call, nb::handle inputs, nb::handle outputs,
               nb::handle offload, nb::handle owner) {
  std::optional<Request> request = request_from(call, inputs, outputs, offload);
  if (!request) throw nb::value_error("a tensor is not contiguous in host memory");
  Pending::bury_orphans();
  std::vector<std::size_t> sizes = row_sizes(*request);
  return {without_gil([&] { return set.submit(*std::move(request)); }), std::move(sizes),
          nb::make_tuple(inputs, outputs, offload, owner)};
}

nb::object join(ProcessSet& set, bool finished) {
  const Result result = without_gil([&] { return set.run({.kind = Kind::kJoin, .finished = finished}); });
  return nb::make_tuple(result.last_joined, result.all_finished);
}

void send(ProcessSet& set, int rank, std::int64_t tag, nb::handle data) {
  Tensor tensor;
  if (!describe(data, {}, tensor)) throw nb::value_error("the data to send is not contiguous in host memory");
  std::size_t size = size_of(tensor.dtype);
  for (const std::int64_t length : tensor.shape) size *= length;
  without_gil([&] { set.send(rank, tag, {static_cast<const std::byte*>(tensor.input), size}); });
}

nb::object wait_for_letter(Receipt& receipt, std::optional<double> timeout) {
  Letter letter = without_gil([&] { return receipt.wait(timeout ? Seconds{*timeout} : Seconds::max()); });
  return nb::make_tuple(letter.source, memory_of(std::move(letter.data), letter.size));
}

}  // namespace

void bind_process_set(nb::module_& module) {
  nb::list dtypes;
  for (std::size_t i = 0; i < kDTypeCount; ++i) dtypes.append(std::string(name_of(static_cast<DType>(i))));
  module.attr("DTYPE_NAMES") = nb::tuple(dtypes);
  module.def("register_tensor_type", register_tensor_type);
  module.def("register_array_type", register_array_type);
  module.def("share_start", share_start, "count"_a, "member"_a, "members"_a);

  nb::class_<Pending>(module, "Pending").def("ready", &Pending::ready).def("wait", &Pending::wait);
  nb::class_<Receipt>(module, "Receipt")
      .def("ready", &Receipt::ready)
      .def("wait", wait_for_letter, "timeout"_a = nb::none());
  nb::class_<ProcessSet>(module, "ProcessSet")
      .def_prop_ro("ranks", &ProcessSet::ranks)
      .def_prop_ro("index", &ProcessSet::index)
      .def("broken", &ProcessSet::broken, nb::call_guard<GilRelease>())
      .def("allreduce", allreduce, nb::arg().none(), nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg(),
           nb::arg())
      .def("run", run, nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("submit", submit, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none())
      .def("join", join, "finished"_a)
      .def("send", send, "rank"_a, "tag"_a, "data"_a)
      .def("receive", &ProcessSet::receive, "rank"_a.none(), "tag"_a);
}

}  // namespace roundel::bindings
