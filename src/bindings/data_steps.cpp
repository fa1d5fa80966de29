#include "bindings/data_steps.h"

#include <nanobind/ndarray.h>

#include <span>
#include <vector>

#include "bindings/exported.h"
#include "data/codes.h"
#include "data/moments.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace roundel::bindings {
namespace {

template <typename T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;

template <typename T>
std::span<T> span_of(const Array<T>& array) {
  return {array.data(), array.size()};
}

nb::object integer_of(const data::ExactSum& sum) {
  const nb::int_ digit_bits(64);
  nb::object total = nb::int_(0);
  for (auto digit = sum.digits.rbegin(); digit != sum.digits.rend(); ++digit) {
    total = ((total + nb::int_(static_cast<std::int64_t>(*digit >> 64))) << digit_bits) +
            nb::int_(static_cast<std::uint64_t>(*digit));
  }
  return total << nb::int_(64 * sum.first);
}

struct RowMoments {
  std::vector<data::Moments> positions;
};

}  // namespace

void bind_steps(nb::module_& module) {
  module.attr("UNIT_BITS") = data::kUnitBits;
  nb::class_<RowMoments>(module, "Moments")
      .def(
          "__init__",
          [](RowMoments* self, std::size_t width) {
            new (self) RowMoments{std::vector<data::Moments>(width)};
          },
          "width"_a)
      .def(
          "add",
          [](RowMoments& self, const Array<const double>& rows) {
            data::add_rows(span_of(rows), self.positions);
          },
          "rows"_a)
      .def("totals", [](const RowMoments& self) {
        nb::list totals;
        for (const data::Moments& own : self.positions) {
          totals.append(nb::make_tuple(own.count, integer_of(own.sum), integer_of(own.squares)));
        }
        return totals;
      });
  module.def(
      "fill_missing",
      [](const Array<double>& rows, const Array<const double>& fills) {
        data::fill_missing(span_of(rows), span_of(fills));
      },
      "rows"_a.noconvert(), "fills"_a);
  module.def(
      "standardize",
      [](const Array<double>& rows, const Array<const double>& means, const Array<const double>& scales) {
        data::standardize(span_of(rows), span_of(means), span_of(scales));
      },
      "rows"_a.noconvert(), "means"_a, "scales"_a);
  nb::class_<data::Codes>(module, "Codes")
      .def(
          "__init__",
          [](data::Codes* self, nb::handle values) { new (self) data::Codes(Exported(values).column()); },
          "values"_a)
      .def(
          "look_up",
          [](const data::Codes& self, nb::handle array, const Array<std::int64_t>& codes) {
            self.look_up(Exported(array).column(), span_of(codes));
          },
          "array"_a, "codes"_a.noconvert());
}

}  // namespace roundel::bindings
