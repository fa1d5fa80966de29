#include "collective/exchange.h"

namespace roundel::collective {

Exchange::Exchange(Fabric& fabric, Route route, std::span<const ConstBytes> outgoing)
    : fabric_(fabric), route_(route), rest_(outgoing) {
  fabric.connect(route);
  if (route.from != kNobody) in_ = &fabric.link(route.from);
  if (route.to != kNobody) {
    out_ = &fabric.link(route.to);
    skip(0);
  }
}

void Exchange::skip(std::size_t size) {
  while (size >= head_.size() && !rest_.empty()) {
    size -= head_.size();
    head_ = rest_.front();
    rest_ = rest_.subspan(1);
  }
  head_ = head_.subspan(size);
}

bool Exchange::push() {
  if (!sending()) return false;
  const std::size_t size = out_->send(head_, rest_.empty() ? ConstBytes{} : rest_.front());
  sent_ += size;
  skip(size);
  return size != 0;
}

void Exchange::pace(bool moved, std::size_t awaited_bytes) {
  if (moved) return idle_since_.reset();
  fabric_.idle({sending() ? route_.to : kNobody, awaited_bytes != 0 ? route_.from : kNobody}, awaited_bytes,
               idle_since_);
}

void Exchange::read(Bytes into) {
  while (!into.empty()) {
    const bool pushed = push();
    const std::size_t size = in_->receive(into);
    received_ += size;
    into = into.subspan(size);
    pace(pushed || size != 0, 1);
  }
}

void Exchange::finish() {
  while (sending()) pace(push(), 0);
}

}  // namespace roundel::collective
