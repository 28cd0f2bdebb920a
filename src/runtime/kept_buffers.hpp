#pragma once

#include <map>
#include <mutex>
#include <string>

#include "base/failure.hpp"
#include "base/service.hpp"

namespace peerlane::runtime {

/// Buffers that a runtime holds by name. Thread-safe.
class KeptBuffers {
 public:
  using Kept = detail::Kept;

  explicit KeptBuffers(std::uint64_t limit) : limit_(limit) {}

  void keep(std::string_view name, Kept buffer) {
    const std::lock_guard lock(mutex_);
    if (closed_) raise(Errc::shutting_down, "the runtime has been closed; make a new one");
    if (buffers_.contains(name))
      raise(Errc::invalid_argument, "a buffer is kept as {} already; drop it first", quote(name));
    if (buffers_.size() >= limit_)
      raise(Errc::resource_limit, "{} buffers are kept, which is limits.kept_buffers; drop some",
            buffers_.size());
    buffers_.emplace(name, std::move(buffer));
  }

  Kept open(std::string_view name) {
    const std::lock_guard lock(mutex_);
    return find(name)->second;
  }

  void drop(std::string_view name) {
    std::unique_lock lock(mutex_);
    const auto dropped = buffers_.extract(find(name));
    lock.unlock();
  }

  /// They hold their runtime, so it could not end with them.
  void close() {
    std::unique_lock lock(mutex_);
    closed_ = true;
    const Buffers dropped = std::exchange(buffers_, {});
    lock.unlock();
  }

 private:
  using Buffers = std::map<std::string, Kept, std::less<>>;

  Buffers::iterator find(std::string_view name) {
    const auto found = buffers_.find(name);
    if (found == buffers_.end())
      raise(Errc::not_found, "no buffer is kept as {}; check the name", quote(name));
    return found;
  }

  const std::uint64_t limit_;
  std::mutex mutex_;
  Buffers buffers_;
  bool closed_ = false;
};

}  // namespace peerlane::runtime
