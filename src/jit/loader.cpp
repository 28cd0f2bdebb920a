#include "jit/loader.hpp"

namespace peerlane::jit {

std::shared_ptr<const backend::Function> Loader::load(const backend::Image& image) {
  unload_dropped();
  return {context_.load(image).release(), [this](const backend::Function* function) {
            const std::lock_guard lock(mutex_);
            dropped_.emplace_back(function);
          }};
}

void Loader::unload_dropped() {
  decltype(dropped_) functions;  // Destroyed after the lock is released.
  const std::lock_guard lock(mutex_);
  functions.swap(dropped_);
}

}  // namespace peerlane::jit
