// released [URL [SECRET]]: a user's program, written from the manual of 78c9552 and built on the
// public headers alone. With a URL it is a node's client, with TLS if it has a secret. It changes
// only where CHANGELOG.md names a break.
#include <peerlane/peerlane.hpp>

#include <array>
#include <atomic>
#include <cstdio>
#include <numeric>
#include <thread>

namespace pl = peerlane;
using namespace std::chrono_literals;

namespace {

using Floats = std::vector<float>;

void expect(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(what);
}

template <class Call>
void expect_failure(pl::Errc code, const char* what, Call call) {
  try {
    call();
  } catch (const pl::Error& error) {
    return expect(error.code() == code, error.what());
  }
  expect(false, what);
}

pl::Buffer upload(const pl::Device& device, const Floats& values) {
  return device.allocate(std::as_bytes(std::span(values)));
}

Floats download(const pl::Buffer& buffer) {
  const pl::Bytes bytes = buffer.device().read(buffer).get();
  return {bytes.as<float>().begin(), bytes.as<float>().end()};
}

void readme(const pl::Runtime& rt) {
  const char* const text = R"(__global__ void scale(float* x, float by, size_t n) {
    const size_t i = blockIdx.x * size_t{blockDim.x} + threadIdx.x;
    if (i < n) x[i] *= by;
  })";
  const Floats input{1, 2, 3};
  const std::size_t n = input.size();
  const pl::Device a = rt.device(0);
  const pl::Device b = rt.device(1);
  const pl::Buffer x = a.allocate(n * sizeof(float));
  const pl::Buffer y = b.allocate(x.size());
  const pl::Kernel scale = a.compile({.source = text, .entry = "scale"});
  a.write(x, std::as_bytes(std::span(input)));
  a.launch(scale, pl::elementwise(n), x, 4.0F, n);
  const pl::Transfer sent = a.send(7, x);
  const pl::Transfer got = b.receive(7, y, {.timeout = 50s});
  b.launch(scale, pl::elementwise(n), y, 0.5F, n);
  expect(download(y) == Floats{2, 4, 6}, "the README's example");
  const pl::Report report = got.get();
  expect(report.route == pl::Route::direct && report.bytes == 12 && !report.reason.empty() &&
             report.time > 0s && sent.get().bytes == 12,
         "its report");
}

void promises(const pl::Runtime& rt) {
  const pl::Device a = rt.device(0);
  const pl::Device b = rt.device(1);
  const pl::Buffer x = upload(a, {1, 2});
  const pl::Buffer y = upload(b, {0, 0});
  a.sync();
  b.sync();
  const pl::Transfer waiting = b.receive(1, y, {.timeout = pl::forever});
  const pl::Pending listed = rt.pending().at(0);
  expect(listed.side == pl::Side::receive && listed.id == 1 && listed.device == 1, "pending()");
  expect(waiting.cancel() && rt.stats().failed_turns == 1, "a cancelled half keeps its turn");
  expect_failure(pl::Errc::cancelled, "its partner", [&] { a.send(1, x).get(); });
  expect_failure(pl::Errc::dependency_failed, "a mark", [&] { b.read(y).get(); });
  y.clear_failure();
  expect_failure(pl::Errc::timeout, "a timeout", [&] { a.send(2, x, {.timeout = 1ms}).get(); });
  rt.forget(2);
  expect_failure(pl::Errc::size_mismatch, "sizes", [&] { rt.copy(x, y.slice(0, 4)).get(); });
  expect_failure(pl::Errc::cancelled, "sync", [&] { b.sync(); });

  std::atomic<bool> was_called{false};
  a.send(2, x, {.route = pl::Route::staged});
  b.receive(2, y).on_ready([&](const pl::Transfer& done) { was_called = done.wait_for(0s); });
  expect(download(y) == Floats{1, 2}, "the next pair");
  for (int i = 0; i < 20'000 && !was_called; ++i) std::this_thread::sleep_for(1ms);
  expect(was_called, "on_ready");
}

void views_and_memory(const pl::Runtime& rt) {
  const pl::Device device = rt.device(0);
  Floats numbers(12);
  std::iota(numbers.begin(), numbers.end(), 0.0F);
  const pl::Buffer matrix = upload(device, numbers);
  const pl::Buffer column = matrix.strided({3}, {16}, 4, 4);
  const pl::Buffer pages = matrix.blocks(8, std::vector{5, 0});
  expect(download(pl::concat({column, pages})) == Floats{1, 5, 9, 10, 11, 0, 1}, "views");
  // The two sides of a transfer may be cut differently.
  const pl::Buffer target = rt.device(1).allocate(28, {.persistent = true});
  rt.copy(pl::concat({column, pages}), pl::concat({target.slice(24, 4), target.slice(0, 24)}));
  expect(download(target) == Floats{5, 9, 10, 11, 0, 1, 1}, "views of other layouts");

  const Floats bias{1, 2, 3};
  const auto tensors = device.allocate_tensors(
      {{.shape = {2, 3}, .element_bytes = 4, .pitched = true},
       {.shape = {3}, .element_bytes = 4, .data = std::as_bytes(std::span(bias))}});
  const pl::Kernel add_bias = device.compile({.source = R"(
    #include <peerlane/arguments.cuh>
    #include "times.h"
    __global__ void add_bias(peerlane::TensorSpan<float, 2> x, peerlane::Span<const float, int> bias) {
      x(blockIdx.x, threadIdx.x) += TIMES * FACTOR * bias[threadIdx.x];
    })",
                                              .entry = "add_bias",
                                              .defines = {{"FACTOR", "2"}},
                                              .headers = {{"times.h", "#define TIMES 5\n"}},
                                              .checked = true});
  device.fill(tensors[0].view, 1.0F);
  const pl::Profile profile = device.start_profile();
  device.launch(add_bias, {.grid = 2, .block = 3}, tensors[0], pl::in(tensors[1].storage));
  expect(profile.end().get() > 0s, "a profile");
  expect(download(tensors[0].view) == Floats{11, 21, 31, 11, 21, 31}, "tensors");

  pl::Builtins(device).unary(pl::Unary::negate, pl::DataType::f32, matrix, matrix);
  std::array<float, 2> last{};
  device.read_into(matrix.slice(40, 8), std::as_writable_bytes(std::span(last))).get();
  expect(last == std::array{-10.0F, -11.0F}, "a built-in kernel");
  rt.keep("weights", matrix.slice(4, 4));
  expect(download(rt.open("weights")) == Floats{-1}, "a kept buffer");
  rt.drop("weights");
  device.trim();
  expect(device.memory_usage().device.bytes_in_use >= 48, "memory_usage");
}

void own_memory(const pl::Runtime& rt) {
  const pl::Device device = rt.device(0);
  const auto owner = std::make_shared<Floats>(Floats{3, 4});
  const pl::Buffer batch = device.allocate(8, {.pinned = true});
  rt.copy(device.wrap(owner->data(), 8, owner), batch, {.stream = nullptr}).wait_on(nullptr);
  expect(reinterpret_cast<const float*>(batch.in_place().data())[1] == 4, "wrap and in_place");
}

void peers() {
  pl::RuntimeOptions options{.devices = {"host"},
                             .limits = {.pending_operations = 1000},
                             .name = "worker",
                             .listen = "tcp://127.0.0.1:0",
                             .secret = "a secret",
                             .tls = pl::Tls{},
                             .peer_timeout = 10s};
  std::optional<pl::Runtime> worker(options);
  options.name = "trainer";
  const pl::Runtime trainer(options);
  const pl::Buffer weights = upload(trainer.device(0), {5, 6});
  for (int life = 0; life < 2; ++life) {
    trainer.add_peer("worker", worker->address());
    const std::array<std::uint64_t, 1> shape{2};
    trainer.send_message(1, std::as_bytes(std::span(shape)), {.peer = "worker"}).get();
    const pl::Transfer sent = trainer.device(0).send(1, weights, {.peer = "worker"});
    const pl::Bytes heard = worker->receive_message(1, {.peer = "trainer"}).get();
    const pl::Buffer own = worker->device(0).allocate(4 * heard.as<std::uint64_t>()[0]);
    worker->device(0).receive(1, own, {.peer = "trainer", .timeout = 1min});
    expect(download(own) == Floats{5, 6} && sent.get().route == pl::Route::ipc,
           "a peer's transfer");

    // A worker that restarts counts from zero.
    const pl::Transfer unpaired = trainer.device(0).send(1, weights, {.peer = "worker"});
    options.name = "worker";
    worker.emplace(options);
    expect_failure(pl::Errc::peer_lost, "a lost peer", [&] { unpaired.get(); });
  }
  trainer.remove_peer("worker");
}

}  // namespace

int main(int argc, char** argv) {
  try {
    pl::ConnectOptions options{.name = "loader"};
    if (argc > 2) options = {.secret = argv[2], .tls = pl::Tls{}};
    pl::Runtime rt =
        argc > 1 ? pl::connect(argv[1], options) : pl::Runtime({.devices = {"host", "host"}});
    readme(rt);
    promises(rt);
    views_and_memory(rt);
    if (argc == 1) own_memory(rt);
    if (argc == 1) peers();
    rt.close();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
  std::puts("It still works.");
}
