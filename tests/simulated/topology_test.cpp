// Machines of several GPUs, with peer access that is missing, limited or broken.
#include <thread>

#include "base/binding.hpp"
#include "base/extent.hpp"
#include "base/failure.hpp"
#include "tests/simulated/setup.hpp"
#include "tests/support/application.hpp"
#include "tests/support/rig.hpp"

namespace {

using namespace test;

TEST_SUITE_BEGIN("driver");

pl::Report checked_copy(const pl::Runtime& rt, std::size_t from, std::size_t to) {
  const Data data = noise(300 * kib, from * 8 + to);
  const pl::Buffer target = rt.device(to).allocate(data.size());
  const pl::Transfer copied = rt.copy(upload(rt.device(from), data), target);
  CHECK(holds(target, data));
  return copied.get();
}

std::size_t occurrences(const std::string& text, const std::string& word) {
  std::size_t count = 0;
  for (auto at = text.find(word); at != std::string::npos; at = text.find(word, at + 1)) ++count;
  return count;
}

TEST_CASE("a driver that drops direct writes one way is found out, and logged once") {
  simulate({.lying = {{0, 1}}});
  const Setting level("PEERLANE_LOG", "warning");
  const Pair pair;
  const std::string log = stderr_of([&] {
    for (int i = 0; i < 3; ++i) {
      const pl::Report report = checked_copy(pair.rt, 0, 1);
      CHECK(report.route == pl::Route::staged);
      CHECK(report.reason.find("probe arrived with wrong bytes") != std::string::npos);
      CHECK(checked_copy(pair.rt, 1, 0).route == pl::Route::direct);
    }
  });
  CHECK(occurrences(log, "from device 0 (cuda:0) to device 1 (cuda:1) are staged") == 1);
  CHECK(occurrences(log, "\n") == 1);
}

TEST_CASE("the VMM memory of pools is probed, with a name or without") {
  simulate({.lying = {{0, 1}}, .lies_only_about_vmm = true});
  const Setting quiet("PEERLANE_LOG", "off");
  for (const char* name : {"a", ""}) {
    const pl::Runtime rt({.devices = rig().devices, .name = name});
    CHECK(checked_copy(rt, 0, 1).route == pl::Route::staged);
    CHECK(checked_copy(rt, 1, 0).route == pl::Route::direct);
  }
}

TEST_CASE("a probe that hangs is an error, after which nothing waits for it") {
  simulate({.lying = {{0, 1}}, .lies_hang = true});
  const Setting quiet("PEERLANE_LOG", "off");
  {
    pl::Runtime earlier({.devices = {"cuda:0"}});
    const pl::Kernel add = compile(earlier.device(0), "add");
    const pl::Buffer x = upload(earlier.device(0), std::vector{1U});
    CHECK_FAILS(Pair(), device_lost, "from cuda:0 to cuda:1", "10 s", "PEERLANE_PEER_ACCESS=0");
    CHECK_FAILS(pl::Runtime({.devices = {"cuda:0"}}), unavailable, "stuck", "restart");
    CHECK_FAILS(compile(earlier.device(0), "number"), unavailable, "stuck");
    earlier.device(0).launch(add, {}, x, 1U, std::size_t{1});
    CHECK(download<unsigned>(x) == std::vector{2U});
    earlier.close();
  }
  sim::end_hangs();  // What was put off is then freed.
  CHECK(eventually([] { return !pl::attempt([] { pl::Runtime({.devices = {"cuda:0"}}); }); }));
  CHECK(sim::live_objects() == 0);
}

TEST_CASE("every kind of idle memory goes back to the driver, after a close too") {
  std::vector<pl::Runtime> runtimes;
  std::vector<pl::Bytes> results;
  for (const char* name : {"", "named", "closed"})
    runtimes.emplace_back(pl::RuntimeOptions{.devices = {"cuda:0"}, .name = name});
  const auto held = [] {
    return std::pair(sim::bytes_in_use(0),
                     sim::call_count("cuMemCreate") - sim::call_count("cuMemRelease"));
  };
  const auto at_start = held();
  for (const pl::Runtime& rt : runtimes) {
    const pl::Device device = rt.device(0);
    std::vector<std::uint64_t> indices;
    for (std::uint64_t i = 0; i < 50; ++i) indices.push_back(i * i % 101);
    const pl::Buffer x = device.allocate(6 * mib);
    device.fill(x, 1U);
    results.push_back(device.read(x.blocks(4, indices)).get());
    for (std::uint64_t size = 1; size < 3 * mib; size *= 3)
      (void)device.allocate(size, {.persistent = true});
  }
  runtimes.back().close();
  results.clear();
  CHECK(sim::bytes_in_use(0) > 12 * mib);
  CHECK(eventually([&] {
    std::this_thread::sleep_for(a_while);
    return held() == at_start;
  }));
  CHECK(runtimes[0].device(0).memory_usage().pinned.reserved_bytes == 0);
}

TEST_CASE("plain pools free nothing unasked, and yet grow to only four times their peak") {
  for (const bool by_choice : {false, true}) {
    for (const pl::AllocateOptions options :
         {pl::AllocateOptions{}, {.persistent = true}, {.pinned = true}}) {
      simulate({.vmm = by_choice, .host_vmm = by_choice});
      const Pair pair({.ipc_mappings = by_choice ? 0U : 1U});
      const auto calls = [] {
        return sim::call_count("cuMemFree") + sim::call_count("cuMemFreeHost") +
               sim::call_count("cuMemCreate");
      };
      const std::uint64_t before = calls();
      for (std::uint64_t size = 6 * mib; size <= 80 * mib; size += 2 * mib) {
        (void)pair.a.allocate(size, options);
        const pl::MemoryUsage usage = pair.a.memory_usage();
        REQUIRE(usage.device.reserved_bytes + usage.pinned.reserved_bytes <= 4 * size + 4 * mib);
      }
      CHECK(calls() == before);
    }
  }
}

TEST_CASE("a probe that faults names the setting that avoids it") {
  simulate({.lying = {{0, 1}}, .lies_fault = true});
  const Setting quiet("PEERLANE_LOG", "off");
  CHECK_FAILS(Pair(), device_lost, "from cuda:0 to cuda:1", "PEERLANE_PEER_ACCESS=0");
  const Setting off("PEERLANE_PEER_ACCESS", "0");
  CHECK(checked_copy(Pair().rt, 0, 1).reason == "PEERLANE_PEER_ACCESS is 0");
}

TEST_CASE("probes do not spoil a graph capture") {
  const app::Context context(0);
  const app::Handle stream = app::make_stream();
  CHECK(app::capture(stream.get(),
                     [] { CHECK(checked_copy(Pair().rt, 0, 1).route == pl::Route::direct); }));
}

TEST_CASE("wrapped memory of another process is not written by peer access") {
  const Setting quiet("PEERLANE_LOG", "off");
  const app::Context context(1);
  const app::Handle memory = app::allocate(context, app::Memory::plain, 100);
  sim::close_to_peers(memory.get());
  const Pair pair;
  const pl::Buffer column = pair.b.wrap(memory.get(), 100).strided({9}, {11}, 1);
  const pl::Report pulled = pair.rt.copy(upload(pair.a, noise(9, 1)), column).get();
  CHECK(pulled.route == pl::Route::direct);
  CHECK(pulled.reason.find("the receiver's reads") != std::string::npos);
  CHECK(holds(column, noise(9, 1)));
  CHECK(pair.rt.copy(pair.a.allocate(9), pair.b.wrap(memory.get(), 9)).get().reason ==
        pulled.reason);
  CHECK(sim::call_count("cuPointerGetAttribute") == 1);
}

TEST_CASE("the receiver's GPU copies what only it can reach, and what neither can is staged") {
  const Setting quiet("PEERLANE_LOG", "off");
  const app::Context first(0);
  const app::Handle source = app::allocate(first, app::Memory::vmm, 2 * mib);
  const app::Context context(1);
  const app::Handle target = app::allocate(context, app::Memory::vmm, 2 * mib);
  const app::Handle stream = app::make_stream();
  const Pair pair;
  const pl::Buffer closed = pair.b.wrap(target.get(), 2 * mib);
  for (const bool parks : {false, true}) {
    const auto data = noise(2 * mib, parks ? 1 : 2);
    const pl::Transfer got = pair.b.receive(1, closed);
    if (parks) got.enqueue_wait(stream.get());
    pair.a.send(1, upload(pair.a, data));
    CHECK(got.get().route == pl::Route::direct);
    CHECK(holds(closed, data));
  }
  const pl::Buffer also_closed = pair.a.wrap(source.get(), 2 * mib);
  pair.a.write(also_closed, noise(2 * mib, 3));
  CHECK(pair.rt.copy(also_closed, closed).get().route == pl::Route::staged);
  CHECK(holds(closed, noise(2 * mib, 3)));
}

TEST_CASE("a binding's default streams are those of the operation's GPU, whichever is current") {
  const Pair pair;
  Latch latch(pair.b);
  const pl::Buffer x = pair.b.allocate(4);
  const app::Context second(1);
  const app::Kernel stall(second, kernel_text, "stall");
  stall.launch(nullptr, 1, latch.flags(), nullptr, 0U, std::size_t{0});
  {
    const app::Context first(0);
    CHECK(pair.b.fill(x, 1U, {.stream = pl::pointer_to(2)}).wait_for(test_timeout));
    for (const auto own : {pl::detail::own_default_stream, pl::detail::own_per_thread_stream})
      CHECK_FALSE(pair.b.read(x, {.stream = pl::pointer_to(own)}).wait_for(a_while));
  }
  latch.open();
  pair.b.sync();
}

TEST_CASE("each direction among 2 to 8 GPUs gets its own route") {
  for (const int gpus : {2, 3, 5, 8}) {
    sim::Config config{.gpus = gpus};
    std::vector<std::string> names;
    for (int from = 0; from < gpus; ++from) {
      names.push_back("cuda:" + std::to_string(from));
      for (int to = 0; to < gpus; ++to) {
        if (from != to && (from * 3 + to) % 4 == 1) config.without_peer_access.insert({from, to});
        if (from != to && (from * 3 + to) % 4 == 2) config.lying.insert({from, to});
      }
    }
    simulate(config);
    const pl::Runtime rt({.devices = names});
    for (int from = 0; from < gpus; ++from) {
      for (int to = 0; to < gpus; ++to) {
        const bool broken =
            config.without_peer_access.contains({from, to}) || config.lying.contains({from, to});
        const pl::Report report =
            checked_copy(rt, static_cast<std::size_t>(from), static_cast<std::size_t>(to));
        CHECK(report.route == (broken ? pl::Route::staged : pl::Route::direct));
      }
    }
  }
}

TEST_CASE("a ring of 8 GPUs passes its values round, with no wait on the host") {
  simulate({.gpus = 8, .without_peer_access = {{3, 4}}});
  const pl::Runtime rt({.devices = {"cuda:0", "cuda:1", "cuda:2", "cuda:3", "cuda:4", "cuda:5",
                                    "cuda:6", "cuda:7"}});
  const pl::Kernel add = compile(rt.device(0), "add");
  std::array<std::array<pl::Buffer, 2>, 8> slots;
  for (unsigned i = 0; i < 8; ++i)
    slots[i] = {upload(rt.device(i), std::vector{1000 * i}), rt.device(i).allocate(4)};
  for (unsigned step = 0; step < 64; ++step) {
    for (unsigned i = 0; i < 8; ++i) {
      rt.device(i).receive(i, slots[i][1 - step % 2]);
      rt.device(i).launch(add, {}, slots[i][step % 2], i, std::size_t{1});
      rt.device(i).send((i + 1) % 8, slots[i][step % 2]);
    }
  }
  for (unsigned i = 0; i < 8; ++i)
    CHECK(download<unsigned>(slots[i][0]) == std::vector{1000 * i + 8 * 28});
}

TEST_CASE("too many peers means staging, and access that is already enabled is fine") {
  simulate({.gpus = 3, .max_peers = 1});
  const pl::Runtime first({.devices = {"cuda:0", "cuda:1"}});
  const pl::Runtime rt({.devices = {"cuda:0", "cuda:1", "cuda:2"}});
  CHECK(checked_copy(rt, 0, 1).route == pl::Route::direct);
  CHECK(checked_copy(rt, 0, 2).reason == "the GPU has reached its limit of peers");
}

TEST_CASE("GPUs are named by ordinal or by UUID, and listing them opens none") {
  const std::vector<pl::DeviceInfo> found = pl::devices();
  REQUIRE(found.size() == 3);
  CHECK(found[1].uuid == "GPU-a1a1a1a1-a1a1-a1a1-a1a1-a1a1a1a1a1a1");
  CHECK(sim::live_contexts(0) + sim::live_contexts(1) == 0);

  const pl::Runtime rt({.devices = {"cuda:GPU-A1A1A1A1-a1a1-a1a1-a1a1-a1a1a1a1a1a1", "cuda:1",
                                    "cuda:" + found[1].uuid + "/private"}});
  CHECK(rt.device(0).info().name == "cuda:1");
  CHECK(rt.device(2).info().name == "cuda:1/private");
  CHECK(sim::live_contexts(0) == 0);
  CHECK(sim::live_contexts(1) == 2);
  CHECK_FAILS(pl::Runtime({.devices = {"cuda:2"}}), not_found, "cuda:2", "among the 2");
  CHECK_FAILS(pl::Runtime({.devices = {"cuda:GPU-00000000-0000-0000-0000-000000000000"}}),
              not_found);
}

TEST_CASE("a kernel is compiled once for each architecture") {
  simulate({.gpus = 4, .architectures = {90, 80, 90, 70}});
  const pl::Runtime rt({.devices = {"cuda:0", "cuda:1", "cuda:2", "cuda:3"}, .cache_dir = ""});
  const std::uint64_t loads = sim::call_count("cuModuleLoadDataEx");
  const std::uint64_t compiles = sim::call_count("nvrtcCompileProgram");
  const pl::Kernel number = compile(rt.device(0), "number");
  CHECK(sim::call_count("cuModuleLoadDataEx") == loads + 2);
  for (unsigned i = 0; i < 6; ++i) {
    const pl::Buffer x = rt.device(i % 3).allocate(4);
    x.device().launch(number, {}, pl::out(x), i, std::size_t{1});
    CHECK(download<unsigned>(x) == std::vector{i});
  }
  CHECK(sim::call_count("nvrtcCompileProgram") == compiles + 2);
  CHECK(sim::call_count("cuModuleLoadDataEx") == loads + 3);
  CHECK_FAILS(compile(rt.device(3), "number"), unavailable, "sm_70");
  const pl::Buffer copy = rt.device(3).allocate(9);  // It needs no compiler.
  rt.copy(upload(rt.device(3), noise(9, 1)), copy);
  CHECK(holds(copy, noise(9, 1)));
}

TEST_CASE("a full GPU gives back the free slabs of every device on it") {
  simulate({.memory_bytes = 64 * mib});
  const pl::Runtime rt({.devices = {"cuda:0", "cuda:0"}});
  CHECK(rt.device(0).allocate(40 * mib).size() == 40 * mib);
  const pl::Buffer kept = rt.device(1).allocate(60 * mib);
  CHECK_FAILS(rt.device(0).allocate(10 * mib), out_of_memory, "10485760");
}

TEST_CASE("when a sender is lost, the receiver's later work does not overtake its earlier work") {
  const Setting quiet("PEERLANE_LOG", "off");
  const Pair pair;
  Latch on_b(pair.b);
  const pl::Kernel trap =
      pair.a.compile({.source = "__global__ void k() { __trap(); }", .entry = "k"});
  const pl::Buffer y = upload(pair.b, std::vector{1U});
  const pl::Future<void> earlier = on_b.stall(y, 1);
  const pl::Transfer copied = pair.rt.copy(pair.a.allocate(4), y);
  CHECK_FALSE(copied.wait_for(a_while));
  const auto overwrite = [&] {
    return pair.b.write(y, std::as_bytes(std::span<const unsigned>({{7}})));
  };
  pl::Future<void> later;
  SUBCASE("queued before the fault") {
    later = overwrite();
    later.wait_on(nullptr);  // Returns once it is in its stream.
  }
  SUBCASE("called after it") {}
  const bool was_queued = later.valid();
  CHECK_FAILS(pair.a.launch(trap, {}).get(), device_lost);
  if (!was_queued) later = overwrite();
  CHECK_FALSE(later.wait_for(a_while));
  on_b.open();
  CHECK_FAILS(copied.get(), device_lost);
  if (was_queued) CHECK_FAILS(earlier.get(), device_lost, "overtaken");
  if (!was_queued) CHECK_NOTHROW(earlier.get());
  CHECK(download<unsigned>(y) == std::vector{7U});
}

TEST_CASE("a fault in a caller's stream fails what follows it, on that GPU or another") {
  const Setting quiet("PEERLANE_LOG", "off");
  for (int round = 0; round < 30; ++round) {
    simulate({.without_peer_access = {{1, 0}}});  // So that `add` faults.
    const Pair pair;
    const app::Context second(1);
    const app::Handle stream = app::make_stream();
    const app::Kernel stall(second, kernel_text, "stall");
    const app::Kernel add(second, kernel_text, "add");
    Latch latch(pair.a);
    const pl::Device& device = round % 3 == 0 ? pair.a : pair.b;
    const pl::Buffer x = device.allocate(4);
    stall.launch(stream.get(), 1, latch.flags(), nullptr, 0U, std::size_t{0});
    const pl::Buffer out_of_reach = pair.a.allocate(4);
    add.launch(stream.get(), 1, out_of_reach.address(), 1U, std::size_t{1});
    const pl::Transfer after = round % 3 == 2
                                   ? device.receive(1, x, {.stream = stream.get()})
                                   : pair.rt.copy(device.allocate(4), x, {.stream = stream.get()});
    // The server then polls seldom, and so finds the copy's end together with the fault.
    if (round % 3 == 0) CHECK_FALSE(after.wait_for(40ms));
    latch.open();
    REQUIRE(after.wait_for(test_timeout));
    if (round % 3 == 0) CHECK_FAILS(after.get(), dependency_failed, "caller's stream", "is lost");
    if (round % 3 != 0) CHECK_FAILS(after.get(), device_lost);
  }
}

TEST_CASE("the simulated driver refuses a kernel's pointer into a GPU that it cannot reach") {
  simulate({.without_peer_access = {{0, 1}}});
  const Pair pair;
  const pl::Kernel add = compile(pair.a, "add");
  const pl::Buffer x = pair.a.allocate(4);
  const pl::Buffer y = pair.b.allocate(4);
  CHECK_NOTHROW(pair.b.launch(add, {}, x.address(), 1U, std::size_t{1}).get());
  CHECK_FAILS(pair.a.launch(add, {}, y.address(), 1U, std::size_t{1}).get(), device_lost,
              "ILLEGAL_ADDRESS");
}

TEST_CASE("the simulated driver reports a broken rule") {
  const app::Context first(0);
  const app::Handle stream = app::make_stream();
  const app::Context second(1);
  const app::Kernel kernel(second, kernel_text, "add");
  CHECK_FAILS(kernel.launch(stream.get(), 1, nullptr, 0U, std::size_t{0}), invalid_argument);
  CHECK(sim::take_violations() ==
        std::vector<std::string>{"cuLaunchKernel: a stream of another context"});
}

TEST_SUITE_END();

}  // namespace
