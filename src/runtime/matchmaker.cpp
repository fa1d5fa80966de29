#include "runtime/matchmaker.h"

#include <algorithm>

#include "base/ranks.h"
#include "base/text.h"
#include "runtime/validate.h"

namespace roundel::runtime {
namespace {

bool has_offer(const std::vector<Offer>& offers, int rank) {
  return std::ranges::binary_search(offers, rank, {}, &Offer::rank);
}

}  // namespace

std::vector<Order> Matchmaker::hear(int rank, Announcement announcement) {
  require_member("rank", rank, ranks_);
  // It crossed the order to resume. Its sender will run those requests directly.
  if (announcement.epoch != epoch_) return {};

  std::vector<Order> orders;
  const auto settle = [&](auto entry) {
    const std::vector<Offer>& offers = entry->second.offers;
    if (offers.size() + joined_.size() < ranks_.size() || !missing_from(entry->second).empty())
      return ++entry;
    orders.push_back(order_for(entry->second));
    return entries_.erase(entry);
  };
  for (Signature& signature : announcement.requests) {
    if (signature.kind == Kind::kJoin) {
      joined_[rank] = signature.finished;
      last_joined_ = rank;
      for (auto entry = entries_.begin(); entry != entries_.end();) entry = settle(entry);
      continue;
    }
    const auto entry = entries_.try_emplace(signature.key).first;
    std::vector<Offer>& offers = entry->second.offers;
    offers.insert(std::ranges::lower_bound(offers, rank, {}, &Offer::rank), {rank, std::move(signature)});
    settle(entry);
  }
  if (joined_.size() == ranks_.size()) {
    const bool all_finished = std::ranges::all_of(joined_, [](const auto& member) { return member.second; });
    orders.push_back({channel_, Order::kRelease, {}, {}, true, last_joined_, all_finished});
    joined_.clear();
  }
  conclude(orders);
  return orders;
}

// The negotiation ends even if ranks have joined. They begin another.
std::vector<Order> Matchmaker::abandon(const std::string& reason) {
  if (entries_.empty()) return {};
  std::vector<Order> orders{{.channel = channel_, .type = Order::kAbandon, .error = reason}};
  for (auto& [key, entry] : entries_)
    std::ranges::move(entry.offers, std::back_inserter(orders.back().abandoned));
  entries_.clear();
  joined_.clear();
  conclude(orders);
  return orders;
}

std::vector<Stall> Matchmaker::stalls() const {
  std::vector<Stall> stalls;
  for (const auto& [key, entry] : entries_) {
    Stall& stall = stalls.emplace_back(
        Stall{label_of(entry.offers.front().signature.kind, key.name), {}, missing_from(entry), entry.since});
    for (const Offer& offer : entry.offers) stall.waiting.push_back(offer.rank);
  }
  return stalls;
}

std::vector<int> Matchmaker::missing_from(const Entry& entry) const {
  std::vector<int> missing;
  for (const int rank : ranks_) {
    if (!joined_.contains(rank) && !has_offer(entry.offers, rank)) missing.push_back(rank);
  }
  return missing;
}

Order Matchmaker::order_for(const Entry& entry) const {
  const Signature& signature = entry.offers.front().signature;
  std::vector<int> absent;
  std::ranges::copy_if(ranks_, std::back_inserter(absent),
                       [&](int rank) { return !has_offer(entry.offers, rank); });

  std::string error = describe_disagreement(entry.offers);
  const std::string label = label_of(signature.kind, signature.key.name);
  const char* const reason = " joined or returned from the job's function";
  if (error.empty() && !absent.empty() && signature.divided != 0) {
    error = concat(label, " is sharded and needs every rank, but ", name_ranks(absent),
                   absent.size() == 1 ? " has" : " have", reason);
  }
  if (error.empty() && signature.kind == Kind::kBroadcast && !has_offer(entry.offers, signature.root)) {
    error = concat(label, " cannot run: its root, rank ", signature.root, ", has", reason);
  }
  if (error.empty() && !absent.empty() &&
      (signature.kind == Kind::kAlltoall || signature.kind == Kind::kReducescatter)) {
    error = concat(label, " has rows for every rank, but ", name_ranks(absent),
                   absent.size() == 1 ? " has" : " have", reason);
  }
  return {channel_, error.empty() ? Order::kRun : Order::kDisagree, signature, error, absent.empty()};
}

void Matchmaker::conclude(std::vector<Order>& orders) {
  if (orders.empty() || !entries_.empty() || !joined_.empty()) return;
  orders.back().resume = true;
  ++epoch_;
}

}  // namespace roundel::runtime
