// One rank of a large job: roundel_crowd RANK SIZE FILE. It meets the others through the file, checks a sum,
// leaves, and prints how many control messages it has sent.
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <thread>

#include "net/connection.h"
#include "roundel/group.h"

namespace {

std::string share_through(const std::string& path, std::string address) {
  if (!address.empty()) {
    std::ofstream(path + ".new") << address;
    std::filesystem::rename(path + ".new", path);
  }
  while (!(std::ifstream(path) >> address)) std::this_thread::sleep_for(std::chrono::milliseconds(50));
  return address;
}

void run(int rank, int size, const std::string& path) {
  roundel::Group group({.rank = rank,
                        .size = size,
                        .secret = path,
                        .share_address = [&](const std::string& mine) { return share_through(path, mine); },
                        .one_host = false});
  std::vector<float> values(1 << 16, static_cast<float>(rank));
  const roundel::Tensor tensor{roundel::DType::kFloat32, {std::ssize(values)}, values.data(), values.data()};
  group.world().run({.kind = roundel::Kind::kAllreduce, .tensors = {tensor}});
  const int expected = size * (size - 1) / 2;
  for (const float sum : values) {
    if (sum != static_cast<float>(expected)) throw std::runtime_error("the sum is wrong");
  }
  // Nobody would be told of the others' departures once rank 0 had gone, so it goes last.
  if (rank == 0) std::cin.get();
}

}  // namespace

int main(int count, char** words) {
  try {
    if (count != 4) throw std::invalid_argument("usage: roundel_crowd RANK SIZE FILE");
    run(std::stoi(words[1]), std::stoi(words[2]), words[3]);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
  std::cout << roundel::net::messages_sent() << '\n';
}
