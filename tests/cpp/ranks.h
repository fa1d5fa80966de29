// Runs the ranks of a real group as threads, over real sockets and shared memory.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <future>
#include <thread>
#include <vector>

#include "roundel/group.h"

namespace roundel::test {

inline void on_threads(int count, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int index = 0; index < count; ++index) {
    threads.emplace_back([&body, index] {
      try {
        body(index);
      } catch (const std::exception& error) {
        ADD_FAILURE() << "thread " << index << ": " << error.what();
      }
    });
  }
}

/// `body` gets each rank's options, and makes its own group.
inline void with_options(int size, const std::function<void(Options)>& body) {
  std::promise<std::string> told;
  const std::shared_future<std::string> address = told.get_future();
  on_threads(size, [&](int rank) {
    const auto share = [&told, address](const std::string& mine) {
      if (!mine.empty()) told.set_value(mine);
      return address.get();
    };
    body({.rank = rank,
          .size = size,
          .secret = "secret",
          .share_address = share,
          .start_timeout = Seconds{30}});
  });
}

inline void on_ranks(int size, bool tcp_only, const std::function<void(Group&)>& body) {
  with_options(size, [&](Options options) {
    options.tcp_only = tcp_only;
    Group group(std::move(options));
    body(group);
  });
}

template <typename T>
Tensor in_place(DType dtype, std::vector<T>& values) {
  return {dtype, {std::ssize(values)}, values.data(), values.data()};
}

inline Request sum_of(std::vector<float>& values, std::string name = "") {
  return {Kind::kAllreduce, std::move(name), {in_place(DType::kFloat32, values)}};
}

}  // namespace roundel::test
