// One-sided access: a runtime exposes a buffer, and its peers get from it and put into it.
#pragma once

#include <peerlane/detail/fwd.hpp>
#include <peerlane/future.hpp>
#include <peerlane/stream.hpp>
#include <peerlane/timeout.hpp>
#include <peerlane/transfer.hpp>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

namespace peerlane {

struct ExposeOptions {
  /// Whether peers may `put` too.
  bool writable = false;
  /// Peers find the exposure only after what this stream holds at the call.
  Stream stream{};
};

/// The owner's handle to a buffer that it has exposed. Thread-safe. Dropping it withdraws nothing.
class Exposure {
 public:
  /// Of nothing; `withdraw` throws `invalid_argument`.
  Exposure() noexcept = default;

  /// Frees the name at once, and fails the accesses that are under way with `not_found`. Once the
  /// future has succeeded, none runs or starts. May be called again.
  Future<void> withdraw() const;  // NOLINT(modernize-use-nodiscard): a future may be dropped

 private:
  friend struct detail::Handles;

  std::shared_ptr<detail::Service> service_;
  std::uint64_t id_ = 0;
};

/// Bytes of one exposure, for `Device::get` and `Device::put`. A cheap, thread-safe handle, which
/// keeps nothing of the owner's alive. Its views are those of a `Buffer`.
class Remote {
 public:
  /// Of nothing; operations refuse it.
  Remote() noexcept = default;

  [[nodiscard]] std::uint64_t size() const noexcept { return exposed_ ? size_ : 0; }
  /// Empty for this runtime.
  [[nodiscard]] std::string peer() const;
  [[nodiscard]] std::string name() const;
  [[nodiscard]] bool writable() const;
  /// That of the peer which has exposed it, as `Runtime::peers` shows it; 0 for this runtime.
  [[nodiscard]] std::uint64_t incarnation() const;

  [[nodiscard]] Remote slice(std::uint64_t offset, std::uint64_t bytes) const;
  [[nodiscard]] Remote strided(const std::vector<std::uint64_t>& shape,
                               const std::vector<std::int64_t>& byte_strides,
                               std::uint64_t element_bytes, std::uint64_t origin = 0) const;
  [[nodiscard]] Remote blocks(std::uint64_t block_bytes, std::vector<std::uint64_t> indices) const;
  template <class Indices, class = std::enable_if_t<std::is_integral_v<std::remove_cvref_t<
                               decltype(*std::begin(std::declval<const Indices&>()))>>>>
  [[nodiscard]] Remote blocks(std::uint64_t block_bytes, const Indices& indices) const {
    return blocks(block_bytes, std::vector<std::uint64_t>(std::begin(indices), std::end(indices)));
  }
  [[nodiscard]] Remote ranges(const std::vector<std::uint64_t>& offsets,
                              const std::vector<std::uint64_t>& sizes) const;

 private:
  friend struct detail::Handles;

  std::shared_ptr<detail::Service> service_;
  std::shared_ptr<const detail::Exposed> exposed_;
  std::shared_ptr<const detail::Layout> layout_;
  std::uint64_t offset_ = 0;  ///< In the exposure, if there is no layout.
  std::uint64_t size_ = 0;
};

/// A view of one or more views of one exposure, one after another.
[[nodiscard]] Remote concat(std::span<const Remote> views);
// As a template, it leaves `concat({})` to that of buffers.
template <class = void>
[[nodiscard]] Remote concat(std::initializer_list<Remote> views) {
  return concat(std::span(views.begin(), views.size()));
}

/// Options of `Runtime::remote`.
struct RemoteOptions {
  /// Counted from the call; `forever` is allowed.
  Timeout timeout = Timeout::unless_lost(std::chrono::minutes(10));
};

/// A message for the owner of an exposure, which takes it with `receive_message(id)`.
struct Notification {
  std::uint64_t id = 0;
  /// Up to 1 MiB, which the call has taken when it returns.
  std::span<const std::byte> bytes{};
};

/// Options of `get` and `put`. The first three are as `TransferOptions` has them.
struct AccessOptions {
  Stream stream{};
  Timeout timeout = Timeout::unless_lost(std::chrono::minutes(10));
  std::optional<Route> route{};
  /// Sent once the bytes have landed, and never otherwise. The access then succeeds only once the
  /// owner has it.
  std::optional<Notification> notify{};
};

}  // namespace peerlane
