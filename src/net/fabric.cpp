#include "net/fabric.hpp"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <array>
#include <future>
#include <map>
#include <set>
#include <span>
#include <thread>

#include "base/descriptor.hpp"
#include "base/spin.hpp"
#include "base/thread.hpp"
#include "net/ucp_context.hpp"
#include "net/ucx_worker.hpp"

namespace peerlane::net {
namespace {

class UcxFabric final : public Fabric {
 public:
  explicit UcxFabric(const Setup& setup) {
    if (!bell_ || !events_ || !watch(bell_.get(), bell_number, EPOLLIN, EPOLL_CTL_ADD))
      raise(Errc::resource_limit, "no descriptor is free; raise `ulimit -n`");
    on_registrar([&] {
      registrars_id_ = std::this_thread::get_id();
      context_ = std::make_shared<UcpContext>(setup, registrar_);
    });
    thread_ = start_thread("pl-ucx", [this] { run(); });
  }

  ~UcxFabric() override { stop(); }

  void stop() override {
    if (!thread_.joinable()) return;
    registrar_->stop();
    post([this] { stopping_ = true; });
    thread_.join();
  }

  [[nodiscard]] const Found& found() const noexcept override { return context_->found(); }

  RdmaRegionPtr register_host(Extent extent) override {
    RdmaRegionPtr region;
    on_registrar([&] { region = context_->register_memory(extent, false); });
    return region;
  }

  RdmaRegionPtr register_gpu(Extent extent) override {
    return context_->register_memory(extent, true);
  }

  void post(std::function<void()> task) override {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
    if (std::exchange(is_asleep_, false)) eventfd_write(bell_.get(), 1);
  }

  void post_registration(std::function<void()> task) override { registrar_->post(std::move(task)); }

  std::unique_ptr<Port> open(std::function<void(const Failure&, std::string)> opened) override {
    const std::uint64_t number = ++last_port_;
    post([this, number, opened = std::move(opened)] {
      std::string address;
      const Failure failure = attempt([&] {
        UcxWorker& worker = workers_.try_emplace(number, *context_).first->second;
        awake_.insert(number);
        address = worker.address();
        if (!watch(worker.descriptor(), number, EPOLLONESHOT, EPOLL_CTL_ADD))
          raise(Errc::resource_limit, "a UCX worker cannot be watched");
      });
      opened(failure, std::move(address));
    });
    return std::make_unique<UcxPort>(*this, number);
  }

 private:
  class UcxPort final : public Port {
   public:
    UcxPort(UcxFabric& fabric, std::uint64_t number) : fabric_(fabric), number_(number) {}
    ~UcxPort() override {
      with_worker([](UcxWorker* worker) {
        if (worker != nullptr) worker->close(stopped());
      });
    }

    void connect(std::string address) override {
      with_worker([address = std::move(address)](UcxWorker* worker) {
        if (worker != nullptr) worker->connect(address);
      });
    }
    void read(Read read, Done done) override {
      with_worker([read = std::move(read), done = std::move(done)](UcxWorker* worker) mutable {
        worker != nullptr ? worker->read(std::move(read), std::move(done))
                          : done(make_failure(Errc::unavailable, "the UCX link has failed"));
      });
    }
    void keep(std::shared_ptr<void> kept) override {
      with_worker([kept = std::move(kept)](UcxWorker* worker) {
        if (worker != nullptr) worker->keep(kept);
      });
    }

   private:
    static Failure stopped() { return make_failure(Errc::cancelled, "the UCX link was closed"); }

    /// `use` gets null if it has stopped.
    template <class Use>
    void with_worker(Use use) {
      fabric_.post([&fabric = fabric_, number = number_, use = std::move(use)]() mutable {
        const auto found = fabric.workers_.find(number);
        if (found == fabric.workers_.end()) return use(nullptr);
        fabric.awake_.insert(number);
        use(&found->second);
      });
    }

    UcxFabric& fabric_;
    std::uint64_t number_;
  };

  static constexpr std::uint64_t bell_number = 0;

  void on_registrar(const std::function<void()>& work) {
    if (std::this_thread::get_id() == registrars_id_) return work();
    const auto outcome = std::make_shared<std::promise<Failure>>();
    std::future<Failure> ended = outcome->get_future();
    registrar_->post([&work, outcome] { outcome->set_value(attempt(work)); });
    if (const Failure failure = ended.get()) raise(failure);
  }

  bool watch(int descriptor, std::uint64_t number, std::uint32_t events, int operation) {
    epoll_event event{events, {.u64 = number}};
    return epoll_ctl(events_.get(), operation, descriptor, &event) == 0;
  }

  void run() {
    Time next_look;
    for (Spinner spinner; !stopping_ || !workers_.empty();) {
      const bool has_run = run_tasks();
      const bool has_moved = progress();
      if (has_run || has_moved) {
        spinner = {};
      } else if (const auto waited = spinner.pause(); waited >= Spinner::limit()) {
        sleep(std::chrono::ceil<std::chrono::milliseconds>(waited / 32));
      }
      if (awake_.size() < workers_.size() && Clock::now() >= next_look) {
        take_events(0);
        next_look = Clock::now() + std::chrono::microseconds(200);
      }
    }
    while (run_tasks()) {
    }
  }

  bool run_tasks() {
    std::unique_lock lock(mutex_);
    const auto tasks = std::exchange(tasks_, {});
    lock.unlock();
    for (const auto& task : tasks) Worker::run(task);
    return !tasks.empty();
  }

  bool progress() {
    bool has_moved = false;
    std::erase_if(awake_, [&](std::uint64_t number) {
      UcxWorker& worker = workers_.at(number);
      has_moved |= worker.progress();
      if (!worker.is_over()) return worker.is_idle() && arm(number);
      watch(worker.descriptor(), number, 0, EPOLL_CTL_DEL);
      return workers_.erase(number) > 0;
    });
    return has_moved;
  }

  /// False if the worker has an event already.
  bool arm(std::uint64_t number) {
    const UcxWorker& worker = workers_.at(number);
    return worker.arm() &&
           watch(worker.descriptor(), number, EPOLLIN | EPOLLONESHOT, EPOLL_CTL_MOD);
  }

  // Not every transport has an event for every step, so it looks again while any worker is awake.
  void sleep(std::chrono::milliseconds if_awake) {
    if (!std::ranges::all_of(awake_, [this](std::uint64_t number) { return arm(number); })) return;
    std::unique_lock lock(mutex_);
    if (!tasks_.empty() || (stopping_ && workers_.empty())) return;
    is_asleep_ = true;
    lock.unlock();
    take_events(awake_.empty() ? -1 : static_cast<int>(std::min<long>(if_awake.count(), 50)));
    lock.lock();
    is_asleep_ = false;
  }

  void take_events(int milliseconds) {
    std::array<epoll_event, 64> events{};
    const int count = epoll_wait(events_.get(), events.data(), events.size(), milliseconds);
    for (const epoll_event& event : std::span(events).first(count > 0 ? unsigned(count) : 0)) {
      const std::uint64_t number = event.data.u64;
      eventfd_t rings = 0;
      number == bell_number ? void(eventfd_read(bell_.get(), &rings)) : void(awake_.insert(number));
    }
  }

  const Descriptor bell_{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  const Descriptor events_{epoll_create1(EPOLL_CLOEXEC)};
  /// Like `thread_`, it has no CUDA context. With one, UCX would set that context's flags as it
  /// starts, and also pin host memory with the driver, whose undoing waits for running kernels.
  const std::shared_ptr<Worker> registrar_ = std::make_shared<Worker>("pl-ucx-memory");
  std::thread::id registrars_id_;
  std::shared_ptr<UcpContext> context_;
  std::atomic<std::uint64_t> last_port_{bell_number};
  SpinMutex mutex_;
  std::vector<std::function<void()>> tasks_;
  bool is_asleep_ = false;

  // Confined to the thread.
  std::map<std::uint64_t, UcxWorker> workers_;
  std::set<std::uint64_t> awake_;  ///< The others cost nothing until they have an event.
  bool stopping_ = false;

  std::thread thread_;
};

}  // namespace

bool Fabric::is_built() noexcept { return true; }

void Fabric::load() { ucp(); }

std::unique_ptr<Fabric> Fabric::start(const Setup& setup) {
  return std::make_unique<UcxFabric>(setup);
}

}  // namespace peerlane::net
