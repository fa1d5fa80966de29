#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "bindings/areas.h"
#include "bindings/data_batches.h"
#include "bindings/data_steps.h"
#include "bindings/exported.h"
#include "bindings/gil.h"
#include "data/identity/hash.h"
#include "data/identity/tally.h"
#include "data/pack.h"
#include "data/plan.h"
#include "data/profile.h"
#include "data/shuffle.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace roundel::bindings {
namespace {

using Counts = std::vector<std::int64_t>;

// Whether more than `levels` lists, dicts or arrays of objects lie within each other here.
bool nests_deeper(nb::handle value, int levels) {
  PyObject* const raw = value.ptr();
  if (PyFloat_CheckExact(raw) || PyLong_CheckExact(raw) || PyUnicode_CheckExact(raw)) return false;
  const bool is_plain = PyList_Check(raw) || PyTuple_Check(raw) || PyDict_Check(raw) || PyAnySet_Check(raw);
  if (!is_plain) {
    const nb::object dtype = nb::getattr(value, "dtype", nb::none());
    if (!nb::bool_(nb::getattr(dtype, "hasobject", nb::none())) || !nb::hasattr(value, "__len__"))
      return false;
  }
  if (levels == 0) return true;
  for (const nb::handle item : PyDict_Check(raw) ? value.attr("values")() : nb::borrow(value)) {
    if (nests_deeper(item, levels - 1)) return true;
  }
  return false;
}

nb::dict profile(nb::handle array) {
  const Exported exported(array);
  const data::Profile found = data::profile_of(exported.column());
  nb::list lengths;
  for (const auto& [shortest, longest] : found.lengths) {
    lengths.append(longest < 0 ? nb::none() : nb::cast(std::pair(shortest, longest)));
  }
  nb::dict fields;
  fields["nulls"] = found.nulls;
  fields["lengths"] = lengths;
  fields["stored"] = found.stored;
  fields["lowest"] = found.lowest;
  fields["highest"] = found.highest;
  fields["hardest"] = found.hardest;
  fields["magnitude"] = found.magnitude;
  fields["fraction"] = found.fraction;
  fields["infinite"] = found.infinite;
  fields["nan"] = found.nan;
  return fields;
}

void pack(data::PackedRows& rows, const nb::list& arrays) {
  std::vector<Exported> exported;
  std::vector<data::Column> columns;
  for (const nb::handle array : arrays) columns.push_back(exported.emplace_back(array).column());
  const GilRelease released;
  data::pack(columns, rows);
}

/// `open_file` returns a descriptor, which it gives up, and a name for messages.
data::PackedRows::OpenFile opener(nb::callable open_file) {
  return [open_file = std::move(open_file)] {
    const nb::gil_scoped_acquire acquired;
    auto [descriptor, name] = nb::cast<std::pair<int, std::string>>(open_file());
    return std::make_unique<data::SpillFile>(descriptor, std::move(name));
  };
}

void bind_rows(nb::module_& module) {
  module.attr("MAX_NESTING") = data::kMaxNesting;
  module.attr("MAX_ROW_BYTES") = data::kMaxRowBytes;
  module.attr("RAGGED") = data::kRagged;
  nb::list dtypes;
  for (auto i = 0U; i <= static_cast<unsigned>(DType::kFloat64); ++i) {
    dtypes.append(std::string(name_of(static_cast<DType>(i))));
  }
  module.attr("DTYPES") = dtypes;
  module.def("profile", &profile, "array"_a);
  module.def("nests_deeper", &nests_deeper, "value"_a, "levels"_a);
  module.def("trim_heap", &data::trim_heap);
  module.def("keep_freed_memory", &data::keep_freed_memory);

  nb::class_<data::Field>(module, "Field")
      .def(nb::init<data::Shape, bool, data::Scalar>(), "dims"_a, "sparse"_a, "fill"_a);
  nb::class_<data::Output>(module, "Output")
      .def(
          "__init__",
          [](data::Output* self, std::uint8_t dtype, data::Shape shape, std::vector<data::Field> fields,
             data::Scalar pad) {
            if (dtype > static_cast<std::uint8_t>(DType::kFloat64)) throw nb::value_error("no such dtype");
            new (self) data::Output{static_cast<DType>(dtype), std::move(shape), std::move(fields), pad};
          },
          "dtype"_a, "shape"_a, "fields"_a, "pad"_a);
  nb::class_<data::PackedRows>(module, "PackedRows")
      .def(
          "__init__",
          [](data::PackedRows* self, std::vector<data::Output> outputs, std::size_t expected_rows,
             std::size_t memory_limit, nb::callable open_file) {
            new (self) data::PackedRows(data::Layout(std::move(outputs)), expected_rows, memory_limit,
                                        opener(std::move(open_file)));
          },
          "outputs"_a, "expected_rows"_a, "memory_limit"_a, "open_file"_a)
      .def("append", &pack, "arrays"_a)
      .def("finish", &data::PackedRows::finish)
      .def_prop_ro("cost", &data::PackedRows::cost)
      .def_prop_ro("window_cost", &data::PackedRows::window_cost)
      .def_prop_ro("is_spilled", [](const data::PackedRows& self) { return self.file() != nullptr; });
}

void bind_plans(nb::module_& module) {
  module.def(
      "plan_balance",
      [](const Counts& counts) {
        nb::list transfers;
        for (const auto& [from, to, rows] : data::plan_balance(counts))
          transfers.append(nb::make_tuple(from, to, rows));
        return transfers;
      },
      "counts"_a);
  nb::class_<data::BatchPlan>(module, "BatchPlan")
      .def(nb::init<const Counts&, int, std::int64_t, bool, bool>(), "counts"_a, "rank"_a, "batch_size"_a,
           "balanced"_a, "drop_last"_a)
      .def_prop_ro("steps", &data::BatchPlan::steps)
      .def(
          "add_rows_to",
          [](const data::BatchPlan& self,
             const nb::ndarray<std::int64_t, nb::ndim<1>, nb::device::cpu>& sums) {
            for (std::size_t step = 0; step < sums.size(); ++step) {
              sums(step) += self.rows_at(static_cast<std::int64_t>(step));
            }
          },
          "sums"_a.noconvert());
  module.def("derive_seed", &data::derive_seed, "seed"_a, "stream"_a);
}

/// Rows of three words, as in data::Copy.
using Copies = nb::ndarray<std::uint64_t, nb::shape<-1, 3>, nb::c_contig, nb::device::cpu>;
template <typename T>
using Flat = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

std::span<data::Copy> span_of(const Copies& copies) {
  return {reinterpret_cast<data::Copy*>(copies.data()), copies.shape(0)};
}

std::pair<std::uint64_t, std::uint64_t> hash_rows(const nb::list& arrays, const std::vector<Counts>& tensors,
                                                  const Copies& rows) {
  std::vector<Exported> exported;
  std::vector<data::HashedColumn> columns;
  for (const nb::handle array : arrays)
    columns.push_back({exported.emplace_back(array).column(), tensors.at(columns.size())});
  const GilRelease released;
  const data::Hash sum = data::hash_rows(columns, span_of(rows));
  return {sum.low, sum.high};
}

void bind_identity(nb::module_& module) {
  module.def("hash_rows", &hash_rows, "arrays"_a, "tensors"_a, "rows"_a.noconvert());
  module.def(
      "draw_lots",
      [](const Copies& copies, std::uint64_t seed, const Flat<std::uint64_t>& lots) {
        data::draw_lots(span_of(copies), seed, {lots.data(), lots.size()});
      },
      "copies"_a.noconvert(), "seed"_a, "lots"_a.noconvert());
  nb::enum_<data::By>(module, "By").value("HIGH", data::By::kHigh).value("LOW", data::By::kLow);
  module.def(
      "tally",
      [](const Copies& rows, std::uint32_t parts, data::By by, const Copies& totals,
         const Flat<std::uint32_t>& places) {
        return data::tally(span_of(rows), parts, by, span_of(totals), {places.data(), places.size()});
      },
      "rows"_a.noconvert(), "parts"_a, "by"_a, "totals"_a.noconvert(), "places"_a.noconvert());
}

}  // namespace

void bind_data(nb::module_& module) {
  module.doc() = "Packed rows, their identities, plans and batches.";
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const data::SpillError& error) {
      PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code().value(), error.what()).ptr());
    }
  });
  bind_rows(module);
  bind_plans(module);
  bind_identity(module);
  bind_batches(module);
  bind_steps(module);
}

}  // namespace roundel::bindings
