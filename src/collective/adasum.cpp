#include "collective/adasum.h"

#include "collective/element.h"

namespace roundel::collective {
namespace {

template <typename T>
void combine(std::span<T> out, std::span<const T> a, std::span<const T> b) {
  double ab = 0;
  double aa = 0;
  double bb = 0;
  for (std::size_t i = 0; i < out.size(); ++i) {
    ab += static_cast<double>(a[i]) * b[i];
    aa += static_cast<double>(a[i]) * a[i];
    bb += static_cast<double>(b[i]) * b[i];
  }
  const double share_a = aa == 0 ? 1 : 1 - ab / (2 * aa);
  const double share_b = bb == 0 ? 1 : 1 - ab / (2 * bb);
  for (std::size_t i = 0; i < out.size(); ++i) out[i] = static_cast<T>(share_a * a[i] + share_b * b[i]);
}

// Both ends of each swap compute the same expression, so no result has to be handed back.
template <typename T>
void climb_tree(Communicator& communicator, std::vector<T>& mine) {
  std::vector<T> theirs(mine.size());
  for (int bit = 1; bit < communicator.size(); bit *= 2) {
    const int peer = communicator.me() ^ bit;
    communicator.swap(peer, std::as_bytes(std::span(mine)), std::as_writable_bytes(std::span(theirs)));
    const bool first = communicator.me() < peer;
    combine<T>(mine, first ? mine : theirs, first ? theirs : mine);
  }
}

template <typename T>
void adasum_as(Communicator& communicator, DType dtype, std::byte* data, std::size_t count) {
  std::vector<T> values(count);
  auto* const bytes = reinterpret_cast<std::byte*>(values.data());
  is_half(dtype) ? widen_kernel(dtype)(bytes, data, count) : copy_bytes(bytes, data, count * sizeof(T));
  climb_tree(communicator, values);
  is_half(dtype) ? narrow_kernel(dtype)(data, bytes, count) : copy_bytes(data, bytes, count * sizeof(T));
}

}  // namespace

void adasum(Communicator& communicator, DType dtype, std::byte* data, std::size_t count) {
  dtype == DType::kFloat64 ? adasum_as<double>(communicator, dtype, data, count)
                           : adasum_as<float>(communicator, dtype, data, count);
}

}  // namespace roundel::collective
