#include "tools/cli/unpaired_halves.hpp"

#include <fmt/format.h>

#include <map>
#include <nlohmann/json.hpp>

#include "base/failure.hpp"

namespace peerlane::cli {
namespace {

/// Those of one runtime that wait for the same.
struct Halves {
  [[nodiscard]] std::string partners_call() const {
    return fmt::format("{}{}", sends ? "receive" : "send", is_message ? "_message" : "");
  }

  std::string peer;  ///< Empty for the runtime itself, and for `any_peer`.
  std::uint64_t id;
  bool sends;
  bool is_message;
  const Json* oldest;
  std::uint64_t count = 0;
};

struct Party {
  explicit Party(const Json& answer) : status(answer), name(answer.at("name")) {
    for (const Json& each : status.at("pending")) {
      if (!each.at("unpaired").get<bool>()) continue;
      const Halves like{each.at("peer"), each.at("id"), each.at("side") == "send",
                        each.at("message"), &each};
      auto found = std::ranges::find_if(unpaired, [&](const Halves& other) {
        return other.id == like.id && other.oldest->at("operation") == each.at("operation") &&
               other.oldest->at("client") == each.at("client");
      });
      ++(found != unpaired.end() ? *found : unpaired.emplace_back(like)).count;
    }
  }

  [[nodiscard]] bool is_listed_whole() const {
    return status.at("pending").size() == status.at("pending_operations");
  }

  /// Empty if it is connected with that peer.
  [[nodiscard]] std::string trouble_with(const std::string& peer) const {
    for (const Json& each : status.at("peers")) {
      if (each.at("name") != peer || each.at("state") == "connected") continue;
      const std::string reason = each.at("trouble");
      return fmt::format("to {} it is {}{}", quote(name), each.at("state").get<std::string>(),
                         reason.empty() ? "" : " [" + reason + "]");
    }
    return "";
  }

  const Json& status;
  const std::string name;
  std::vector<Halves> unpaired;
};

/// What `other` waits with that may have been meant as the partner: all that is with `own`, and
/// what has the right id but another peer.
std::string near_misses(const Halves& halves, const Party& own, const Party& other) {
  constexpr std::size_t max_named = 3;
  std::vector<std::string> names;
  for (const Halves& each : other.unpaired) {
    if (each.peer == own.name || (each.id == halves.id && each.sends != halves.sends))
      names.push_back(each.oldest->at("operation"));
  }
  if (names.empty()) return "";
  const std::size_t named = std::min(names.size(), max_named);
  return fmt::format("; it waits with {}{}", fmt::join(std::span(names).first(named), ", "),
                     named < names.size() ? fmt::format(" and {} more", names.size() - named) : "");
}

/// Where the partner is missing, which is null if that is not known, and why.
std::pair<Json, std::string> find_partner(const Halves& halves, const Party& own,
                                          const Party* other) {
  if (halves.peer.empty())
    return {halves.is_message ? Json() : Json(own.name),
            "it waits for " + halves.oldest->at("waits_for").get<std::string>()};
  const std::string who = quote(halves.peer);
  const std::string trouble = own.trouble_with(halves.peer);
  const std::string connection = trouble.empty() ? "" : "; " + trouble;
  if (other == nullptr)
    return {{}, fmt::format("{} is not among those that have answered{}", who, connection)};

  const std::string partner = fmt::format("{} {} {} {}", halves.partners_call(), halves.id,
                                          halves.sends ? "from" : "to", quote(own.name));
  const bool is_posted = std::ranges::any_of(other->status.at("pending"), [&](const Json& each) {
    return each.at("peer") == own.name && each.at("id") == halves.id &&
           each.at("message") == halves.is_message &&
           each.at("side") == (halves.sends ? "receive" : "send") &&
           (halves.is_message || each.at("unpaired") == true);
  });
  if (is_posted)
    return {{},
            fmt::format("{} has posted {}, but the two have not met{}", who, partner,
                        trouble.empty() ? " yet" : connection)};
  if (!other->is_listed_whole())
    return {{}, fmt::format("{} lists no {}, but has more than it lists", who, partner)};
  return {halves.peer, fmt::format("{} has posted no {}{}{}", who, partner,
                                   near_misses(halves, own, *other), connection)};
}

}  // namespace

Json find_unpaired(const Json& statuses) {
  std::vector<Party> parties;
  std::map<std::string, std::size_t> by_name;
  for (const Json& status : statuses) {
    if (status.contains("error")) continue;
    const std::string name = status.at("name");
    if (const auto [first, is_new] = by_name.try_emplace(name, parties.size()); !is_new)
      raise(Errc::invalid_argument,
            "{} and {} are both called {}; give one address of each runtime",
            parties[first->second].status.at("url").get<std::string>(),
            status.at("url").get<std::string>(), quote(name));
    parties.emplace_back(status);
  }

  Json list = Json::array();
  for (const Party& own : parties) {
    for (const Halves& halves : own.unpaired) {
      const auto other = by_name.find(halves.peer);
      const auto [missing_on, finding] =
          find_partner(halves, own, other != by_name.end() ? &parties[other->second] : nullptr);
      Json& entry = list.emplace_back(Json{{"runtime", own.name}});
      for (const char* key : {"operation", "side", "id", "peer", "message", "client", "age_s"})
        entry[key] = halves.oldest->at(key);
      entry.update({{"count", halves.count}, {"missing_on", missing_on}, {"finding", finding}});
    }
  }
  return list;
}

}  // namespace peerlane::cli
