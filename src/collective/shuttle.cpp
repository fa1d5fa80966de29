#include "collective/shuttle.h"

namespace roundel::collective {
namespace {

constexpr std::size_t kLine = 64;
// With two pieces on a tray, a member that is a little late does not stop the other.
constexpr std::size_t kPiecesOnTray = 2;

// A member's half of the tensor, in bytes.
struct Side {
  const std::byte* input;
  std::byte* output;
  std::size_t size;

  std::size_t piece_at(std::size_t at, std::size_t piece) const {
    return at < size ? std::min(piece, size - at) : 0;
  }
};

// A token in the link's stream gives the next piece to the other member, so waits work as they do for data.
class Turns {
 public:
  Turns(Fabric& fabric, int peer) : fabric_(fabric), peer_(peer) {}

  void give() {
    const ConstBytes token = token_;
    Exchange(fabric_, {peer_, kNobody}, {&token, 1}).finish();
  }
  void await() { Exchange(fabric_, {kNobody, peer_}, {}).read(token_); }

 private:
  Fabric& fabric_;
  int peer_;
  std::array<std::byte, kLine> token_{};
};

}  // namespace

void shuttle(Fabric& fabric, int me, const Payload& payload) {
  const Reduction& reduction = *payload.reduction;
  const std::size_t unit = reduction.unit(false);
  const std::size_t bytes = payload.count * unit;
  const std::size_t middle = bytes / 2 / kLine * kLine;
  const std::array<Side, 2> halves{{{payload.input, payload.output, middle},
                                    {payload.input + middle, payload.output + middle, bytes - middle}}};
  const Side& kept = halves[me];
  const Side& lent = halves[1 - me];

  const transport::Trays trays = fabric.link(1 - me).trays();
  const std::size_t lap = trays.size;
  const std::size_t piece = lap / kPiecesOnTray;
  Turns turns(fabric, 1 - me);

  for (std::size_t at = 0; at < std::min(lap, lent.size); at += piece) {
    copy_bytes(trays.mine + at, lent.input + at, lent.piece_at(at, piece));
    turns.give();
  }
  for (std::size_t start = 0; start < bytes - middle; start += lap) {
    for (std::size_t at = start; at < std::min(start + lap, kept.size); at += piece) {
      turns.await();
      reduction.combine_into_both(kept.output + at, kept.input + at, trays.theirs + (at - start),
                                  kept.piece_at(at, piece) / unit);
      turns.give();
    }
    for (std::size_t at = start; at < std::min(start + lap, lent.size); at += piece) {
      turns.await();
      std::byte* const place = trays.mine + (at - start);
      const std::size_t next = lent.piece_at(at + lap, piece);
      if (next != 0) {
        trade_kernel()(lent.output + at, place, lent.input + at + lap, next);
        turns.give();
      }
      copy_bytes(lent.output + at + next, place + next, lent.piece_at(at, piece) - next);
    }
  }
}

void swap_on_trays(Fabric& fabric, int me, ConstBytes outgoing, std::size_t incoming,
                   const Unloader& unload) {
  constexpr std::size_t kTile = 4096;  // Reloaded while it is still in the first-level cache.
  const transport::Trays trays = fabric.link(1 - me).trays();
  const std::size_t lap = trays.size;
  const std::size_t piece = lap / kPiecesOnTray;
  const auto length = [](std::size_t size, std::size_t at, std::size_t most) {
    return at < size ? std::min(most, size - at) : 0;
  };
  const auto load = [&](std::byte* place, std::size_t at, std::size_t most) {
    if (at < outgoing.size()) copy_bytes(place, outgoing.data() + at, length(outgoing.size(), at, most));
  };
  Turns turns(fabric, 1 - me);

  for (std::size_t at = 0; at < lap; at += piece) {
    load(trays.mine + at, at, piece);
    turns.give();
  }
  for (std::size_t start = 0; start < std::max(outgoing.size(), incoming); start += piece) {
    turns.await();
    std::byte* const tray = start / lap % 2 == 0 ? trays.theirs : trays.mine;
    for (std::size_t at = start; at < start + piece; at += kTile) {
      if (at < incoming) unload({tray + at % lap, length(incoming, at, kTile)}, at);
      load(tray + at % lap, at + lap, kTile);
    }
    turns.give();
  }
  for (std::size_t left = kPiecesOnTray; left != 0; --left) turns.await();  // The trays are free again.
}

}  // namespace roundel::collective
