#include "net/uninherited.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <set>

namespace peerlane::net {
namespace {

/// Descriptors belong to the process, so this does too. It is never destroyed: a fork may come
/// late.
struct Registry {
  static Registry& get() {
    static Registry* const registry = [] {
      auto* const made = new Registry;
      pthread_atfork([] { get().mutex.lock(); }, [] { get().mutex.unlock(); },
                     [] { get().close_in_child(); });
      return made;
    }();
    return *registry;
  }

  void close_in_child() {
    for (const int descriptor : descriptors) close(descriptor);
    descriptors.clear();
    mutex.unlock();
  }

  std::mutex mutex;
  std::set<int> descriptors;
};

}  // namespace

Uninherited::Uninherited(int descriptor) : descriptor_(descriptor) {
  fcntl(descriptor, F_SETFD, FD_CLOEXEC);
  const std::lock_guard lock(Registry::get().mutex);
  Registry::get().descriptors.insert(descriptor);
}

Uninherited::~Uninherited() {
  const std::lock_guard lock(Registry::get().mutex);
  Registry::get().descriptors.erase(descriptor_);
}

}  // namespace peerlane::net
