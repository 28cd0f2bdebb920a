// What only a node has: several clients, their limits, and its loss.
#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <future>

#include "api/handles.hpp"
#include "base/descriptor.hpp"
#include "base/files.hpp"
#include "base/log.hpp"
#include "tests/node/clients.hpp"

using namespace test;

TEST_SUITE_BEGIN("node");

TEST_CASE_FIXTURE(TwoClients,
                  "clients of one space share ids, and each one's sync covers its own work") {
  const Data data = noise(mib, 1);
  const pl::Buffer y = b.allocate(data.size());
  b.receive(1, y);
  b.receive(2, b.allocate(4)).cancel();
  CHECK_NOTHROW(one.device(1).sync());
  a.send(1, upload(a, data));
  CHECK(holds(y, data));
  CHECK_FAILS(b.sync(), cancelled);
  CHECK_FAILS(a.read(y), invalid_argument, "another runtime");
}

TEST_CASE_FIXTURE(TwoClients,
                  "when a client goes, so do its memory, its halves, and at last its turns") {
  const pl::Buffer x = a.allocate(mib);
  const pl::Buffer y = b.allocate(4);
  b.receive(1, y).cancel();
  CHECK_FAILS(a.send(1, x).get(), cancelled);
  a.send(1, x);
  a.send(1, x);
  a.send(2, x);
  one.close();
  CHECK(two.stats().bytes_in_use == 4);
  CHECK(eventually([&] { return two.stats().failed_turns == 3; }));
  CHECK_FAILS(b.receive(1, y).get(), shutting_down, "kept its turn");
  two.close();
  const pl::Runtime three = node.connect();
  CHECK(eventually([&] { return three.stats().failed_turns == 0; }));
}

TEST_CASE("a large write waits for its client's next request, and fails as a whole") {
  const TwoClients clients({.client_write_bytes = 20 * mib});
  const pl::Device& a = clients.a;
  const pl::Buffer x = a.allocate(21 * mib);
  const pl::Buffer y = a.allocate(4);
  const Data data = noise(20 * mib, 1);
  a.send(1, x.slice(0, 4));
  const pl::Future<void> held = a.write(x.slice(0, data.size()), data);
  CHECK(clients.one.pending().at(1).bytes == data.size());
  a.receive(1, y);
  CHECK((holds(y, repeated(4, 0)) && holds(x.slice(0, data.size()), data)));

  a.send(1, x.slice(0, 4));
  CHECK_FAILS(a.write(x, repeated(x.size(), 9)).get(), resource_limit, "client_write_bytes");
  a.receive(1, y).get();
  CHECK_FAILS(a.read(x.slice(4, 1)).get(), dependency_failed);
  x.clear_failure();
  CHECK(holds(x.slice(0, data.size()), data));
  CHECK_NOTHROW(a.write(x, repeated(x.size(), 9)).get());
}

TEST_CASE("a large write takes any parts, with pinned memory or without") {
  for (const std::uint64_t pinned_bytes : {64 * mib, 4 * mib}) {
    pl::node::Config config = config_with();
    config.runtime.limits.pinned_pool_bytes = pinned_bytes;
    const LocalNode node(config);
    const pl::Runtime rt = node.connect();
    const pl::Device a = rt.device(0);
    const pl::Buffer pinned = a.allocate(2 * mib + 1, {.pinned = true});
    const pl::Buffer plain = a.allocate(3 * mib);
    const pl::Buffer rows = a.allocate(14'000'000).strided({7000}, {2000}, 1000);
    const std::array data{noise(plain.size(), 1), noise(pinned.size(), 2), noise(rows.size(), 3)};
    a.write({{plain, data[0]}, {a.allocate(0), Data()}, {pinned, data[1]}, {rows, data[2]}});
    CHECK((holds(plain, data[0]) && holds(pinned, data[1]) && holds(rows, data[2])));
  }
}

TEST_CASE_FIXTURE(TwoClients, "a kept buffer outlives its client, and orders the work of all") {
  const pl::Buffer x = upload(a, noise(100, 1));
  one.keep("weights", x.slice(10, 50));
  const pl::Buffer same = two.open("weights");
  a.receive(1, x.slice(10, 1));
  const pl::Future<pl::Bytes> behind = same.device().read(same.slice(0, 1));
  CHECK_FALSE(behind.wait_for(a_while));
  b.send(1, upload(b, repeated(1, 7)));
  CHECK(equal(behind.get(), repeated(1, 7)));
  one.close();
  two.drop("weights");
  CHECK(holds(same.slice(1, 49), std::span<const std::byte>(noise(100, 1)).subspan(11, 49)));
}

TEST_CASE("a client's limits are its own") {
  const TwoClients clients({.clients = 2,
                            .frame_bytes = 64 * kib,
                            .client_memory_bytes = mib,
                            .client_pending_operations = 4,
                            .client_write_bytes = 100,
                            .client_kernels = 1,
                            .client_handles = 5,
                            .client_view_pieces = 10});
  const pl::Device& a = clients.a;
  const pl::Device& b = clients.b;
  CHECK_FAILS(clients.node.connect(), resource_limit, "limits.clients");
  const pl::Buffer x = a.allocate(mib);
  CHECK_FAILS(a.allocate(1), out_of_memory, "client_memory_bytes");
  const pl::Buffer y = b.allocate(mib);
  const pl::Kernel add = compile(a, "add");
  CHECK_FAILS(compile(a, "number"), resource_limit, "client_kernels");
  CHECK_FAILS(a.compile({.source = std::string(64 * kib, ' ')}), resource_limit, "frame_bytes");
  CHECK_FAILS(a.read(x.blocks(1, {1, 3, 9, 27, 81, 2, 4, 8, 16, 32, 64})), resource_limit,
              "client_view_pieces");
  std::vector<pl::Buffer> empties;
  CHECK_FAILS(
      [&] {
        while (empties.size() < 9) empties.push_back(a.allocate(0));
      }(),
      resource_limit, "client_handles");

  a.send(1, x);
  a.write(x.slice(0, 60), noise(60, 1));
  CHECK_FAILS(a.write(x.slice(60, 60), noise(60, 1)).get(), resource_limit, "client_write_bytes");
  for (int i = 0; i < 2; ++i) a.fill(x.slice(0, 4), 0U);
  CHECK_FAILS(a.fill(x.slice(200, 4), 0U).get(), resource_limit, "client_pending_operations");
  b.receive(1, y).get();
  CHECK_FAILS(a.read(x.slice(200, 4)).get(), dependency_failed);
  for (int i = 0; i < 500; ++i) a.launch(add, {}, x.slice(0, 4), 1U, std::size_t{1});
  CHECK(download<unsigned>(x.slice(0, 4))[0] == 500);
}

TEST_CASE_FIXTURE(TwoClients, "large reads and writes keep their order in little memory") {
  const Data data = noise(static_cast<std::uint64_t>(scaled(90)) * mib + 8, 1);
  const pl::Buffer x = a.allocate(2 * data.size());
  const pl::Buffer view = x.strided({data.size() / 8}, {16}, 8);
  a.write(view, data);
  a.receive(1, x.slice(0, 8));
  const pl::Future<pl::Bytes> held = a.read(view);
  a.fill(x, std::uint8_t{0});
  CHECK(holds(upload(a, noise(5 * mib, 2)), noise(5 * mib, 2)));
  b.send(1, upload(b, std::span(data).first(8)));
  CHECK(equal(held.get(), data));
  CHECK_FAILS(a.write({{x.slice(0, 5 * mib), noise(5 * mib, 1)}, {x.slice(1, 1), noise(1, 1)}}),
              invalid_argument, "twice");
  CHECK(holds(x.slice(0, mib), repeated(mib, 0)));
  a.trim();
  CHECK(equal(a.read(view.slice(0, 8)).get(), repeated(8, 0)));
  CHECK(a.read(view).get().size() == data.size());
  CHECK(a.memory_usage().pinned.reserved_bytes <= 16 * mib);
}

TEST_CASE_FIXTURE(TwoClients, "a long compile holds up no other call") {
  if (rig().devices[0] != "host") return skip("it needs the host compiler");
  const pl::ScratchDirectory scratch;
  const std::string program = scratch.path("c++");
  pl::write_file(
      program,
      fmt::format("#!/bin/sh\ntouch {0}began\nuntil [ -e {0}go ]; do sleep 0.01; done\nexit 1\n",
                  scratch.path("")));
  chmod(program.c_str(), 0700);
  const Setting compiler("PEERLANE_HOST_CXX", program.c_str());
  auto compiling =
      std::async(std::launch::async, [&] { return pl::attempt([&] { compile(a, "add"); }); });
  CHECK(eventually([&] { return access(scratch.path("began").c_str(), F_OK) == 0; }));
  for (const pl::Device& device : {a, b}) CHECK(holds(upload(device, noise(9, 1)), noise(9, 1)));
  pl::write_file(scratch.path("go"), "");
  CHECK(compiling.get() != nullptr);
}

TEST_CASE_FIXTURE(TwoClients, "the calls that need the client's own process are refused") {
  const pl::Buffer x = a.allocate(4, {.pinned = true});
  int own = 0;
  CHECK_FAILS(a.wrap(&own, sizeof own), invalid_argument, "node");
  CHECK_FAILS(x.in_place(), invalid_argument, "node");
  CHECK_FAILS(a.fill(x, 0, {.stream = nullptr}), invalid_argument, "node");
  CHECK_FAILS(a.fill(x, 0).wait_on(nullptr), invalid_argument, "node");
  CHECK_FAILS(a.compile({.hooks = {.after_load = [](void*) {}}}), invalid_argument, "node");
}

TEST_CASE("over TCP and TLS, a node serves clients and transfers with an embedded runtime") {
  for (const bool tls : {false, true}) {
    pl::node::Config config = config_with();
    config.listen = {"tcp://127.0.0.1:0"};
    config.runtime.secret = "long and random";
    if (tls) config.runtime.tls.emplace();
    const LocalNode node(config);
    const std::string url = node->addresses()[1];
    CHECK_FAILS(pl::connect(url), invalid_argument, "secret");
    CHECK_FAILS(pl::connect(url, {.secret = "wrong", .tls = config.runtime.tls}), unauthorized);
    const pl::Runtime client =
        pl::connect(url, {.secret = config.runtime.secret, .tls = config.runtime.tls});
    const pl::Runtime embedded({.devices = {rig().devices[0]},
                                .name = "trainer",
                                .listen = "tcp://127.0.0.1:0",
                                .secret = config.runtime.secret,
                                .tls = config.runtime.tls});
    CHECK_FAILS(
        pl::connect(embedded.address(),
                    {.secret = config.runtime.secret, .tls = config.runtime.tls, .timeout = 1s}),
        unavailable);
    embedded.add_peer("node", url);
    client.add_peer("trainer");
    const Data data = noise(9 * mib, 1);
    const pl::Buffer y = embedded.device(0).allocate(data.size());
    const pl::Buffer x = upload(client.device(0), data);
    client.device(0).send(1, x, {.peer = "trainer"});
    CHECK(embedded.device(0).receive(1, y, {.peer = "node"}).get().route == pl::Route::ipc);
    CHECK((holds(y, data) && holds(x, data)));
  }
}

TEST_CASE_FIXTURE(TwoClients,
                  "once its node has gone, all of a client's work fails with the reason") {
  const pl::Buffer x = a.allocate(4);
  const pl::Transfer waiting = a.send(1, x, {.timeout = pl::forever});
  CHECK(node->stop(pl::make_failure(pl::Errc::device_lost, "a fault"), {}) == 1);
  CHECK_FAILS(waiting.get(), shutting_down);
  CHECK_FAILS(a.read(x).get(), device_lost, "a fault");
  CHECK_FAILS(a.allocate(1), device_lost, "a fault");
  CHECK_FAILS(b.sync(), device_lost);
  CHECK_FAILS(node.connect(), unavailable, "no node answers");
}

// ThreadSanitizer lets the child of a process with threads start none.
#ifndef __SANITIZE_THREAD__
TEST_CASE("a forked child logs its own lines, and none that wait in its parent") {
  std::array<int, 2> ends{};
  REQUIRE(pipe(ends.data()) == 0);
  const pl::Descriptor reading(ends[0]);
  const pl::Descriptor writing(ends[1]);
  std::string taken(static_cast<std::size_t>(fcntl(writing.get(), F_GETPIPE_SZ)), ' ');
  REQUIRE(write(writing.get(), taken.data(), taken.size()) == std::ssize(taken));
  const pl::ScratchDirectory scratch;
  stderr_of([&] {
    dup2(writing.get(), STDERR_FILENO);
    pl::log::plain("stuck");
    pl::log::plain("waiting");
    const pid_t child = fork();
    if (child == 0) {
      dup2(creat(scratch.path("child").c_str(), 0600), STDERR_FILENO);
      pl::log::plain("child");
      pl::log::flush();
      _exit(0);
    }
    waitpid(child, nullptr, 0);
    CHECK(read(reading.get(), taken.data(), taken.size()) == std::ssize(taken));
    pl::log::flush();
  });
  CHECK(pl::read_file(scratch.path("child")) == "child\n");
  CHECK(eventually([&] {
    int bytes = 0;
    return ioctl(reading.get(), FIONREAD, &bytes) == 0 &&
           bytes == sizeof "stuck" + sizeof "waiting";
  }));
}
#endif

TEST_SUITE_END();
