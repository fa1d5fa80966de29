// Turns a request into calls on a communicator.
#pragma once

#include <vector>

#include "collective/communicator.h"
#include "roundel/request.h"

namespace roundel::runtime {

class Executor {
 public:
  /// `ranks` are the members' global ranks.
  Executor(transport::Fabric& fabric, collective::Topology topology, std::vector<int> ranks)
      : communicator_(fabric, std::move(topology)), ranks_(std::move(ranks)) {}

  /// One round. Returns false, on every member and with the inputs intact, if the digests differ or the
  /// request is a join.
  bool run(Request& request, std::uint64_t digest, bool all_present, Result& result);

 private:
  bool count_rows(const Request& request, Result& result);
  bool allreduce(const Request& request);
  void reduce_share(const Request& request, const Tensor& tensor);
  bool allreduce_whole(const Request& request, const Tensor& tensor);
  bool allreduce_packed(const Request& request, std::span<const Tensor* const> tensors);
  void adasum(const Request& request);
  void allgather(const Request& request, Result& result);
  void broadcast(const Request& request);
  void alltoall(const Request& request, Result& result);
  void reducescatter(const Request& request, Result& result);

  collective::Communicator communicator_;
  std::vector<int> ranks_;
  std::vector<const Tensor*> small_;
  Scratch packed_;
};

}  // namespace roundel::runtime
