#pragma once

#include <boost/container/small_vector.hpp>
#include <boost/intrusive/list_hook.hpp>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/completion.hpp"
#include "client/codec.hpp"
#include "views/remote_view.hpp"

namespace peerlane::client {

/// One call to the node. It has started once the node has taken it.
struct Request final : detail::Completion, boost::intrusive::list_base_hook<> {
  static constexpr std::size_t no_device = ~std::size_t{0};

  /// Where the bytes of a read go.
  struct Landing {
    std::shared_ptr<std::byte> memory;  ///< Null if it is the caller's.
    std::vector<std::span<std::byte>> parts;
    std::uint64_t missing = 0;
  };

  [[nodiscard]] std::vector<Bytes> bytes() const override {
    std::vector<Bytes> results;
    for (const std::span<std::byte> part : landing->parts)
      results.emplace_back(std::shared_ptr<const std::byte>(landing->memory, part.data()),
                           part.size());
    return results;
  }
  [[nodiscard]] Message message() const override;
  [[nodiscard]] std::shared_ptr<const detail::Exposed> exposed() const override;
  [[nodiscard]] Report report() const override { return Decoder(answer).next<Report>(); }
  [[nodiscard]] std::chrono::nanoseconds device_time() const override {
    return Decoder(answer).next<std::chrono::nanoseconds>();
  }

  Type type = Type::heartbeat;
  bool is_confirmed = false;
  bool was_refused = false;  ///< And so had no effect.
  std::uint64_t serial = 0;
  std::size_t device = no_device;  ///< Whose `sync` covers it.
  /// Theirs do too: that of a copy's source, and the others of a run.
  boost::container::small_vector<std::size_t, 1> other_devices;
  std::unique_ptr<Landing> landing;
  std::string answer;
};

struct DropRequest {
  void operator()(Request* request) const noexcept {
    if (request->release()) delete request;
  }
};
/// One reference.
using RequestPtr = std::unique_ptr<Request, DropRequest>;

/// As the protocol has an *exposure*.
std::string encoded_exposure(const detail::Exposed& exposed, const Manifest* manifest);
/// Throws `invalid_argument`.
std::shared_ptr<const detail::Exposed> decode_exposure(Decoder& in);

/// Room for parts of these sizes, each aligned as a `Bytes` is. Throws `out_of_memory`.
std::unique_ptr<Request::Landing> make_landing(std::span<const std::uint64_t> sizes);

}  // namespace peerlane::client
