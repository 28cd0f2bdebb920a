#include "backend/host/stream.hpp"

#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>

#include "backend/host/grid_runner.hpp"
#include "backend/host/module.hpp"
#include "base/futex.hpp"
#include "base/worker.hpp"

namespace peerlane::backend::host {
namespace {

class HostFence final : public Fence {
 public:
  using Fence::Fence;

  void reach(Failure fault) {
    fault_ = std::move(fault);
    reached_ = 1;
    futex_wake_all(reached_);
  }

  void block() const {
    while (reached_ == 0) futex_wait(reached_, 0, never);
  }

 private:
  bool query(Failure& fault) override {
    if (reached_ == 0) return false;
    fault = fault_;
    return true;
  }

  Failure fault_;
  std::atomic<std::uint32_t> reached_{0};
};

struct HostTimestamp final : Timestamp {
  [[nodiscard]] std::chrono::nanoseconds since(const Timestamp& start) const override {
    return time - static_cast<const HostTimestamp&>(start).time;
  }
  Time time;
};

class HostStream final : public Stream {
 public:
  HostStream(std::shared_ptr<GridRunner> runner, Health& health, std::function<void()> on_fence)
      : runner_(std::move(runner)), health_(health), on_fence_(std::move(on_fence)) {}

  void wait(const FencePtr& fence) override {
    const auto block = [fence] { wait_for(*fence); };
    if (attempt([&] { thread().post(block); })) block();
  }

  FencePtr record() override {
    auto fence = std::make_shared<HostFence>(address_of(this), ++fences_);
    const auto reach = [this, fence] {
      fence->reach(health_.fault());
      on_fence_();
    };
    if (thread_) {
      thread_->post(reach);
    } else {
      reach();
    }
    return fence;
  }

  void copy(Address to, Extent from, Ends /*ends*/) override {
    run([to, from] { std::memcpy(pointer_to(to), pointer_to(from.begin), from.size()); });
  }

  void copy(const Box& box, Ends /*ends*/) override {
    run([box] { copy_on_host(box); });
  }
  void call(const std::function<void()>& work) override { run(work); }

  void fill(Extent to, std::uint64_t pattern) override {
    run([to, pattern] { fill_on_host(to, pattern); });
  }

  void launch(const Launch& launch) override {
    run([this, &function = *launch.function, geometry = launch.geometry,
         taken = std::vector(launch.arguments.begin(), launch.arguments.end())] {
      const abi::Entry& entry = static_cast<const HostFunction&>(function).entry;
      if (const char* reason = runner_->run(entry, geometry, taken)) health_.fail(reason);
    });
  }

  std::shared_ptr<const Timestamp> stamp() override {
    auto reading = std::make_shared<HostTimestamp>();
    run([reading] { reading->time = Clock::now(); });
    return reading;
  }

 private:
  Worker& thread() { return thread_ ? *thread_ : thread_.emplace("pl-host-stream"); }

  template <class Work>
  void run(Work work) {
    thread().post([this, work = std::move(work)] {
      if (!health_.fault()) work();
    });
  }

  std::shared_ptr<GridRunner> runner_;
  Health& health_;
  std::function<void()> on_fence_;
  std::uint64_t fences_ = 0;
  std::optional<Worker> thread_;
};

}  // namespace

void Health::fail(const char* reason) {
  std::call_once(once_, [&] {
    fault_ = make_failure(Errc::device_lost,
                          "a kernel faulted on this host device: {}; fix the kernel, and make a "
                          "new runtime",
                          reason);
    failed_ = true;
  });
}

void wait_for(const Fence& fence) { static_cast<const HostFence&>(fence).block(); }

std::unique_ptr<Stream> make_stream(std::shared_ptr<GridRunner> runner, Health& health,
                                    std::function<void()> on_fence) {
  return std::make_unique<HostStream>(std::move(runner), health, std::move(on_fence));
}

}  // namespace peerlane::backend::host
