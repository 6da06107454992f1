#include "runtime/parameters/resharder.h"

#include <algorithm>
#include <cstring>

#include "core/json.h"

namespace lathe {
namespace {

// Of one rank's range, in one exchange.
constexpr int64_t kMovedAtOnce = 1 << 18;

ElementRange chunk_at(const ElementRange& range, int64_t done) {
  return {range.first + std::min(done, range.count),
          std::clamp<int64_t>(range.count - done, 0, kMovedAtOnce)};
}

int64_t longest_of(const Resharder::Ranges& ranges) {
  return std::ranges::max(ranges, {}, &ElementRange::count).count;
}

void exchange_floats(Ranks& ranks, const std::vector<std::vector<float>>& out,
                     std::vector<std::vector<float>>& in) {
  std::vector<PeerMessage> messages(ranks.size());
  for (int rank = 0; rank < ranks.size(); ++rank)
    messages[rank] = {std::as_bytes(std::span(out[rank])), std::as_writable_bytes(std::span(in[rank]))};
  ranks.exchange(messages);
}

}  // namespace

// All replicas are split alike, so a rank hears only from its own.
Resharder::Resharder(const ParameterStore& store, const Mesh& mesh) : store_(store), mesh_(mesh) {
  Json mine = Json::array();
  for (int32_t i = 0; i < std::ssize(store.parameters()); ++i) {
    const Parameter& parameter = store.parameters()[i];
    const PartMap map(parameter);
    std::vector<int64_t> stripes;
    for (const Stripe& stripe : map.stripes()) stripes.insert(stripes.end(), {stripe.first, stripe.count});
    mine.push_back({map.period(), stripes, parameter.trained ? parameter.size() : 0,
                    store.sharding().splits(parameter) ? store.sharding().shard_size(parameter) : 0,
                    parameter.part.has_value()});
  }
  for (const std::string& theirs : mesh.replica().all_gather(to_line(mine))) {
    std::vector<Holding>& holdings = holdings_.emplace_back();
    for (const Json& h : parse_json(theirs, "another rank's parameters")) {
      std::vector<Stripe> stripes;
      for (size_t i = 0; i < h[1].size(); i += 2) stripes.push_back({h[1][i], h[1][i + 1]});
      holdings.push_back({PartMap(h[0].get<int64_t>(), std::move(stripes)), h[2], h[3], h[4]});
    }
  }
}

std::vector<int32_t> Resharder::trained() const {
  std::vector<int32_t> indices;
  for (int32_t i = 0; i < std::ssize(store_.parameters()); ++i) {
    if (std::ranges::any_of(holdings_, [&](const auto& of_rank) { return of_rank[i].size > 0; }))
      indices.push_back(i);
  }
  return indices;
}

const Resharder::Holding& Resharder::holding(int rank, int32_t parameter) const {
  const MeshPosition at = mesh_.position_of(rank);
  return holdings_[at.pipeline * mesh_.parallelism().tensor + at.tensor][parameter];
}

ElementRange Resharder::held_within(int rank, int32_t parameter, const ElementRange& whole) const {
  const Holding& h = holding(rank, parameter);
  const int64_t shard = h.shard_size * mesh_.position_of(rank).data;
  const int64_t first = std::max(h.map.count_below(whole.first), shard),
                end = std::min({h.map.count_below(whole.first + whole.count), h.size,
                                h.shard_size > 0 ? shard + h.shard_size : h.size});
  return {first, std::max<int64_t>(end - first, 0)};
}

// The nearest one, so that data parallelism alone sends nothing. A tied embedding and a shared KV head arrive
// more than once, with equal values.
bool Resharder::serves(int rank, int receiver, int32_t parameter) const {
  const Holding& h = holding(rank, parameter);
  const MeshPosition from = mesh_.position_of(rank), to = mesh_.position_of(receiver);
  return (h.shard_size > 0 || from.data == to.data) && (h.is_part || from.tensor == to.tensor);
}

void* Resharder::address_of(int32_t parameter, const Tensor& flat, int64_t own) const {
  return flat.address(
      0, store_.offset_of(parameter) + own - store_.held_by(mesh_.data().rank(), parameter).first);
}

// With data parallelism alone, each element has one sender, and arrives in its place in one exchange.
void Resharder::collect_unsplit(int32_t parameter, const Tensor& flat, const Ranges& wanted,
                                float* to) const {
  Ranks& ranks = mesh_.all();
  const int me = ranks.rank();
  const auto sent = [&](int from, int receiver) {
    return serves(from, receiver, parameter) ? held_within(from, parameter, wanted[receiver])
                                             : ElementRange();
  };
  const auto place_of = [&](const ElementRange& range) { return to + (range.first - wanted[me].first); };
  std::vector<std::vector<float>> out(ranks.size());
  std::vector<PeerMessage> messages(ranks.size());
  for (int rank = 0; rank < ranks.size(); ++rank) {
    if (const ElementRange mine = sent(me, rank); mine.count > 0) {
      out[rank].resize(rank == me ? 0 : mine.count);
      store_.backend().download(rank == me ? place_of(mine) : out[rank].data(),
                                address_of(parameter, flat, mine.first), 4 * mine.count);
      messages[rank].out = std::as_bytes(std::span(out[rank]));
    }
    if (const ElementRange theirs = sent(rank, me); rank != me && theirs.count > 0)
      messages[rank].in = std::as_writable_bytes(std::span(place_of(theirs), theirs.count));
  }
  ranks.exchange(messages);
}

void Resharder::collect(int32_t parameter, const Tensor& flat, const Ranges& wanted, float* to) const {
  if (mesh_.parallelism() == Parallelism()) return collect_unsplit(parameter, flat, wanted, to);
  Ranks& ranks = mesh_.all();
  const int me = ranks.rank();
  const auto sent = [&](int from, int receiver, int64_t done) {
    return serves(from, receiver, parameter) ? held_within(from, parameter, chunk_at(wanted[receiver], done))
                                             : ElementRange();
  };
  std::vector<std::vector<float>> out(ranks.size()), in(ranks.size());
  for (int64_t done = 0, longest = longest_of(wanted); done < longest; done += kMovedAtOnce) {
    for (int rank = 0; rank < ranks.size(); ++rank) {
      const ElementRange mine = sent(me, rank, done);
      out[rank].resize(mine.count);
      if (mine.count > 0)
        store_.backend().download(out[rank].data(), address_of(parameter, flat, mine.first), 4 * mine.count);
      in[rank].resize(sent(rank, me, done).count);
    }
    exchange_floats(ranks, out, in);
    for (int rank = 0; rank < ranks.size(); ++rank) {
      const ElementRange theirs = sent(rank, me, done);
      holding(rank, parameter)
          .map.each_run(theirs.first, theirs.first + theirs.count,
                        [&](int64_t own, int64_t whole, int64_t count) {
                          std::copy_n(&in[rank][own - theirs.first], count, to + (whole - wanted[me].first));
                        });
    }
  }
}

void Resharder::deliver(int32_t parameter, const Tensor& flat, const Ranges& offered,
                        const std::byte* from) const {
  Ranks& ranks = mesh_.all();
  const int me = ranks.rank();
  std::vector<std::vector<float>> out(ranks.size()), in(ranks.size());
  for (int64_t done = 0, longest = longest_of(offered); done < longest; done += kMovedAtOnce) {
    for (int rank = 0; rank < ranks.size(); ++rank) {
      const ElementRange theirs = held_within(rank, parameter, chunk_at(offered[me], done));
      out[rank].resize(theirs.count);
      holding(rank, parameter)
          .map.each_run(theirs.first, theirs.first + theirs.count,
                        [&](int64_t own, int64_t whole, int64_t count) {
                          std::memcpy(&out[rank][own - theirs.first], from + 4 * (whole - offered[me].first),
                                      4 * count);
                        });
      in[rank].resize(held_within(me, parameter, chunk_at(offered[rank], done)).count);
    }
    exchange_floats(ranks, out, in);
    for (int rank = 0; rank < ranks.size(); ++rank) {
      const ElementRange mine = held_within(me, parameter, chunk_at(offered[rank], done));
      if (mine.count > 0)
        store_.backend().upload(address_of(parameter, flat, mine.first), in[rank].data(), 4 * mine.count);
    }
  }
}

void Resharder::on_first_rank(const std::function<void(const ReadWhole&)>& reader) const {
  constexpr double kNoMore = -1;
  Ranks& ranks = mesh_.all();
  const auto gather = [&](int32_t parameter) {
    Ranges wanted(ranks.size());
    wanted.front() = {0, store_.parameters()[parameter].whole().size()};
    std::vector<float> values(wanted[ranks.rank()].count);
    collect(parameter, store_.trained(), wanted, values.data());
    return values;
  };
  if (ranks.rank() == 0) {
    reader([&](int32_t parameter) {
      ranks.max(parameter);
      return gather(parameter);
    });
  }
  for (double next; (next = ranks.max(kNoMore)) != kNoMore;) gather(static_cast<int32_t>(next));
}

}  // namespace lathe
