#include "collective/communicator.h"

#include "collective/shuttle.h"

namespace roundel::collective {
namespace {

// From here the shuttle's quicker bytes outweigh its two further steps.
constexpr std::size_t kSmallestShuttled = std::size_t{16} << 10;
// A link's ring holds less than this without being fetched back.
constexpr std::size_t kSmallestSwapped = std::size_t{256} << 10;

}  // namespace

void Communicator::begin(std::uint64_t digest, bool willing) {
  fabric_.set_private(false);
  digest_ = digest;
  willing_ = willing;
  agreed_ = false;
}

bool Communicator::agree() {
  if (!agreed_) agreed_ = opening_.run(digest_, willing_, {});
  return agreed_;
}

bool Communicator::is_pair_with_trays() {
  if (size() != 2) return false;
  const int peer = 1 - me();
  fabric_.connect({peer, peer});
  return fabric_.link(peer).trays().size != 0;
}

bool Communicator::allreduce(const Reduction& reduction, const std::byte* input, std::byte* output,
                             std::size_t count) {
  const std::size_t unit = reduction.unit(false);
  if (size() == 1) {
    reduction.reduce_alone(output, input, count);
    return true;
  }
  if (count * unit >= kSmallestShuttled && is_pair_with_trays()) {
    if (!agree()) return false;
    shuttle(fabric_, me(), {&reduction, input, output, count});
  } else if (rides_in_opening(topology_, count * unit)) {
    agreed_ = opening_.run(digest_, willing_, {&reduction, input, output, count});
    if (!agreed_) return false;
  } else {
    if (!agree()) return false;
    const std::size_t segment = segment_bytes(topology_) / unit;
    Plan plan;
    for (std::size_t at = 0; at < count; at += segment) {
      const std::size_t length = std::min(segment, count - at);
      if (at == 0 || length != segment) plan = plan_allreduce(topology_, length);
      std::byte* const out = output + at * unit;
      std::byte* const partial = reduction.widens() ? partial_.reserve(length * reduction.unit(true)) : out;
      execute(plan, {input + at * unit, partial, out}, &reduction);
    }
  }
  reduction.finish(output, count);
  return true;
}

void Communicator::reduce_scatter(const Reduction& reduction, const std::byte* input, std::byte* output,
                                  const Bounds& bounds) {
  const std::size_t count = bounds[me() + 1] - bounds[me()];
  if (size() == 1) return reduction.reduce_alone(output, input, count);
  Scratch partial;  // As large as the input, so it is not kept.
  execute(plan_reduce_scatter(topology_, bounds),
          {input, partial.reserve(bounds.back() * reduction.unit(true)), output, bounds[me()]}, &reduction);
  reduction.finish(output, count);
}

void Communicator::reduce_scatter_in_place(const Reduction& reduction, std::byte* data,
                                           const Bounds& bounds) {
  if (size() == 1 || reduction.widens())
    return reduce_scatter(reduction, data, data + bounds[me()] * reduction.unit(false), bounds);
  execute(plan_reduce_scatter(topology_, bounds), {data, data, data}, &reduction);
}

void Communicator::allgather(const std::byte* input, std::byte* output, const Bounds& bounds) {
  copy_bytes(output + bounds[me()], input, bounds[me() + 1] - bounds[me()]);
  execute(plan_allgather(topology_, bounds), {.output = output});
}

void Communicator::broadcast(std::byte* data, std::size_t size, int root) {
  execute(plan_broadcast(topology_, root, size), {.output = data});
}

void Communicator::alltoall(const std::byte* input, const Bounds& sent, std::byte* output,
                            const Bounds& received) {
  copy_bytes(output + received[me()], input + sent[me()], sent[me() + 1] - sent[me()]);
  execute(plan_alltoall(topology_, sent, received), {.input = input, .output = output});
}

// A number that has `distance` members to go makes one hop for each bit of that distance.
std::vector<std::int64_t> Communicator::transpose(std::span<const std::int64_t> numbers) {
  const auto at = [&](int distance) { return (me() + distance + size()) % size(); };
  std::vector<std::int64_t> by_distance(size());
  for (int distance = 0; distance < size(); ++distance) by_distance[distance] = numbers[at(distance)];
  std::vector<std::int64_t> leaving;
  for (int hop = 1; hop < size(); hop *= 2) {
    leaving.clear();
    for (int distance = hop; distance < size(); distance = (distance + 1) | hop) {
      leaving.push_back(by_distance[distance]);
    }
    const ConstBytes outgoing = std::as_bytes(std::span(leaving));
    Exchange exchange(fabric_, {at(hop), at(-hop)}, {&outgoing, 1});
    for (int distance = hop; distance < size(); distance = (distance + 1) | hop) {
      exchange.read(writable_bytes_of(by_distance[distance]));
    }
    exchange.finish();
  }
  std::vector<std::int64_t> received(size());
  for (int distance = 0; distance < size(); ++distance) received[at(-distance)] = by_distance[distance];
  return received;
}

void Communicator::swap(int peer, ConstBytes mine, Bytes theirs) {
  Exchange exchange(fabric_, {peer, peer}, {&mine, 1});
  exchange.read(theirs);
  exchange.finish();
}

void Communicator::execute(const Plan& plan, const Buffers& buffers, const Reduction* reduction) {
  const auto unit = [&](bool wide) { return reduction != nullptr ? reduction->unit(wide) : 1; };
  const auto target = [&](Area area, std::size_t offset) {
    return area == Area::kPartial ? buffers.partial + offset * unit(true)
                                  : buffers.output + (offset - buffers.output_offset) * unit(false);
  };
  const auto source = [&](Area area, std::size_t offset) -> Values {
    return {area == Area::kInput ? buffers.input + offset * unit(false) : target(area, offset),
            area == Area::kPartial};
  };

  std::vector<ConstBytes> outgoing;
  for (const Step& step : plan) {
    outgoing.clear();
    for (const Send& send : step.sends) {
      const Values values = source(send.from, send.offset);
      outgoing.emplace_back(values.data, send.count * unit(values.wide));
    }
    const auto combiner = [&](const Receive& receive) {
      return [&](const std::byte* data, std::size_t first, std::size_t length) {
        const std::size_t offset = receive.offset + first;
        if (!receive.with) return copy_bytes(target(receive.into, offset), data, length * unit(false));
        reduction->combine(target(receive.into, offset), source(*receive.with, offset), {data, receive.wide},
                           length, receive.into == Area::kOutput);
      };
    };
    if (outgoing.size() == 1 && step.receives.size() == 1) {
      const Receive& receive = step.receives.front();
      const std::size_t each = unit(receive.wide);
      if (std::min(outgoing.front().size(), receive.count * each) >= kSmallestSwapped &&
          is_pair_with_trays()) {
        swap_on_trays(fabric_, me(), outgoing.front(), receive.count * each,
                      [&](ConstBytes bytes, std::size_t at) {
                        combiner(receive)(bytes.data(), at / each, bytes.size() / each);
                      });
        continue;
      }
    }
    Exchange exchange(fabric_, step.route, outgoing);
    for (const Receive& receive : step.receives) {
      if (receive.with) {
        exchange.stream(receive.count, unit(receive.wide), false, combiner(receive));
      } else {
        exchange.read({target(receive.into, receive.offset), receive.count * unit(false)});
      }
    }
    exchange.finish();
  }
}

}  // namespace roundel::collective
