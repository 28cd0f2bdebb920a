#pragma once

#include <peerlane/buffer.hpp>
#include <peerlane/detail/fwd.hpp>
#include <peerlane/device.hpp>
#include <peerlane/limits.hpp>
#include <peerlane/memory.hpp>
#include <peerlane/status.hpp>
#include <peerlane/transfer.hpp>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace peerlane {

struct RuntimeOptions {
  /// `cuda:N` and `cuda:GPU-<uuid>` use the GPU's primary context; with `/private` after them they
  /// make their own. `host` is a CPU device. A name may repeat: each mention is its own device.
  std::vector<std::string> devices{};
  Limits limits{};
  /// Where compiled kernels are kept; empty for nowhere. By default PEERLANE_CACHE_DIR, else
  /// `peerlane` in the user's cache directory.
  std::optional<std::string> cache_dir{};
  /// Logs each compile, with its options and source.
  bool log_compiles = false;
  Alignment alignment{};
};

/// Owns the device servers and the coordinator. Thread-safe, and independent of other runtimes.
/// In a forked child, calls on an inherited runtime or its handles throw `unavailable`.
class Runtime {
 public:
  /// Opens the named devices and no others, and probes the routes between them.
  explicit Runtime(const RuntimeOptions& options);
  Runtime(Runtime&& other) noexcept = default;
  Runtime& operator=(Runtime&& other) noexcept;
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  /// Closes.
  ~Runtime();

  [[nodiscard]] std::size_t device_count() const;
  [[nodiscard]] Device device(std::size_t index) const;

  /// A send of `from` and a receive into `to`, paired with each other alone.
  // NOLINTNEXTLINE(modernize-use-nodiscard): a future may be dropped
  Transfer copy(const Buffer& from, const Buffer& to, const TransferOptions& options = {}) const;

  /// The route that allocated memory takes from one device to another.
  [[nodiscard]] RouteInfo route(const Device& from, const Device& to) const;

  /// Every unfinished operation, in call order.
  [[nodiscard]] std::vector<Pending> pending() const;

  /// Drops the turns kept by halves of `id` that failed unpaired. Halves that still wait stay.
  void forget(std::uint64_t id, std::string_view peer = {}) const;

  [[nodiscard]] Stats stats() const;

  /// Fails unpaired halves with `shutting_down`, lets all other work finish, and joins the threads.
  /// Handles stay valid; new operations fail with `shutting_down`. May be called again.
  void close();

 private:
  std::shared_ptr<detail::Service> service_;
};

}  // namespace peerlane
