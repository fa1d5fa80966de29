// Which members of a process set share a host.
#pragma once

#include <algorithm>
#include <map>
#include <numeric>
#include <vector>

namespace roundel::collective {

struct Topology {
  /// `host_ids` has a number for each member; equal numbers mean one host.
  Topology(const std::vector<int>& host_ids, int me) : me(me), everyone(host_ids.size()) {
    std::iota(everyone.begin(), everyone.end(), 0);
    std::map<int, int> numbers;
    for (const int member : everyone) {
      const int host = numbers.try_emplace(host_ids[member], static_cast<int>(numbers.size())).first->second;
      hosts.resize(numbers.size());
      hosts[host].push_back(member);
      host_of.push_back(host);
    }
  }

  int size() const { return static_cast<int>(everyone.size()); }
  /// The members on this member's host, itself included.
  const std::vector<int>& neighbours() const { return hosts[host_of[me]]; }

  int me;
  std::vector<int> everyone;
  std::vector<int> host_of;
  std::vector<std::vector<int>> hosts;
};

inline int position_of(const std::vector<int>& members, int member) {
  return static_cast<int>(std::ranges::find(members, member) - members.begin());
}

}  // namespace roundel::collective
