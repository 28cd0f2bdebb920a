#include "base/completion.hpp"

#include <algorithm>
#include <memory>
#include <utility>

#include "base/futex.hpp"
#include "base/spin.hpp"
#include "base/worker.hpp"

namespace peerlane::detail {

void Completion::rethrow() {
  if (!failure) return;
  mark_seen();
  before_throw();
  if (call_stack_)
    raise(failure->code(), "{}\nIt was posted from:{}", failure->what(), call_stack_->text());
  raise(failure);
}

bool Completion::wait_for_any(std::uint32_t flags, Time deadline) noexcept {
  if (has(flags)) return true;
  before_wait();
  const auto timeout = std::min(Spinner::limit(), deadline - Clock::now());
  if (timeout <= Clock::duration::zero()) return false;
  for (Spinner spinner; !has(flags) && spinner.pause() < timeout;) while_spinning(false);
  while_spinning(true);
  while (!has(flags) && Clock::now() < deadline) {
    const std::uint32_t state = flags_.fetch_or(has_sleeper) | has_sleeper;
    if ((state & flags) != 0) return true;
    futex_wait(flags_, state, deadline);
  }
  return has(flags);
}

void Completion::on_ready(std::function<void()> callback) {
  if (settled()) {
    Worker::run(callback);
    return;
  }
  auto* node = new Callback{std::move(callback), callbacks_.load()};
  while (!callbacks_.compare_exchange_weak(node->next, node)) {
  }
  // If it settled in between, the producer may have seen no callback.
  if ((flags_.fetch_or(has_callback) & is_settled) != 0) take_callbacks(Worker::run);
}

void Completion::notify(Worker& callback_thread) {
  if (has(has_sleeper)) futex_wake_all(flags_);
  if (settled()) {
    take_callbacks([&](std::function<void()> call) { callback_thread.post(std::move(call)); });
  }
}

void Completion::take_callbacks(const std::function<void(std::function<void()>)>& run) {
  Callback* oldest = nullptr;
  for (Callback* node = callbacks_.exchange(nullptr); node != nullptr;) {
    Callback* const older = std::exchange(node->next, oldest);
    oldest = std::exchange(node, older);
  }
  while (oldest != nullptr) {
    const std::unique_ptr<Callback> node(std::exchange(oldest, oldest->next));
    run(std::move(node->call));
  }
}

}  // namespace peerlane::detail
