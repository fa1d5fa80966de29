// A large allreduce between two members that share memory.
//
// Each member reduces one half. It puts the other half on its tray, a piece at a time; the peer combines
// the piece with its own and leaves the result there; and the member takes that off as it puts the next piece
// on. So each cache line is written by the core that has just read it, and carries data both ways. A ring's
// lines must instead be fetched back empty, which between chiplets costs more than the data does.
#pragma once

#include <functional>

#include "collective/exchange.h"
#include "collective/opening.h"

namespace roundel::collective {

/// The link to the peer must have trays, and the members must have agreed.
void shuttle(Fabric& fabric, int me, const Payload& payload);

/// Takes the bytes that have come, and how many came before them.
using Unloader = std::function<void(ConstBytes arrived, std::size_t offset)>;

/// Sends `outgoing` while `incoming` bytes arrive. Each piece goes on the tray where one has just come off.
void swap_on_trays(Fabric& fabric, int me, ConstBytes outgoing, std::size_t incoming, const Unloader& unload);

}  // namespace roundel::collective
