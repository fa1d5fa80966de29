// The checks that one rank can make alone, before a request takes its turn.
#pragma once

#include <vector>

#include "roundel/request.h"

namespace roundel::runtime {

/// Throws std::invalid_argument. Fills in an alltoall's equal splits.
void validate(Request& request, const std::vector<int>& ranks);

/// Throws std::invalid_argument, calling the rank by `role`, unless it is one of `ranks`.
void require_member(const char* role, int rank, const std::vector<int>& ranks);

}  // namespace roundel::runtime
