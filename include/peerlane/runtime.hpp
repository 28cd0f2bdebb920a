#pragma once

#include <peerlane/buffer.hpp>
#include <peerlane/detail/fwd.hpp>
#include <peerlane/device.hpp>
#include <peerlane/limits.hpp>
#include <peerlane/memory.hpp>
#include <peerlane/one_sided.hpp>
#include <peerlane/peers.hpp>
#include <peerlane/plan.hpp>
#include <peerlane/status.hpp>
#include <peerlane/transfer.hpp>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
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
  /// What its peers call it: up to 255 bytes. It needs one to have peers.
  std::string name{};
  /// `unix:PATH` or `tcp://HOST:PORT`, where port 0 picks a free one. Empty, it does not listen.
  std::string listen{};
  /// Bytes that TCP needs both ends to know; white space at their end does not count. They are
  /// never sent or logged.
  std::string secret{};
  std::optional<Tls> tls{};
  /// A peer whose link is cut for so long is lost. It is also how long a half with the default
  /// timeout waits for a lost peer, and how long `close` waits for transfers with peers.
  Timeout peer_timeout = std::chrono::seconds(10);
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

  /// Calls `post`, and makes a plan of the launches, fills, copies, sends, receives, gets and puts
  /// that this thread posts to this runtime meanwhile. None of them runs, so their futures are
  /// empty. Other operations throw `invalid_argument` there.
  [[nodiscard]] Plan record(const std::function<void()>& post) const;

  /// The route that allocated memory takes from one device to another.
  [[nodiscard]] RouteInfo route(const Device& from, const Device& to) const;

  /// Where it listens, as `add_peer` takes it; or empty.
  [[nodiscard]] std::string address() const;
  /// Connects to the runtime of that name, now or once it is there, and again whenever it has been
  /// lost. With no address, it waits for that one to connect. Never blocks. A second call changes
  /// the address for later connections.
  void add_peer(std::string_view name, std::string_view address = {}) const;
  /// Ends the connection, fails its halves with `peer_lost`, and drops its turns and messages. If
  /// the peer calls again, each side takes the other for restarted.
  void remove_peer(std::string_view name) const;
  /// All that are known, by name.
  [[nodiscard]] std::vector<PeerInfo> peers() const;
  /// Calls `callback` on the callback thread for each peer that is connected now, and then whenever
  /// one connects or is lost, in that peer's order. One that has restarted connects with a higher
  /// incarnation. What it throws is logged.
  // NOLINTNEXTLINE(modernize-use-nodiscard): most never cancel
  Subscription on_peer(std::function<void(const PeerInfo&)> callback) const;

  /// Up to 1 MiB of host data, which it has taken when it returns. Messages have ids of their own,
  /// and each id is a queue at the receiver: this settles once the peer has it.
  // NOLINTNEXTLINE(modernize-use-nodiscard): a future may be dropped
  Future<void> send_message(std::uint64_t id, std::span<const std::byte> bytes,
                            const MessageOptions& options = {}) const;
  /// Takes the next message of that id. If it times out, the message stays for the next call.
  [[nodiscard]] MessageFuture receive_message(std::uint64_t id,
                                              const MessageOptions& options = {}) const;

  /// Lets peers access any view under a name of 1 to 255 bytes, once the work that is queued on it
  /// has succeeded. It holds the memory until it is withdrawn, or the runtime closes. A name that
  /// is taken throws.
  // NOLINTNEXTLINE(modernize-use-nodiscard): it may last as long as the runtime
  Exposure expose(std::string_view name, const Buffer& buffer,
                  const ExposeOptions& options = {}) const;
  /// All that a peer exposes under that name, or this runtime if `peer` is empty. It waits for a
  /// connection as a message does, and then fails with `not_found` if there is no such exposure.
  [[nodiscard]] Future<Remote> remote(std::string_view peer, std::string_view name,
                                      const RemoteOptions& options = {}) const;

  /// Holds a contiguous buffer under a name of 1 to 255 bytes, until `drop` or until the runtime,
  /// or its node, ends. All clients of a node share the names. One that is taken throws.
  void keep(std::string_view name, const Buffer& buffer) const;
  /// These two throw `not_found`. Handles that `open` has given stay valid after `drop`.
  [[nodiscard]] Buffer open(std::string_view name) const;
  void drop(std::string_view name) const;

  /// Every unfinished operation, in call order.
  [[nodiscard]] std::vector<Pending> pending() const;

  /// Drops the turns kept by halves and messages of `id` that failed unpaired, on both sides. Those
  /// that still wait stay.
  void forget(std::uint64_t id, std::string_view peer = {}) const;

  [[nodiscard]] Stats stats() const;

  /// Writes a timeline of the operations, which Perfetto opens, until `stop_trace`, `close` or the
  /// next call of this. It never overwrites: if `run.pftrace` exists, it takes `run.1.pftrace`, and
  /// so on. Returns the path that it took. A node's client gets `unavailable`.
  // NOLINTNEXTLINE(modernize-use-nodiscard): most know the path
  std::string start_trace(std::string_view path) const;
  /// Completes the file, if there is one. Throws `unavailable` if writing it has failed.
  void stop_trace() const;

  /// Fails unpaired halves with `shutting_down`, lets all other work finish, and joins the threads.
  /// Transfers with peers get up to `peer_timeout`. Handles stay valid; new operations fail with
  /// `shutting_down`. May be called again.
  void close();

 private:
  friend struct detail::Handles;

  // The second argument keeps `Runtime({})` from being ambiguous.
  Runtime(std::shared_ptr<detail::Service> service, std::nullptr_t) noexcept
      : service_(std::move(service)) {}

  std::shared_ptr<detail::Service> service_;
};

}  // namespace peerlane
