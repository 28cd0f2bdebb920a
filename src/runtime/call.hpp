// The calls that a plan can hold, with all that it takes to make them again.
#pragma once

#include <peerlane/tensor.hpp>

#include <boost/container/small_vector.hpp>
#include <optional>
#include <variant>

#include "runtime/service.hpp"
#include "views/held_view.hpp"

namespace peerlane::detail {

struct Call {
  /// Its views are what each operand touches, and then the grid's if there is one.
  struct Launch {
    /// Constant, since the operands point into the rest.
    struct Arguments {
      std::vector<Operand> operands;
      std::vector<std::string> values;
      std::vector<Tensor> tensors;
    };

    std::shared_ptr<Program> program;
    std::size_t entry = 0;
    Shape shape;
    std::shared_ptr<const Arguments> arguments;
  };
  struct Fill {
    std::string pattern;
  };
  struct Half {
    Side side = Side::send;
    std::uint64_t id = 0;
  };
  /// Its views are the source and the destination.
  struct Copy {};
  struct Access {
    Side side = Side::send;  ///< Of a `put`, `send`.
    RemoteView remote;
    Manifest theirs;
    std::optional<std::uint64_t> notify_id;
    std::string notification;
  };

  /// A fused part lists the runs of all that it touches, so a view with more stays out of it.
  static constexpr std::uint64_t max_fused_pieces = 4096;

  /// For people: `send 7`.
  [[nodiscard]] std::string name() const;
  /// Whether it writes its view of that index.
  [[nodiscard]] bool writes(std::size_t view) const;
  /// Of a launch: calls `use` with its request, for that stream.
  void with_request(Stream stream, const std::function<void(const LaunchRequest&)>& use) const;
  /// Of an access.
  [[nodiscard]] AccessOptions access_options(Stream stream) const;
  /// Makes it, with `stream` in place of its own.
  Completion* post(Service& service, Stream stream, Tenant* tenant) const;

  std::variant<Launch, Fill, Half, Copy, Access> kind;
  std::size_t device = 0;  ///< Of a copy, the destination's.
  boost::container::small_vector<HeldView, 1> views{};
  TransferOptions options{};  ///< Of a launch or a fill, only the stream counts.
};

struct RunRequest {
  /// What a call that was recorded with that stream starts after.
  [[nodiscard]] Stream stream_for(Stream recorded) const noexcept;

  Stream stream{};
  /// Recorded streams, and those that take their place.
  std::vector<std::pair<Stream, Stream>> streams{};
  /// Calls that take the place of recorded ones, by rising index.
  std::vector<std::pair<std::size_t, Call>> changes{};
};

/// What stands behind a `Plan`. Thread-safe.
class Planned {
 public:
  Planned(std::shared_ptr<Service> owner, std::vector<Call> recorded)
      : service(std::move(owner)), calls(std::move(recorded)) {}
  Planned(const Planned&) = delete;
  Planned& operator=(const Planned&) = delete;
  virtual ~Planned() = default;

  /// Returns a reference for the caller's future.
  virtual Completion* run(const RunRequest& request, Tenant* tenant) = 0;

  const std::shared_ptr<Service> service;
  const std::vector<Call> calls;
};

/// Runs `step` for the call of that index, and names the call in what it throws.
template <class Step>
auto for_call(std::size_t index, const Call& call, Step step) {
  try {
    return step();
  } catch (...) {
    const Failure failure = current_failure();
    raise(failure->code(), "call {} of the plan, {}: {}", index + 1, call.name(), failure->what());
  }
}

}  // namespace peerlane::detail
