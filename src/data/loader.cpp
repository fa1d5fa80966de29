#include "roundel/loader.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "base/text.h"
#include "data/cursor.h"
#include "data/gather.h"
#include "data/plan.h"
#include "data/shuffle.h"
#include "data/stream.h"
#include "roundel/group.h"

namespace roundel {

struct Loader::Contents {
  std::shared_ptr<const data::PackedRows> rows;
  std::vector<data::BatchPlan> plans;  // By rank.
  std::size_t rank = 0;
  std::int64_t total_rows = 0;
  std::optional<std::uint64_t> seed;
};

struct Epoch::State {
  State(std::shared_ptr<const Loader::Contents> shared, std::optional<std::uint64_t> seed)
      : contents(std::move(shared)), cursor(contents->rows, seed, 0) {}

  std::shared_ptr<const Loader::Contents> contents;
  data::Cursor cursor;
  std::int64_t step = 0;
  std::vector<std::byte*> arrays;
};

namespace {

/// What each rank tells the others. One that has failed has negative rows.
struct Report {
  std::int64_t rows = -1;
  std::int64_t batch_size = 0;
  std::int64_t drop_last = 0;
  std::int64_t row_bytes = 0;
};

std::vector<Report> exchange(const Report& own, Group* group) {
  if (group == nullptr) return {own};
  const Tensor bytes{DType::kUInt8, {1, sizeof(Report)}, &own};
  const Result result = group->world().run({.kind = Kind::kAllgather, .tensors = {bytes}});
  const Block& block = result.blocks[0];
  if (block.rows != group->size())
    throw std::runtime_error("every rank must make a Loader, but some have joined");
  std::vector<Report> reports;
  reports.reserve(static_cast<std::size_t>(block.rows));
  for (std::int64_t rank = 0; rank < block.rows; ++rank)
    reports.push_back(data::load<Report>(block.data.get(), rank));
  return reports;
}

std::vector<std::int64_t> counts_of(const std::vector<Report>& reports) {
  std::vector<std::int64_t> counts;
  for (const Report& report : reports) {
    if (report.rows < 0) throw std::runtime_error(concat("rank ", counts.size(), " could not load its rows"));
    if (report.batch_size != reports[0].batch_size || report.drop_last != reports[0].drop_last ||
        report.row_bytes != reports[0].row_bytes) {
      throw std::invalid_argument(
          concat("ranks 0 and ", counts.size(), " differ in batch_size, drop_last or the width of a row"));
    }
    counts.push_back(report.rows);
  }
  return counts;
}

}  // namespace

Loader::Loader(ArrowArrayStream* stream, const std::vector<std::vector<std::string>>& outputs,
               const LoaderOptions& options) {
  Contents contents{.seed = options.seed};
  try {
    contents.rows = data::pack_stream(stream, outputs, options);
  } catch (...) {
    exchange({}, options.group);  // So that no rank is left waiting.
    throw;
  }
  const Report own{static_cast<std::int64_t>(contents.rows->count()), options.batch_size,
                   options.drop_last ? 1 : 0,
                   static_cast<std::int64_t>(contents.rows->layout().fixed_bytes())};
  const std::vector<std::int64_t> counts = counts_of(exchange(own, options.group));
  contents.rank = options.group != nullptr ? static_cast<std::size_t>(options.group->rank()) : 0;
  contents.total_rows = std::accumulate(counts.begin(), counts.end(), std::int64_t{0});
  if (contents.total_rows == 0) throw std::invalid_argument("the data has zero rows");
  const auto [smallest, largest] = std::ranges::minmax(counts);
  for (int rank = 0; rank < std::ssize(counts); ++rank) {
    contents.plans.emplace_back(counts, rank, options.batch_size, largest - smallest <= 1, options.drop_last);
  }
  if (contents.plans[0].steps() == 0) {
    throw std::invalid_argument(concat("drop_last leaves zero steps: a rank has only ", smallest, " rows"));
  }
  contents_ = std::make_shared<const Contents>(std::move(contents));
}

std::int64_t Loader::rows() const { return static_cast<std::int64_t>(contents_->rows->count()); }
std::int64_t Loader::total_rows() const { return contents_->total_rows; }
std::int64_t Loader::steps() const { return contents_->plans[0].steps(); }
std::int64_t Loader::width(std::size_t output) const {
  return contents_->rows->layout().outputs().at(output).shape[0];
}

Epoch Loader::epoch(std::uint64_t number) const {
  std::optional<std::uint64_t> seed = contents_->seed;
  if (seed) seed = data::derive_seed(data::derive_seed(*seed, number), contents_->rank);
  return Epoch(std::make_unique<Epoch::State>(contents_, seed));
}

Epoch::Epoch(std::unique_ptr<State> state) : state_(std::move(state)) {}
Epoch::Epoch(Epoch&&) noexcept = default;
Epoch& Epoch::operator=(Epoch&&) noexcept = default;
Epoch::~Epoch() = default;

bool Epoch::next(Batch& batch) {
  // If the disk fails, the epoch ends rather than go on without the rows of this batch.
  std::unique_ptr<State> state = std::move(state_);
  if (!state || state->step == state->contents->plans[0].steps()) return false;
  const Loader::Contents& contents = *state->contents;
  const data::Layout& layout = contents.rows->layout();

  batch.rows = contents.plans[contents.rank].rows_at(state->step);
  batch.total_rows = 0;
  for (const data::BatchPlan& plan : contents.plans) batch.total_rows += plan.rows_at(state->step);
  batch.outputs.resize(layout.outputs().size());
  state->arrays.clear();
  for (std::size_t i = 0; i < batch.outputs.size(); ++i) {
    batch.outputs[i].resize(static_cast<std::size_t>(batch.rows * layout.outputs()[i].shape[0]));
    state->arrays.push_back(reinterpret_cast<std::byte*>(batch.outputs[i].data()));
  }
  data::gather(layout, state->cursor.next(static_cast<std::size_t>(batch.rows)), state->arrays);
  state->cursor.prefetch();
  ++state->step;
  state_ = std::move(state);
  return true;
}

}  // namespace roundel
