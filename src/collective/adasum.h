// Adasum: a sum that counts a shared direction once. Two tensors a and b combine as
// (1 - a.b / (2 a.a)) a + (1 - a.b / (2 b.b)) b, up a binary tree of members.
#pragma once

#include "collective/communicator.h"

namespace roundel::collective {

/// In place, for real floating-point types and a power of two of members. Needs agree() first.
void adasum(Communicator& communicator, DType dtype, std::byte* data, std::size_t count);

}  // namespace roundel::collective
