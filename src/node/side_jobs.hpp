#pragma once

#include <atomic>
#include <optional>

#include "base/worker.hpp"
#include "node/response_writer.hpp"

namespace peerlane::node {

/// One client's requests that may take long, and so run on a second thread. Confined to the
/// client's own.
class SideJobs {
 public:
  explicit SideJobs(ResponseWriter& responses) : responses_(responses) {}

  /// The result of `work` answers the request of that serial.
  void post(std::uint64_t serial, std::function<std::string()> work) {
    if (count_ >= max_jobs)
      raise(Errc::resource_limit,
            "{} compiles, loads and trims of this client wait; let them end first", max_jobs);
    if (!thread_) thread_.emplace("pl-client-side");
    ++count_;
    thread_->post([this, serial, work = std::move(work)] {
      std::string body;
      const Failure refusal = is_dropping_ ? nullptr : attempt([&] { body = work(); });
      --count_;
      if (is_dropping_) return;
      refusal ? responses_.send_failure({.type = client::Type::refused, .serial = serial}, refusal)
              : responses_.send_frame({.type = client::Type::answer, .serial = serial},
                                      std::move(body));
    });
  }

  /// Those that have not begun never will, and none is answered.
  void drop() noexcept { is_dropping_ = true; }
  void join() { thread_.reset(); }

 private:
  static constexpr unsigned max_jobs = 64;

  ResponseWriter& responses_;
  std::atomic<unsigned> count_{0};
  std::atomic<bool> is_dropping_{false};
  std::optional<Worker> thread_;
};

}  // namespace peerlane::node
