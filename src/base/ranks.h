// Lists of ranks in messages.
#pragma once

#include <string>
#include <vector>

#include "base/text.h"

namespace roundel {

/// "rank 3", or "ranks 0, 1, 4-9" for ascending ranks.
inline std::string name_ranks(const std::vector<int>& ranks) {
  std::vector<std::string> runs;
  for (std::size_t first = 0; first < ranks.size();) {
    std::size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    if (last < first + 2) last = first;
    runs.push_back(last == first ? concat(ranks[first]) : concat(ranks[first], '-', ranks[last]));
    first = last + 1;
  }
  return concat(ranks.size() == 1 ? "rank " : "ranks ", join(runs));
}

}  // namespace roundel
