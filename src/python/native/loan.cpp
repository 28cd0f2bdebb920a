#include "python/native/loan.hpp"

#include <algorithm>
#include <array>
#include <mutex>

#include "api/handles.hpp"
#include "backend/open.hpp"
#include "python/native/stream.hpp"

namespace peerlane::python {

/// Destroyed under the GIL.
struct Loan {
  Buffer buffer;
  int ordinal = 0;
  /// Only such as are sure to live as long as this does.
  std::vector<HeldStream> streams;
};

namespace {

/// Keeps a buffer until a stream has done its work. An operation on the buffer itself would let go
/// early if the one before it failed.
struct Hold {
  void end() {
    const std::lock_guard lock(mutex);
    buffer = {};
  }

  int ordinal = 0;
  Future<void> until;
  Buffer buffer;
  std::mutex mutex{};
};

/// The GIL guards it. It is never destroyed, as it holds Python's objects.
struct Returns {
  std::vector<std::unique_ptr<Loan>> in_capture;
  std::vector<std::weak_ptr<Hold>> holds;
};

Returns& returns() {
  static auto& all = *new Returns;
  return all;
}

/// Its failure is none of the program's, so `sync` does not throw it.
Future<void> observe_quietly(const Buffer& buffer, Stream stream) {
  Future<void> done = observe(buffer, stream);
  detail::Handles::completion(done).mark_seen();
  return done;
}

/// Waits for what the stream holds, with no help from a runtime.
void synchronize(int ordinal, Stream stream) {
  const auto contexts = backend::open(std::array{fmt::format("cuda:{}", ordinal)});
  const backend::FencePtr fence = contexts.front()->record(stream);
  for (Failure fault; !fence->poll(fault);)
    std::this_thread::sleep_for(std::chrono::microseconds(50));
}

void add_current_streams(std::vector<HeldStream>& streams, int ordinal, bool only_lasting) {
  for (const nb::handle found :
       call_package("peerlane._frameworks", "current_streams", ordinal, only_lasting)) {
    const Stream stream = gpu_stream(nb::cast<std::uintptr_t>(found[0]));
    const auto is_same = [&](const HeldStream& known) {
      return known.stream.handle() == stream.handle();
    };
    if (std::ranges::none_of(streams, is_same)) streams.push_back({stream, found[1]});
  }
}

void hold_until_done(const Loan& loan, Stream stream) {
  const auto hold = unlocked([&] {
    order_writes_after(loan.buffer, loan.ordinal, stream);
    auto made = std::make_shared<Hold>();
    made->ordinal = loan.ordinal;
    made->buffer = loan.buffer;
    made->until = observe_quietly(loan.buffer.slice(0, 0), stream);
    made->until.on_ready([made] { made->end(); });
    return made;
  });
  auto& holds = returns().holds;
  if (holds.size() == holds.capacity())
    std::erase_if(holds, [](const auto& other) { return other.expired(); });
  holds.push_back(hold);
}

void end_loan(std::unique_ptr<Loan> loan) {
  if (detail::Handles::memory(loan->buffer)->service->forked()) return;
  std::vector<HeldStream> streams = loan->streams;
  try {
    add_current_streams(streams, loan->ordinal, false);
  } catch (nb::python_error& error) {
    error.discard_as_unraisable("the release of a view of a peerlane.Buffer");
  }
  bool is_in_capture = false;
  for (const HeldStream& each : streams) {
    // A capture is the one misuse here. After any other failure, the GPU runs nothing.
    const Failure failure = attempt([&] { hold_until_done(*loan, each.stream); });
    is_in_capture |= failure && failure->code() == Errc::invalid_argument;
  }
  if (is_in_capture) returns().in_capture.push_back(std::move(loan));
}

/// The current streams are those of the thread that drops it, so it takes the GIL there. Once
/// Python exits, the memory stays to the end of the process.
void drop_loan(Loan* loan) noexcept {
  if (is_leaving()) return;
  attempt([&] {
    with_gil([&] {
      const nb::error_scope being_raised;
      end_loan(std::unique_ptr<Loan>(loan));
    });
  });
}

}  // namespace

void lend(const PyBuffer& buffer, std::shared_ptr<Loan>& loan) {
  constexpr std::size_t max_streams = 64;  // A program may make a new one for each view.
  const int ordinal = buffer.place->ordinal;
  if (ordinal < 0 || buffer.buffer.size() == 0) return;
  if (!loan || loan->streams.size() >= max_streams)
    loan = {new Loan{buffer.buffer, ordinal, {{gpu_stream(0)}}}, drop_loan};
  const std::shared_ptr<Loan> held = loan;  // Another thread may replace it meanwhile.
  add_current_streams(held->streams, ordinal, true);
}

void retry_loans() {
  if (returns().in_capture.empty()) return;
  for (auto& loan : std::exchange(returns().in_capture, {})) end_loan(std::move(loan));
}

bool await_returned_memory(int ordinal) {
  retry_loans();
  bool found = false;
  for (const auto& weak : std::vector(returns().holds)) {
    const std::shared_ptr<Hold> hold = weak.lock();
    if (hold && hold->ordinal != ordinal) continue;
    found = true;
    if (!hold) continue;
    wait_until([&] { return hold->until.wait_for(signal_interval); });
    unlocked([&] { hold->end(); });
  }
  return found;
}

Future<void> observe(const Buffer& buffer, Stream stream) {
  const detail::View view = detail::Handles::view(buffer);
  const auto& service = view.memory->service;
  return detail::Handles::future<Future<void>>(service, service->observe(view, stream));
}

void order_writes_after(const Buffer& buffer, int ordinal, Stream stream) {
  const Future<void> read = observe_quietly(buffer, stream);
  const detail::Completion& outcome = detail::Handles::completion(read);
  if (outcome.settled() && outcome.failure) synchronize(ordinal, stream);
}

}  // namespace peerlane::python
