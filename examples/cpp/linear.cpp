// Trains a linear model from Arrow on several ranks. Start it once for each, with an empty folder that they
// share:
//
//   export ROUNDEL_SECRET=$(openssl rand -hex 32); folder=$(mktemp -d)
//   for rank in 0 1 2; do ./linear $rank 3 "$folder" & done; wait
#include <roundel/group.h>
#include <roundel/loader.h>

#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>
#include <thread>

#include "points.h"

namespace {

using Weights = std::array<float, 3>;  // For a, for b, and the bias.

/// Rank 0 leaves its address in a file, and the others wait for that.
std::string share_through(const std::filesystem::path& folder, std::string address) {
  if (!address.empty()) {
    std::ofstream(folder / "address.new") << address << '\n';
    std::filesystem::rename(folder / "address.new", folder / "address");
  }
  for (int tries = 0; !std::getline(std::ifstream(folder / "address"), address); ++tries) {
    if (tries == 6000) throw std::runtime_error("rank 0 has not started within a minute");
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return address;
}

/// This rank's part of the gradient of the mean squared error over all ranks' rows.
Weights gradient_of(const Weights& weights, const roundel::Batch& batch) {
  Weights gradient{};
  for (std::int64_t row = 0; row < batch.rows; ++row) {
    const float a = batch.outputs[0][2 * row];
    const float b = batch.outputs[0][2 * row + 1];
    const float error = weights[0] * a + weights[1] * b + weights[2] - batch.outputs[1][row];
    const float scale = 2 * error / static_cast<float>(batch.total_rows);
    gradient = {gradient[0] + scale * a, gradient[1] + scale * b, gradient[2] + scale};
  }
  return gradient;
}

void train(roundel::Group& group) {
  Points points(1000 + 500 * group.rank(), group.rank());  // Uneven, and yet the ranks stay in step.
  ArrowArrayStream stream = points.stream();
  const roundel::Loader loader(&stream, {{"a", "b"}, {"y"}}, {.batch_size = 32, .seed = 0, .group = &group});

  Weights weights{};
  for (int number = 0; number < 5; ++number) {
    roundel::Epoch epoch = loader.epoch(number);
    for (roundel::Batch batch; epoch.next(batch);) {
      Weights gradient = gradient_of(weights, batch);
      const roundel::Tensor tensor{roundel::DType::kFloat32, {3}, gradient.data(), gradient.data()};
      group.world().run(
          {.kind = roundel::Kind::kAllreduce, .tensors = {tensor}, .op = roundel::ReduceOp::kSum});
      for (std::size_t i = 0; i < weights.size(); ++i) weights[i] -= 0.2F * gradient[i];
    }
  }
  std::printf("rank %d, with %s of %s rows: y = %.3f a %+.3f b %+.3f\n", group.rank(),
              std::to_string(loader.rows()).c_str(), std::to_string(loader.total_rows()).c_str(), weights[0],
              weights[1], weights[2]);
}

}  // namespace

int main(int argc, char** argv) {
  const char* secret = std::getenv("ROUNDEL_SECRET");
  if (argc != 4 || secret == nullptr) {
    std::fputs("usage: ROUNDEL_SECRET=... linear RANK SIZE FOLDER\n", stderr);
    return 2;
  }
  try {
    roundel::Group group(
        {.rank = std::stoi(argv[1]),
         .size = std::stoi(argv[2]),
         .secret = secret,
         .share_address = [&](const std::string& own) { return share_through(argv[3], own); }});
    train(group);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "linear: %s\n", error.what());
    return 1;
  }
}
