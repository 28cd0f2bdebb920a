#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>

#include "runtime/local_service.hpp"

namespace peerlane::node {

/// The spaces of ids, by the numbers that the runtime knows them by. A client's own space has that
/// client's number, and a named one a number that no client has. Thread-safe.
///
/// A named space whose clients have all gone is *abandoned*, and stays while it has messages. Past
/// `max_abandoned_bytes`, those that were abandoned first are dropped.
class Spaces {
 public:
  Spaces(runtime::Hosting& hosting, std::uint64_t max_abandoned_bytes)
      : hosting_(hosting), max_abandoned_bytes_(max_abandoned_bytes) {}

  /// `name` is not empty. Returns its number.
  std::uint64_t join(const std::string& name);
  /// Once the client's halves have settled. `client` is for the log.
  void leave(std::uint64_t number, const std::string& client);

  [[nodiscard]] static bool is_named(std::uint64_t number) noexcept {
    return number >= first_named;
  }
  /// Empty for a client's own, and for one that is no more.
  std::string name_of(std::uint64_t number);
  [[nodiscard]] std::uint64_t dropped_messages() const noexcept { return dropped_messages_; }

 private:
  static constexpr std::uint64_t first_named = std::uint64_t{1} << 63;

  struct Backlog {
    std::uint64_t messages = 0;
    std::uint64_t bytes = 0;

    /// With about what it takes to hold the messages and their space.
    [[nodiscard]] std::uint64_t cost() const noexcept { return bytes + 256 * messages + 4096; }
  };
  struct Space {
    std::string name;
    std::uint64_t clients = 0;
    std::uint64_t abandonment = 0;  ///< Its key in `abandoned_`, or 0.
    Backlog backlog{};              ///< While it is abandoned.
  };

  Backlog backlog_of(std::uint64_t number);
  void erase(std::uint64_t number);
  void reclaim(Space& space);

  runtime::Hosting& hosting_;
  const std::uint64_t max_abandoned_bytes_;
  std::atomic<std::uint64_t> dropped_messages_{0};
  std::mutex mutex_;
  std::map<std::string, std::uint64_t> numbers_;
  std::map<std::uint64_t, Space> named_;
  std::map<std::uint64_t, std::uint64_t> abandoned_;  ///< Their numbers, oldest first.
  std::uint64_t abandoned_bytes_ = 0;
  std::uint64_t abandonments_ = 0;
  std::uint64_t next_number_ = first_named;
};

}  // namespace peerlane::node
