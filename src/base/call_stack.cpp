#include "base/call_stack.hpp"

#include <boost/stacktrace.hpp>
#include <memory>
#include <mutex>

#include "base/environment.hpp"

namespace peerlane {
namespace {

thread_local std::string substituted;

}  // namespace

CallStack::~CallStack() = default;

void CallStack::read_setting() {
  wanted.store(environment("PEERLANE_BACKTRACE", "0") != "0", std::memory_order_relaxed);
}

const CallStack* CallStack::capture() noexcept try {
  auto stack = std::make_unique<CallStack>();
  stack->lines_ = substituted;
  if (!stack->lines_.empty()) return stack.release();
  // A return address may belong to the line after the call.
  for (const boost::stacktrace::frame& frame : boost::stacktrace::stacktrace(0, max_frames))
    stack->frames_.push_back(static_cast<const char*>(frame.address()) - 1);
  return stack.release();
} catch (const std::bad_alloc&) {
  return nullptr;
}

void CallStack::substitute(std::string lines) { substituted = std::move(lines); }

std::string CallStack::text() const {
  static std::mutex symbols;  // All threads share one table of them, which takes long to read.
  const std::lock_guard lock(symbols);
  std::string text = lines_;
  bool is_inside = true;
  for (const void* address : frames_) {
    const boost::stacktrace::frame frame(address);
    // Of the library's own frames it keeps only the outermost, which names the call.
    const std::string name = frame.name();
    is_inside &= name.substr(0, name.find('(')).find("peerlane::") != std::string::npos ||
                 name.find("boost::stacktrace") != std::string::npos;
    if (is_inside) text.clear();
    text += "\n  " + boost::stacktrace::to_string(frame);
  }
  return text;
}

}  // namespace peerlane
