#include "net/fabric.hpp"

#include <poll.h>
#include <sys/eventfd.h>

#include <map>
#include <thread>
#include <vector>

#include "base/descriptor.hpp"
#include "base/spin.hpp"
#include "base/worker.hpp"
#include "net/ucx_worker.hpp"

namespace peerlane::net {
namespace {

class UcxFabric final : public Fabric {
 public:
  explicit UcxFabric(std::function<void()> prepare) {
    if (!bell_) raise(Errc::resource_limit, "no descriptor is free; raise `ulimit -n`");
    thread_ = start_thread("pl-ucx", [this, prepare = std::move(prepare)] {
      prepare();
      run();
    });
  }

  ~UcxFabric() override {
    post([this] { stopping_ = true; });
    thread_.join();
  }

  std::unique_ptr<Port> open(std::shared_ptr<Opened> opened, Done done) override {
    const std::uint64_t number = ++last_port_;
    post([this, number, opened = std::move(opened), done = std::move(done)] {
      done(attempt([&] {
        start_ucx();
        *opened = {workers_.try_emplace(number, context_).first->second.address(),
                   takes_gpu_memory_};
      }));
    });
    return std::make_unique<UcxPort>(*this, number);
  }

 private:
  class UcxPort final : public Port {
   public:
    UcxPort(UcxFabric& fabric, std::uint64_t number) : fabric_(fabric), number_(number) {}
    ~UcxPort() override {
      with_worker([](UcxWorker& worker) { worker.close(); });
    }

    void connect(std::string address) override {
      with_worker([address = std::move(address)](UcxWorker& worker) { worker.connect(address); });
    }
    void send(std::uint64_t tag, Bytes bytes, Done done) override {
      with_worker([tag, bytes = std::move(bytes), done = std::move(done)](UcxWorker& worker) {
        worker.send(tag, bytes, done);
      });
    }
    void receive(std::uint64_t tag, Bytes bytes, Done done) override {
      with_worker([tag, bytes = std::move(bytes), done = std::move(done)](UcxWorker& worker) {
        worker.receive(tag, bytes, done);
      });
    }

   private:
    template <class Use>
    void with_worker(Use use) {
      fabric_.post([&workers = fabric_.workers_, number = number_, use = std::move(use)] {
        if (const auto found = workers.find(number); found != workers.end()) use(found->second);
      });
    }

    UcxFabric& fabric_;
    std::uint64_t number_;
  };

  void post(std::function<void()> task) {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
    if (std::exchange(is_asleep_, false)) eventfd_write(bell_.get(), 1);
  }

  void start_ucx() {
    if (context_ != nullptr) return;
    ucp_params_t params{};
    params.field_mask = UCP_PARAM_FIELD_FEATURES;
    params.features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP;
    ucp_config_t* config = nullptr;
    Failure failure =
        ucx_failure(ucp().ucp_config_read(nullptr, nullptr, &config), "ucp_config_read");
    if (failure) raise(failure);
    // Or a port that a firewall hides would hold this thread, and all links, for minutes.
    ucp().ucp_config_modify(config, "CONN_NB", "y");
    failure = ucx_failure(
        ucp().ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, config, &context_),
        "ucp_init");
    ucp().ucp_config_release(config);
    if (failure) raise(failure);
    ucp_context_attr_t found{};
    found.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES;
    takes_gpu_memory_ = ucp().ucp_context_query(context_, &found) == UCS_OK &&
                        (found.memory_types >> UCS_MEMORY_TYPE_CUDA & 1) != 0;
  }

  void run() {
    for (Spinner spinner; !stopping_ || !workers_.empty();) {
      std::unique_lock lock(mutex_);
      const auto tasks = std::exchange(tasks_, {});
      lock.unlock();
      for (const auto& task : tasks) Worker::run(task);
      bool moved = !tasks.empty();
      for (auto& [number, worker] : workers_) moved |= worker.progress();
      std::erase_if(workers_, [](const auto& entry) { return entry.second.is_over(); });
      if (moved || stopping_) {
        spinner = {};
      } else if (const auto waited = spinner.pause(); waited >= Spinner::limit()) {
        sleep(std::chrono::ceil<std::chrono::milliseconds>(
            std::min<Clock::duration>(waited / 32, std::chrono::minutes(1))));
      }
    }
    if (context_ != nullptr) ucp().ucp_cleanup(context_);
  }

  // Not every transport has an event for every step, so it looks again while any is under way.
  void sleep(std::chrono::milliseconds if_busy) {
    std::vector<pollfd> watched{{bell_.get(), POLLIN, 0}};
    bool is_busy = false;
    for (const auto& [number, worker] : workers_) {
      watched.push_back({worker.arm(), POLLIN, 0});
      if (watched.back().fd < 0) return;
      is_busy |= worker.is_busy();
    }
    std::unique_lock lock(mutex_);
    if (!tasks_.empty()) return;
    is_asleep_ = true;
    lock.unlock();
    poll(watched.data(), watched.size(), is_busy ? static_cast<int>(if_busy.count()) : -1);
    eventfd_t rings = 0;
    eventfd_read(bell_.get(), &rings);
    lock.lock();
    is_asleep_ = false;
  }

  const Descriptor bell_{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  std::atomic<std::uint64_t> last_port_{0};
  SpinMutex mutex_;
  std::vector<std::function<void()>> tasks_;
  bool is_asleep_ = false;

  // Confined to the thread.
  ucp_context_h context_ = nullptr;
  bool takes_gpu_memory_ = false;
  std::map<std::uint64_t, UcxWorker> workers_;
  bool stopping_ = false;

  std::thread thread_;
};

}  // namespace

bool Fabric::is_built() noexcept { return true; }

std::unique_ptr<Fabric> Fabric::start(std::function<void()> prepare) {
  return std::make_unique<UcxFabric>(std::move(prepare));
}

}  // namespace peerlane::net
