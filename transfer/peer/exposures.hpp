#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "device/device_server.hpp"
#include "views/manifest.hpp"

namespace peerlane::net {
struct RdmaRegion;
}

namespace peerlane::transfer {

class Peer;

/// Bytes that peers may access. Whatever may still touch them holds this, and any thread may drop
/// it under any lock.
struct Exposure {
  /// Why that access is refused; or null. `size` is what its caller takes the exposure's to be.
  [[nodiscard]] Failure refusal(std::uint64_t size, bool writes) const;

  std::uint64_t id = 0;
  std::string name;
  bool writable = false;
  std::uint64_t client = 0;  ///< The `Tenant::number` of its owner.
  std::uint64_t space = 0;   ///< Of its owner's messages.
  device::DeviceServer* server = nullptr;
  std::size_t device_index = 0;
  Selection view;
  backend::Reach reach;
  Manifest manifest;
  memory::Registrations segments;                   ///< None unless a peer can map them all.
  std::shared_ptr<const net::RdmaRegion> region{};  ///< If an RDMA adapter can reach it.
};

using ExposurePtr = std::shared_ptr<const Exposure>;

/// For an access to an exposure that is not there any more.
Failure withdrawn_failure();

/// A runtime's exposures, from `expose` until nothing holds them. Thread-safe, under any lock.
class Exposures {
 public:
  /// The peers that have asked for an exposure, and so must hear what becomes of it.
  using Users = std::set<std::weak_ptr<Peer>, std::owner_less<>>;
  struct Found {
    ExposurePtr exposure;
    bool is_open = false;  ///< Else the work before it has not finished.
  };

  /// `limit` is for each client.
  explicit Exposures(std::uint64_t limit) : limit_(limit) {}

  /// Ids begin at random, so that those of a restarted runtime name nothing of this one's.
  std::uint64_t next_id();
  /// For one that is about to be made, and will `end` whether it is added or not.
  void begin(std::uint64_t id);
  /// Throws if its name is taken, its owner has too many, or this is closed.
  void add(ExposurePtr exposure);
  /// The work before it has finished; with a `failure`, nobody may access it.
  Users open(std::uint64_t id, const Failure& failure);
  /// Frees its name, and lets go of it.
  Users remove(std::uint64_t id);
  /// Once nothing holds it.
  void end(std::uint64_t id);
  /// Keeps `then` for `end` to call. False, and does not, if that has come already.
  bool await_end(std::uint64_t id, std::function<void()> then);

  // These throw what the access or the look-up fails with.
  Found find(std::string_view name, const std::weak_ptr<Peer>& user);
  Found find(std::uint64_t id, const std::weak_ptr<Peer>& user);
  ExposurePtr find_open(std::uint64_t id, const std::weak_ptr<Peer>& user);

  /// Its `client`, unless it has been removed.
  std::optional<std::uint64_t> owner_of(std::uint64_t id);
  /// Those that have not been removed.
  std::vector<ExposurePtr> list();
  /// Refuses new ones. Returns all that have not ended.
  std::vector<std::uint64_t> close();

 private:
  struct Entry {
    ExposurePtr exposure;  ///< Null until it is added, and once it is removed.
    bool is_open = false;
    Failure failure{};
    Users users{};
    std::vector<std::function<void()>> at_end{};
  };

  static Found use(Entry& entry, const std::weak_ptr<Peer>& user);

  const std::uint64_t limit_;
  SpinMutex mutex_;
  std::uint64_t last_id_ = 0;
  std::map<std::uint64_t, Entry> entries_;
  std::map<std::string, std::uint64_t, std::less<>> ids_;
  std::map<std::uint64_t, std::uint64_t> counts_;  ///< By client.
  bool closed_ = false;
};

}  // namespace peerlane::transfer
