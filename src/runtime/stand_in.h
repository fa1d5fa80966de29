// The request that a joined rank makes in place of the one it lacks. It changes no result.
#pragma once

#include <vector>

#include "base/bytes.h"
#include "collective/reduction.h"
#include "runtime/signature.h"

namespace roundel::runtime {

class StandIn {
 public:
  explicit StandIn(const Signature& signature)
      : request_{.kind = signature.kind,
                 .name = signature.key.name,
                 .op = signature.op,
                 .postscale = signature.postscale,
                 .root = signature.root} {
    if (signature.offloaded) request_.offload = [](auto&&...) { return false; };
    for (const Layout& layout : signature.tensors) {
      std::size_t count = 1;
      for (const std::int64_t length : layout.shape) count *= length;
      std::byte* const data = memory_.emplace_back().reserve(count * size_of(layout.dtype));
      if (signature.kind == Kind::kAllreduce)
        collective::fill_identity(layout.dtype, signature.op, data, count);
      request_.tensors.push_back({layout.dtype, layout.shape, data, data});
    }
  }

  Request& request() { return request_; }

 private:
  Request request_;
  std::vector<Scratch> memory_;
};

}  // namespace roundel::runtime
