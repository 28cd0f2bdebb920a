#pragma once

#include <cstddef>
#include <span>

#ifdef PEERLANE_HAS_BOOST_CONTEXT
#include <boost/context/fiber.hpp>
#include <memory>
#include <utility>
#else
#include <ucontext.h>
#endif

namespace peerlane::backend::host {

/// A function on a borrowed stack, which can pause. Destroying a paused one would unwind it, so the
/// owner builds a new one in its place instead.
///
/// Where only Boost's headers are installed it uses `ucontext`, whose switches are system calls.
class Fiber {
 public:
  using Body = void (*)();

#ifdef PEERLANE_HAS_BOOST_CONTEXT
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
#else
  void start(std::span<std::byte> stack, Body body) {
    getcontext(&self_);
    self_.uc_stack = {.ss_sp = stack.data(), .ss_flags = 0, .ss_size = stack.size()};
    self_.uc_link = &caller_;
    makecontext(&self_, body, 0);
    resume();
  }
  void resume() { swapcontext(&caller_, &self_); }
  void pause() { swapcontext(&self_, &caller_); }

 private:
  ucontext_t self_{};
  ucontext_t caller_{};
#endif
};

}  // namespace peerlane::backend::host
