// One step of a collective: bytes go to one member while bytes come from another. The two directions take
// turns, so a step cannot deadlock however small the links' buffers are.
#pragma once

#include <algorithm>
#include <span>

#include "transport/fabric.h"

namespace roundel::collective {

using transport::Fabric;
using transport::kNobody;
using transport::Route;

class Exchange {
 public:
  /// `outgoing` is sent in order while the caller reads, and must outlive finish().
  Exchange(Fabric& fabric, Route route, std::span<const ConstBytes> outgoing);

  void read(Bytes into);

  /// Hands the next `count` elements of `unit` bytes to `sink(data, first, length)`, in runs, as they arrive
  /// and without copying them. With `in_step`, no more bytes are taken in than have gone out, so the sink may
  /// overwrite the memory that is being sent.
  template <typename Sink>
  void stream(std::size_t count, std::size_t unit, bool in_step, Sink sink) {
    for (std::size_t done = 0; done < count;) {
      const bool pushed = push();
      std::size_t length = count - done;
      if (in_step && sending()) length = std::min(length, (sent_ - std::min(sent_, received_)) / unit);
      const bool held_back = length == 0;
      const ConstBytes arrived = held_back ? ConstBytes{} : in_->peek(unit);
      length = std::min(length, arrived.size() / unit);
      if (length != 0) {
        sink(arrived.data(), done, length);
        in_->consume(length * unit);
        received_ += length * unit;
        done += length;
      }
      pace(pushed || length != 0, held_back ? 0 : unit);
    }
  }

  /// Returns once everything is sent.
  void finish();

 private:
  bool sending() const { return !head_.empty(); }
  void skip(std::size_t size);
  bool push();
  void pace(bool moved, std::size_t awaited_bytes);

  Fabric& fabric_;
  Route route_;
  transport::Link* out_ = nullptr;
  transport::Link* in_ = nullptr;
  ConstBytes head_;
  std::span<const ConstBytes> rest_;
  std::size_t sent_ = 0;
  std::size_t received_ = 0;
  Fabric::IdleSince idle_since_;
};

}  // namespace roundel::collective
