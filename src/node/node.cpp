#include "node/node.hpp"

#include <condition_variable>
#include <future>

#include "base/log.hpp"
#include "node/http.hpp"
#include "node/reports.hpp"

namespace peerlane::node {
namespace {

using namespace std::chrono_literals;

/// What a client that is slow to take its last bytes gets, at each step of a stop.
constexpr auto grace = 1s;
/// Past `limits.clients`, for those that only ask for the status.
constexpr std::size_t spare_places = 4;

Config with_devices(Config config) {
  if (!config.runtime.devices.empty()) return config;
  for (const DeviceInfo& device : devices()) {
    if (!device.uuid.empty()) config.runtime.devices.push_back(device.name);
  }
  if (config.runtime.devices.empty())
    raise(Errc::unavailable,
          "\"devices\" is \"all\", and there is no GPU; check nvidia-smi, or name [\"host\"]");
  return config;
}

class ServingNode final : public Node {
 public:
  ServingNode(Config config, std::function<void(const Failure&)> on_fault)
      : node_(with_devices(std::move(config))) {
    node_.status = [this] { return status_json(node_, snapshot()); };
    if (on_fault) node_.hosting->on_device_lost(std::move(on_fault));
  }

  ~ServingNode() override {
    attempt([&] {
      ServingNode::stop(make_failure(Errc::shutting_down, "the node has stopped"), {}, {});
    });
  }

  void listen() {
    const Config& config = node_.config;
    if (!config.metrics.empty())
      http_ = HttpServer::start(net::Url::parse(config.metrics),
                                [this](std::string_view path) { return page_at(path); });
    // No client is served before the peers are known.
    const std::lock_guard lock(mutex_);
    addresses_ = node_.hosting->listen(config.listen, std::bind_front(&ServingNode::welcome, this));
    for (const auto& [name, address] : config.peers) node_.runtime.add_peer(name, address);
  }

  [[nodiscard]] std::vector<std::string> addresses() const override { return addresses_; }
  [[nodiscard]] std::string metrics_address() const override {
    return http_ ? http_->address() : "";
  }

  std::uint64_t stop(const Failure& cause, std::chrono::nanoseconds timeout,
                     const std::function<bool()>& hurry) override {
    std::unique_lock lock(mutex_);
    if (stopping_) return 0;
    stopping_ = cause;
    node_.hosting->drain(cause);  // Under the mutex, so that /healthz never tells of it early.
    lock.unlock();
    for (const Time end = after(Clock::now(), timeout);
         node_.runtime.stats().pending > 0 && Clock::now() < end && !(hurry && hurry());)
      std::this_thread::sleep_for(5ms);
    const std::uint64_t given_up = node_.runtime.stats().pending;

    // Closing waits for a client to take its read or to give its write, and for paired transfers
    // with peers. Their time is over.
    const Failure overdue = make_failure(
        Errc::shutting_down, "the node has stopped before its peer had finished; post it again");
    std::future<void> closed = std::async(std::launch::async, [this] { node_.runtime.close(); });
    lock.lock();
    is_closing_ = true;
    lock.unlock();
    for_each_session([&](Session& session) {
      session.stop_with_peers(overdue);
      session.send_away(cause);
    });
    for (int round = 1; closed.wait_for(grace) != std::future_status::ready; ++round) {
      for_each_session([&](Session& session) {
        session.stop_with_peers(overdue);
        if (session.is_streaming()) session.cut_off();
        if (round == 3) session.give_up();  // The process may end before a kernel does.
      });
    }
    lock.lock();
    while (!emptied_.wait_for(lock, grace, [&] { return sessions_.empty(); })) {
      for (const auto& [number, session] : sessions_) session->cut_off();
    }
    lock.unlock();
    reaper_.stop();
    return given_up;
  }

 private:
  template <class Visit>
  void for_each_session(Visit visit) {
    const std::lock_guard lock(mutex_);
    for (const auto& [number, session] : sessions_) visit(*session);
  }

  void check_welcome(const client::Header& hello, bool only_looks) const {
    if (hello.type != client::Type::hello || hello.length != 0)
      raise(Errc::invalid_argument, "the first frame is no hello; see the node's protocol");
    if (hello.first != client::protocol_version)
      raise(Errc::unavailable,
            "the client speaks version {} of the node's protocol, and the node {}; run the same "
            "release on both",
            hello.first, client::protocol_version);
    if (only_looks ? is_closing_ : stopping_ != nullptr) raise(stopping_);
    if (sessions_.size() - std::min(sessions_.size(), only_looks ? spare_places : 0) >=
        node_.config.limits.clients)
      raise(Errc::resource_limit,
            "the node has {} clients, which is limits.clients; try again later", sessions_.size());
  }

  void welcome(std::unique_ptr<net::Pipe> pipe, std::string_view first_bytes,
               const std::string& origin) {
    const auto hello = client::Header::of(first_bytes);
    const bool only_looks = (hello.flags & client::Header::only_status) != 0;
    const std::lock_guard lock(mutex_);
    if (const Failure refusal = attempt([&] { check_welcome(hello, only_looks); })) {
      node_.metrics.count(refusal->code());
      const std::string_view text = refusal->what();
      pipe->write_timeout = {};
      pipe->write(std::string(client::Header{.type = client::Type::goodbye,
                                             .error = static_cast<std::uint8_t>(refusal->code()),
                                             .length = static_cast<std::uint32_t>(text.size())}
                                  .text())
                      .append(text));
      raise(refusal);
    }
    pipe->write_timeout = node_.config.limits.client_timeout;
    const std::chrono::milliseconds beat(
        std::clamp<std::uint64_t>(hello.second != 0 ? hello.second : ~0U, 2, 3'600'000));
    const std::uint64_t number = ++last_number_;
    auto session = std::make_unique<Session>(
        node_, std::move(pipe), beat, number, origin, only_looks,
        [this, number] { reaper_.post([this, number] { reap(number); }); });
    sessions_.emplace(number, std::move(session));
    log::info(fmt::format("client {} has come from {}", number, origin));
  }

  void reap(std::uint64_t number) {
    const std::lock_guard lock(mutex_);
    sessions_.erase(number);
    if (sessions_.empty()) emptied_.notify_all();
  }

  Snapshot snapshot() {
    const std::lock_guard lock(mutex_);
    Snapshot now{addresses_, stopping_, {}};
    for (const auto& [number, session] : sessions_) now.clients.push_back(session->state());
    return now;
  }

  HttpServer::Page page_at(std::string_view path) {
    if (path == "/metrics") return {200, metrics_text(node_, snapshot())};
    if (path != "/healthz") return {404, "There are /metrics and /healthz.\n"};
    const std::lock_guard lock(mutex_);
    if (stopping_) return {503, printable(stopping_->what()) + '\n'};
    return addresses_.empty() ? HttpServer::Page{503, "starting\n"} : HttpServer::Page{200, "ok\n"};
  }

  NodeState node_;
  std::mutex mutex_;
  std::condition_variable emptied_;
  std::vector<std::string> addresses_;
  std::map<std::uint64_t, std::unique_ptr<Session>> sessions_;
  std::uint64_t last_number_ = 0;
  Failure stopping_;
  bool is_closing_ = false;     ///< The drain is over.
  Worker reaper_{"pl-reaper"};  ///< A session cannot join its own thread.
  std::unique_ptr<HttpServer> http_;
};

}  // namespace

std::unique_ptr<Node> Node::start(Config config, std::function<void(const Failure&)> on_fault) {
  auto node = std::make_unique<ServingNode>(std::move(config), std::move(on_fault));
  node->listen();
  return node;
}

}  // namespace peerlane::node
