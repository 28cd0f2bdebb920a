#pragma once

#include <atomic>
#include <boost/unordered/unordered_flat_map.hpp>
#include <boost/unordered/unordered_flat_set.hpp>
#include <variant>

#include "base/spin.hpp"
#include "client/wire.hpp"
#include "node/node_state.hpp"

namespace peerlane::node {

/// One client's handles, and its limits on them. A handle is the serial of the request that made
/// it. Confined to the client's thread, but for kernels and the counts.
class HandleTable {
 public:
  using Kernels = std::vector<Kernel>;

  explicit HandleTable(NodeState& node) : node_(node), limits_(node.config.limits) {}

  /// These throw `not_found` for what it does not hold, and `invalid_argument` for a range outside.
  [[nodiscard]] Buffer buffer(const client::Ref& ref) const;
  [[nodiscard]] Kernel kernel(std::uint64_t handle, std::uint64_t entry) const;
  [[nodiscard]] Plan plan(std::uint64_t handle) const;

  /// Before something is made: throws `resource_limit` if there is no room for so many more.
  void check_room(std::uint64_t count = 1) const;
  /// The same for so many pieces beside those of its views.
  void check_pieces(std::uint64_t pieces) const;
  /// It counts against `account` while it lives, through queued work or `keep` too.
  const Buffer& allocate(std::uint64_t handle, const Device& device, std::uint64_t bytes,
                         const AllocateOptions& options, const AccountPtr& account);
  const Buffer& add(std::uint64_t handle, Buffer buffer);
  /// Each call counts as a handle. The views and the modules that it holds count once more, since
  /// their own handles may go.
  void add(std::uint64_t handle, Plan plan);
  /// What a plan may list for it.
  static std::uint64_t pieces_of(const detail::Call& call);

  /// Returns the id of what `make` exposes. The view counts against the client until
  /// `forget_exposure`; until then, `release_all` withdraws it.
  std::uint64_t expose(const Buffer& buffer, const std::function<Exposure()>& make);
  void forget_exposure(std::uint64_t id);

  /// `number` is the client's for it. `release_all` cancels those that are left.
  void subscribe(std::uint64_t number, std::function<void(const PeerInfo&)> tell);
  void unsubscribe(std::uint64_t number);

  /// Throws `resource_limit` if this client has its share of open ones.
  void start_profile(std::uint64_t handle, const Device& device, detail::Tenant* tenant);
  Future<std::chrono::nanoseconds> end_profile(std::uint64_t handle);

  /// Counts so many kernels until `add` or `release_kernels` follows.
  void reserve_kernels(std::uint64_t count);
  void release_kernels(std::uint64_t count) noexcept { kernel_count -= count; }
  void add(std::uint64_t handle, Kernels kernels);

  void release(std::uint64_t handle);
  void release_all();

  std::atomic<std::uint64_t> handle_count{0};
  std::atomic<std::uint64_t> kernel_count{0};

 private:
  struct HeldPlan {
    Plan plan;
    std::uint64_t calls = 0;
    std::uint64_t pieces = 0;
    std::uint64_t modules = 0;
  };

  template <class Kind>
  const Kind& find(std::uint64_t handle, const char* kind) const;

  NodeState& node_;
  const NodeLimits& limits_;
  boost::unordered_flat_map<std::uint64_t, std::variant<Buffer, Profile, HeldPlan>> held_;
  boost::unordered_flat_set<std::uint64_t> open_profiles_;
  /// With the pieces of their views.
  boost::unordered_flat_map<std::uint64_t, std::pair<Exposure, std::uint64_t>> exposures_;
  boost::unordered_flat_map<std::uint64_t, Subscription> subscriptions_;
  std::uint64_t view_pieces_ = 0;
  std::uint64_t planned_calls_ = 0;
  mutable SpinMutex kernels_mutex_;
  boost::unordered_flat_map<std::uint64_t, Kernels> kernels_;
};

}  // namespace peerlane::node
