#include "runtime/timeline.h"

#include <algorithm>
#include <cctype>
#include <iomanip>
#include <stdexcept>
#include <system_error>

#include "base/text.h"
#include "runtime/signature.h"

namespace roundel::runtime {
namespace {

// Written after every event and overwritten by the next, so the file is whole even if the job is killed.
constexpr std::string_view kEnding = "\n]\n";

std::string json_string(std::string_view text) {
  std::ostringstream out;
  out << '"' << std::hex << std::setfill('0');
  for (const unsigned char letter : text) {
    if (letter < ' ' || letter == '"' || letter == '\\') {
      out << "\\u" << std::setw(4) << static_cast<int>(letter);
    } else {
      out << letter;
    }
  }
  return out.str() + '"';
}

std::string upper(std::string_view text) {
  std::string result(text);
  for (char& letter : result) letter = static_cast<char>(std::toupper(letter));
  return result;
}

std::string arguments(const Request& request) {
  if (request.tensors.size() != 1) return concat(R"({"tensors":)", request.tensors.size(), '}');
  const Tensor& tensor = request.tensors.front();
  return concat(R"({"dtype":")", name_of(tensor.dtype), R"(","shape":[)", join(tensor.shape), "]}");
}

}  // namespace

void Timeline::start(const std::string& path, bool mark_cycles) {
  const std::lock_guard lock(mutex_);
  mark_cycles_ = mark_cycles;
  if (active_ && path == path_) return;
  std::ofstream file(path);
  if (!file) {
    throw std::invalid_argument(
        concat("cannot write the timeline to ", path, ": ", std::generic_category().message(errno)));
  }
  file_ = std::move(file);
  path_ = path;
  lanes_.clear();
  origin_ = net::Clock::now();
  const auto since_epoch = std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1);
  file_ << R"([{"ph":"M","pid":0,"name":"process_name","args":{"name":"Roundel",)"
        << R"("start_time_since_epoch_in_micros":)" << since_epoch << "}}" << kEnding << std::flush;
  active_ = true;
}

void Timeline::stop() {
  const std::lock_guard lock(mutex_);
  active_ = false;
  file_.close();
}

void Timeline::record(const Request& request, Time submitted, Time started) {
  if (started == Time{}) return;
  const Time ended = net::Clock::now();
  const std::lock_guard lock(mutex_);
  if (!active_) return;
  Lane& lane = lane_of(request);
  // Spans in one lane may not overlap.
  started = std::max(started, lane.free_from);
  submitted = std::clamp(submitted, lane.free_from, started);
  lane.free_from = std::max(ended, started);
  const auto span = [&](const std::string& name, Time from, Time to) {
    append(concat(std::fixed, std::setprecision(3), R"({"ph":"X","pid":0,"tid":)", lane.id, R"(,"name":")",
                  name, R"(","ts":)", micros(from), R"(,"dur":)", micros(to) - micros(from), R"(,"args":)",
                  arguments(request), '}'));
  };
  const std::string kind = upper(name_of(request.kind));
  span("NEGOTIATE_" + kind, submitted, started);
  span(kind, started, lane.free_from);
  if (mark_cycles_) {
    append(concat(std::fixed, std::setprecision(3), R"({"ph":"i","s":"g","pid":0,"name":"CYCLE_START","ts":)",
                  micros(started), '}'));
  }
}

Timeline::Lane& Timeline::lane_of(const Request& request) {
  const std::string name = concat(name_of(request.kind), '.', request.name.empty() ? "noname" : request.name);
  const auto [entry, is_new] = lanes_.try_emplace(name, Lane{lanes_.size() + 1, origin_});
  if (is_new) {
    append(concat(R"({"ph":"M","pid":0,"tid":)", entry->second.id, R"(,"name":"thread_name","args":{"name":)",
                  json_string(name), "}}"));
  }
  return entry->second;
}

double Timeline::micros(Time time) const {
  return std::chrono::duration<double, std::micro>(time - origin_).count();
}

void Timeline::append(const std::string& event) {
  file_.seekp(-std::ssize(kEnding), std::ios::cur);
  file_ << ",\n" << event << kEnding << std::flush;
}

}  // namespace roundel::runtime
