// An application that captures its stream into CUDA graphs, and replays them.
#pragma once

#include "base/failure.hpp"
#include "tests/support/application.hpp"
#include "tests/support/rig.hpp"

namespace test {

/// Skips the case if not.
inline bool can_capture() {
  if (lacks("streams, and wraps nothing")) return false;
  const auto is_primary = [](const std::string& name) {
    return name.starts_with("cuda") && !name.ends_with("private");
  };
  if (is_primary(rig().devices[0]) && is_primary(rig().devices[1])) return true;
  skip("it needs two devices in primary contexts");
  return false;
}

/// A graph whose end waits until the runtime has let go of it.
class Captured {
 public:
  Captured() = default;
  Captured(app::Graph graph, std::weak_ptr<void> kept)
      : graph_(std::move(graph)), kept_(std::move(kept)) {}
  Captured(Captured&&) = default;
  Captured& operator=(Captured other) noexcept {
    std::swap(graph_, other.graph_);
    kept_.swap(other.kept_);
    return *this;
  }
  ~Captured() {
    graph_ = {};
    if (!eventually([&] { return kept_.expired(); })) std::abort();
  }

  [[nodiscard]] const app::Graph& graph() const { return graph_; }

 private:
  app::Graph graph_;
  std::weak_ptr<void> kept_;
};

/// It works only on a device in a primary context, which is current only within its calls.
class Capturer {
 public:
  explicit Capturer(const pl::Device& on) : device(on), gpu_(shared_gpu(on)) {
    if (gpu_ < 0) return;
    const app::Context context(gpu_);
    own_ = app::make_stream();
    stream = own_.get();
  }

  [[nodiscard]] Captured capture(const std::function<void()>& action) const {
    const app::Context context(gpu_);
    const auto owner = std::make_shared<int>();
    const pl::Buffer nothing = device.wrap(nullptr, 0, owner);
    return {{own_.get(),
             [&] {
               device.fill(nothing, 0U, {stream});
               action();
             }},
            owner};
  }
  void replay(const Captured& graph, unsigned times = 1) const {
    const app::Context context(gpu_);
    for (unsigned i = 0; i < times; ++i) graph.graph().replay(own_.get());
  }
  void synchronise() const { app::synchronise(own_.get()); }
  /// Replays, waits, and throws a failure.
  void run(const Captured& graph, unsigned times = 1) const {
    replay(graph, times);
    synchronise();
    device.sync();
  }
  /// Whether a replay comes to wait for its partner.
  [[nodiscard]] static bool parks(const pl::Runtime& rt) {
    return eventually([&] {
      return std::ranges::any_of(rt.pending(), [](const pl::Pending& each) {
        return each.operation.starts_with("captured");
      });
    });
  }

  [[nodiscard]] pl::Shape shape() const { return {.grid = 1, .block = 32, .stream = stream}; }
  [[nodiscard]] pl::TransferOptions with(const std::string& peer = "",
                                         pl::Timeout timeout = test_timeout) const {
    return {.stream = stream, .peer = peer, .timeout = timeout};
  }
  template <class T = std::byte>
  [[nodiscard]] std::vector<T> read(const pl::Buffer& buffer) const {
    const pl::Bytes bytes = device.read(buffer, {stream}).get();
    return {bytes.as<T>().begin(), bytes.as<T>().end()};
  }
  void write(const pl::Buffer& buffer, const Data& data) const {
    device.write(buffer, data, {stream}).get();
  }

  pl::Device device;
  pl::Stream stream;

 private:
  int gpu_;
  app::Handle own_;
};

}  // namespace test
