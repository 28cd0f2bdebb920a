#pragma once

#include <boost/context/fiber.hpp>
#include <cstddef>
#include <memory>
#include <span>
#include <utility>

namespace peerlane::backend::host {

/// A function on a borrowed stack, which can pause. Destroying a paused one would unwind it, so the
/// owner builds a new one in its place instead.
class Fiber {
 public:
  using Body = void (*)();

  /// Runs `body` until it returns or pauses.
  void start(std::span<std::byte> stack, Body body) {
    self_ = {std::allocator_arg, Borrowed{stack}, [this, body](boost::context::fiber&& caller) {
               caller_ = std::move(caller);
               body();
               return std::move(caller_);
             }};
    resume();
  }
  void resume() { self_ = std::move(self_).resume(); }
  void pause() { caller_ = std::move(caller_).resume(); }

 private:
  struct Borrowed {
    [[nodiscard]] boost::context::stack_context allocate() const {
      boost::context::stack_context context;
      context.size = stack.size();
      context.sp = stack.data() + stack.size();
      return context;
    }
    void deallocate(boost::context::stack_context& /*context*/) const noexcept {}

    std::span<std::byte> stack;
  };

  boost::context::fiber self_;
  boost::context::fiber caller_;
};

}  // namespace peerlane::backend::host
