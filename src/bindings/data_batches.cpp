#include "bindings/data_batches.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "bindings/data_arrays.h"
#include "bindings/gil.h"
#include "data/cursor.h"
#include "data/gather.h"
#include "data/plan.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace roundel::bindings {
namespace {

// A smaller batch is gathered in less time than another thread might then keep the GIL for.
constexpr std::size_t kReleaseGilBytes = std::size_t{256} << 10;

enum class Holds : std::uint8_t { kNumbers, kText, kBytes };

/// What an output is called in the batch, and then each of its arrays of lengths.
struct Entry {
  std::vector<nb::str> names;
  Holds holds;
};

/// Outlives an iterator, so that a loader knows where it stands without keeping the iterator's buffers.
struct Progress {
  std::int64_t step = 0;
};

nb::object read_strings(data::FieldReader& reader, std::size_t levels, Holds holds) {
  const data::Count length = reader.count();
  if (levels > 1) {
    nb::list items;
    for (data::Count i = 0; i < length; ++i) items.append(read_strings(reader, levels - 1, holds));
    return items;
  }
  const auto* bytes = reinterpret_cast<const char*>(reader.take(length));
  if (holds == Holds::kText) return nb::str(bytes, length);
  return nb::bytes(bytes, length);
}

class Batches {
 public:
  Batches(const std::shared_ptr<data::PackedRows>& rows, std::vector<Entry> entries, ArrayMaker maker,
          const data::BatchPlan& plan, std::optional<std::uint64_t> seed, std::shared_ptr<Progress> progress)
      : rows_(rows),
        entries_(std::move(entries)),
        maker_(std::move(maker)),
        plan_(plan),
        progress_(std::move(progress)),
        arrays_(entries_.size()) {
    if (entries_.size() != rows_->layout().outputs().size())
      throw nb::value_error("each output needs an entry");
    for (std::size_t index = 0; index < entries_.size(); ++index) {
      row_bytes_ += rows_->layout().output_bytes(index);
    }
    cursor_.emplace(rows, seed, static_cast<std::size_t>(plan_.rows_before(progress_->step)));
  }

  nb::dict next() {
    if (is_running_) throw nb::value_error("this iterator is already running on another thread");
    if (!cursor_ || progress_->step >= plan_.steps()) {
      cursor_.reset();
      throw nb::stop_iteration();
    }
    is_running_ = true;
    try {
      nb::dict batch = build(static_cast<std::size_t>(plan_.rows_at(progress_->step)));
      if (++progress_->step == plan_.steps()) cursor_.reset();
      is_running_ = false;
      return batch;
    } catch (...) {
      cursor_.reset();  // As a generator does, rather than go on without the rows of this batch.
      is_running_ = false;
      throw;
    }
  }

 private:
  template <typename Work>
  static auto run(bool is_long, const Work& work) {
    std::optional<GilRelease> released;
    if (is_long) released.emplace();
    return work();
  }

  nb::dict build(std::size_t count) {
    const data::RowList rows = run(!cursor_->is_ready(count), [&] { return cursor_->next(count); });
    nb::dict batch;
    for (std::size_t index = 0; index < entries_.size(); ++index) {
      const data::Output& output = rows_->layout().outputs()[index];
      const Entry& entry = entries_[index];
      if (entry.holds != Holds::kNumbers) {
        add_strings(batch, output, entry, rows);
      } else if (output.is_ragged()) {
        add_ragged(batch, output, entry, rows);
      } else {
        shape_.assign(1, std::ssize(rows));
        shape_.insert(shape_.end(), output.shape.begin(), output.shape.end());
        arrays_[index] = add_array(batch, entry.names.at(0), output.dtype, shape_);
      }
    }
    run(count * row_bytes_ >= kReleaseGilBytes, [&] { data::gather(rows_->layout(), rows, arrays_); });
    cursor_->prefetch();
    return batch;
  }

  std::byte* add_array(nb::dict& batch, const nb::str& name, DType dtype,
                       std::span<const std::int64_t> shape) {
    if (batch.contains(name)) throw nb::value_error("two entries of a batch have one name");
    const NewArray array = maker_.make(dtype, shape);
    batch[name] = array.object;
    return array.data;
  }

  void add_ragged(nb::dict& batch, const data::Output& output, const Entry& entry, data::RowList rows) {
    const data::Shape shape = data::padded_shape(output, rows);
    std::byte* values = add_array(batch, entry.names.at(0), output.dtype, shape);
    std::vector<std::byte*> lengths;
    for (std::size_t depth = 0; depth < output.shape.size(); ++depth) {
      if (output.shape[depth] != data::kRagged) continue;
      const nb::str& name = entry.names.at(lengths.size() + 1);
      lengths.push_back(add_array(batch, name, DType::kInt64, std::span(shape).first(depth + 1)));
    }
    data::gather_ragged(output, rows, shape, values, lengths);
  }

  static void add_strings(nb::dict& batch, const data::Output& output, const Entry& entry,
                          data::RowList rows) {
    const data::Field& field = output.fields[0];
    if (field.dims.empty() || field.dims != data::Shape(field.dims.size(), data::kRagged)) {
      throw nb::value_error("strings are ragged at every level");
    }
    nb::list strings;
    for (const std::byte* row : rows) {
      data::FieldReader reader(row, field);
      strings.append(read_strings(reader, field.dims.size(), entry.holds));
    }
    batch[entry.names.at(0)] = strings;
  }

  std::shared_ptr<const data::PackedRows> rows_;
  std::vector<Entry> entries_;
  ArrayMaker maker_;
  data::BatchPlan plan_;
  std::shared_ptr<Progress> progress_;
  std::vector<std::byte*> arrays_;
  std::size_t row_bytes_ = 0;
  data::Shape shape_;
  std::optional<data::Cursor> cursor_;
  bool is_running_ = false;
};

}  // namespace

void bind_batches(nb::module_& module) {
  nb::enum_<Holds>(module, "Holds")
      .value("NUMBERS", Holds::kNumbers)
      .value("TEXT", Holds::kText)
      .value("BYTES", Holds::kBytes);
  nb::class_<Entry>(module, "Entry").def(nb::init<std::vector<nb::str>, Holds>(), "names"_a, "holds"_a);
  nb::class_<Progress>(module, "Progress")
      .def(nb::init<std::int64_t>(), "step"_a)
      .def_rw("step", &Progress::step);
  nb::class_<ArrayMaker>(module, "ArrayMaker")
      .def(nb::init<std::vector<nb::object>, const nb::object&>(), "empties"_a, "exchange"_a.none());
  nb::class_<Batches>(module, "Batches")
      .def(nb::init<const std::shared_ptr<data::PackedRows>&, std::vector<Entry>, ArrayMaker,
                    const data::BatchPlan&, std::optional<std::uint64_t>, std::shared_ptr<Progress>>(),
           "rows"_a, "entries"_a, "maker"_a, "plan"_a, "seed"_a.none(), "progress"_a)
      .def("__iter__", [](nb::object self) { return self; })
      .def("__next__", &Batches::next);
  module.def(
      "rows_of_step",
      [](const std::shared_ptr<data::PackedRows>& rows, const data::BatchPlan& plan,
         std::optional<std::uint64_t> seed, std::int64_t step) {
        data::Cursor cursor(rows, seed, static_cast<std::size_t>(plan.rows_before(step)));
        return cursor.next_numbers(static_cast<std::size_t>(plan.rows_at(step)));
      },
      "rows"_a, "plan"_a, "seed"_a.none(), "step"_a);
}

}  // namespace roundel::bindings
