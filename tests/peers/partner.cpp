#include "tests/peers/partner.hpp"

#include "base/failure.hpp"

namespace test {
namespace {

enum MessageId : std::uint64_t { task_id = 1, posted_id, outcome_id };

void tell(const pl::Runtime& rt, MessageId id, std::string_view text = {}) {
  rt.send_message(id, std::as_bytes(std::span(text)), {.peer = "a"}).get();
}

[[noreturn]] void flood(const pl::Runtime& rt, const Host& host, const Task& task) {
  const pl::Device device = rt.device(0);
  const Bytes out(device, task.memory, task.size);
  const Bytes in(device, task.memory, task.size);
  device.write(out.buffer, noise(task.size, task.seed)).get();
  tell(rt, posted_id);
  const pl::TransferOptions options{.stream = host.stream(), .peer = "a", .route = task.route};
  while (true) {
    const pl::Transfer sent = device.send(1, out.buffer, options);
    device.receive(2, in.buffer, options).get();
    sent.get();
  }
}

std::string post_half(const pl::Runtime& rt, const Host& host, const Task& task) {
  const pl::Device device = rt.device(0);
  const bool sends = task.side == pl::Side::send;
  const Data data = noise(task.size, task.seed);
  const Bytes bytes(device, task.memory, task.size);
  device.write(bytes.buffer, sends ? data : repeated(task.size, 0)).get();
  const pl::TransferOptions options{.stream = host.stream(), .peer = "a", .route = task.route};
  const pl::Transfer half =
      sends ? device.send(1, bytes.buffer, options) : device.receive(1, bytes.buffer, options);
  if (task.waits_on_stream && host.context) half.enqueue_wait(host.stream());
  tell(rt, posted_id);
  host.synchronise();
  const pl::Report report = half.get();
  return holds(bytes.buffer, data) ? fmt::format("{}: {}", to_string(report.route), report.reason)
                                   : "wrong bytes";
}

}  // namespace

Bytes::Bytes(const pl::Device& device, Memory kind, std::uint64_t size) {
  const int gpu = shared_gpu(device);
  if (kind == Memory::own) {
    buffer = device.allocate(size);
    return;
  }
  if (gpu < 0) {
    memory = {std::malloc(size), std::free};
  } else {
    const app::Context context(gpu);
    app::Handle inner = app::allocate(
        context, kind == Memory::exportable ? app::Memory::exportable : app::Memory::plain, size);
    memory = {inner.get(), [gpu, inner](void*) mutable {
                const app::Context again(gpu);
                inner.reset();
              }};
  }
  buffer = device.wrap(memory.get(), size, kind == Memory::owned ? memory : nullptr);
}

Host::Host(const pl::Device& device) {
  if (shared_gpu(device) < 0) return;
  context.emplace(shared_gpu(device));
  own_stream = app::make_stream();
}

void Host::synchronise() const {
  if (own_stream) app::synchronise(own_stream.get());
}

void do_tasks(const pl::Runtime& rt) {
  const Host host(rt.device(0));
  while (true) {
    const Task task = rt.receive_message(task_id, {.peer = "a"}).get().as<Task>()[0];
    if (task.kind == Task::Kind::flood) flood(rt, host, task);
    std::string result = "trimmed";
    const pl::Failure failure = pl::attempt([&] {
      if (task.kind == Task::Kind::half) return void(result = post_half(rt, host, task));
      rt.device(0).trim();
      tell(rt, posted_id);
    });
    tell(rt, outcome_id, failure ? failure->what() : result);
  }
}

void assign(const pl::Runtime& rt, const std::string& child, const Task& task) {
  rt.send_message(task_id, std::as_bytes(std::span(&task, 1)), {.peer = child});
  rt.receive_message(posted_id, {.peer = child, .timeout = test_timeout}).get();
}

std::string outcome(const pl::Runtime& rt, const std::string& child) {
  // It asks again and again, so that a call which takes the driver at some moments shows.
  for (const auto end = std::chrono::steady_clock::now() + test_timeout;
       std::chrono::steady_clock::now() < end;) {
    pl::Bytes text;
    const pl::Failure failure = pl::attempt(
        [&] { text = rt.receive_message(outcome_id, {.peer = child, .timeout = 1ms}).get(); });
    if (!failure) return {reinterpret_cast<const char*>(text.data()), text.size()};
    if (failure->code() != pl::Errc::timeout) pl::raise(failure);
  }
  return {};
}

}  // namespace test
