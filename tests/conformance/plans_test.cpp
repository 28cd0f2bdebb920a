// Plans: a run is as if its calls were made again.
#include <numeric>
#include <thread>

#include "tests/support/rig.hpp"

namespace {

using namespace test;

using Words = std::vector<unsigned>;

struct Planning : Pair {
  [[nodiscard]] static pl::Buffer word(const pl::Device& device, unsigned value) {
    return upload(device, Words{value});
  }
  [[nodiscard]] static unsigned value_of(const pl::Buffer& buffer) {
    return download<unsigned>(buffer).at(0);
  }
  void add(const pl::Buffer& x, unsigned value) const {
    x.device().launch(adder, {}, x, value, x.size() / 4);
  }
  /// How many operations one run becomes.
  [[nodiscard]] std::uint64_t operations_of(const pl::Plan& plan,
                                            const pl::RunOptions& options = {}) const {
    a.sync();
    b.sync();
    const std::uint64_t before = rt.stats().succeeded;
    plan.run(options).get();
    return rt.stats().succeeded - before;
  }

  pl::Kernel adder = compile(a, "add");
};

TEST_CASE_FIXTURE(Planning, "recording runs nothing, and each run does it all again") {
  const pl::Buffer x = word(a, 1);
  const pl::Buffer y = word(b, 0);
  const pl::Buffer z = b.allocate(8);
  pl::Transfer sent;
  const pl::Plan plan = rt.record([&] {
    for (unsigned step = 1; step <= 20; ++step) {
      add(x, step);
      sent = a.send(1, x);
      b.receive(1, y);
      add(y, 1000);
      rt.copy(y, x);
    }
    b.fill(z, std::uint16_t{0x0102});
  });
  CHECK_FAILS(sent.get(), invalid_argument, "recorded call");
  CHECK(value_of(x) == 1);
  for (int run = 0; run < 50; ++run) plan.run();
  CHECK(value_of(x) == 1 + 50 * 20'210);
  CHECK(download<unsigned>(z) == Words(2, 0x01020102));
  CHECK(rt.record([] {}).run().wait_for(0s + test_timeout));
  CHECK_FAILS(pl::Plan().run(), invalid_argument, "empty");
}

TEST_CASE_FIXTURE(Planning, "many transfers of any size and alignment are one operation") {
  const Data data = noise(400 * kib, 1);
  Data expected = repeated(data.size() + 16, 0);
  const pl::Buffer x = upload(a, data);
  const pl::Buffer y = upload(b, expected);
  std::uint64_t bytes = 0;
  const pl::Plan plan = rt.record([&] {
    for (const bool sends : {false, true}) {
      for (std::uint64_t i = 0; i < 400; ++i) {
        const std::uint64_t from = i * kib + i % 7;
        const std::uint64_t to = from + i % 5 * 4;
        const std::uint64_t size = i * i % 990;
        sends ? a.send(i % 9, x.slice(from, size)) : b.receive(i % 9, y.slice(to, size));
        std::copy_n(&data[from], size, &expected[to]);
        bytes += sends ? size : 0;
      }
    }
  });
  const std::uint64_t count = operations_of(plan);
  CHECK(holds(y, expected));
  CHECK(rt.stats().direct_bytes + rt.stats().staged_bytes == bytes);
  if (rt.route(a, b).route == pl::Route::direct && a.info().uuid.empty() == b.info().uuid.empty())
    CHECK(count == 2);
}

TEST_CASE_FIXTURE(Planning, "a run is ordered against other work by its bytes alone") {
  Latch latch(a);
  const pl::Buffer all = upload(a, Words(64, 0));
  const auto cell = [&](std::uint64_t i) { return all.slice(4 * i, 4); };
  const pl::Plan plan = rt.record([&] {
    for (std::uint64_t i = 0; i < 60; i += 3) rt.copy(cell(i), cell(i + 1));
  });
  latch.stall(cell(3), 7);
  const std::array runs{plan.run(), plan.run(), plan.run()};
  const pl::Future<void> overwritten = a.write(cell(3), std::as_bytes(std::span("abc")));
  CHECK(!runs.back().wait_for(a_while));
  CHECK(!overwritten.wait_for(0s));
  latch.open();
  CHECK(value_of(cell(4)) == 7);

  a.receive(1, cell(5));
  plan.run().get();
  CHECK(value_of(cell(4)) == 0x636261);
}

TEST_CASE_FIXTURE(Planning, "a missing partner holds back only the calls that depend on it") {
  const pl::Buffer x = word(a, 1);
  const pl::Buffer y = word(a, 2);
  const auto add_to_both = [&] {
    for (int i = 0; i < 3; ++i) add(x, 10), add(y, 10);
  };
  pl::Run run;
  SUBCASE("outside the plan") {
    const pl::Plan plan = rt.record(add_to_both);
    a.receive(1, x);
    add(x, 0);
    run = plan.run();
  }
  SUBCASE("within it") {
    const pl::Plan plan = rt.record([&] {
      a.receive(1, x);
      add_to_both();
    });
    a.sync();
    run = plan.run();
    CHECK(rt.pending().size() <= 3);
  }
  CHECK(value_of(y) == 32);
  CHECK(!run.wait_for(a_while));
  a.send(1, y);
  run.get();
  CHECK(value_of(x) == 62);
}

TEST_CASE_FIXTURE(Planning, "a run takes its turns as its calls would") {
  const pl::Buffer x = word(a, 1);
  const pl::Buffer y = word(b, 0);
  const pl::Plan plan = rt.record([&] {
    b.receive(1, y);
    add(x, 1);
    a.send(1, x);
  });
  a.send(1, word(a, 77));
  const pl::Run first = plan.run();
  CHECK(value_of(y) == 77);
  CHECK(!first.wait_for(a_while));
  const pl::Run second = plan.run();
  first.get();
  CHECK(value_of(y) == 2);
  b.receive(1, y);
  second.get();
  CHECK(value_of(y) == 3);

  a.send(1, x).cancel();
  const pl::Run third = plan.run();
  b.receive(1, y).get();
  CHECK_FAILS(third.get(), cancelled);
  plan.run().get();
  CHECK(value_of(y) == 5);
}

TEST_CASE_FIXTURE(Planning, "a failure reaches just the calls that read its result") {
  const pl::Buffer x = word(a, 1);
  const pl::Buffer copied = word(a, 2);
  const pl::Buffer source = word(a, 3);
  const pl::Buffer other = word(a, 4);
  const pl::Plan plan = rt.record([&] {
    a.receive(1, x);
    a.send(2, source);
    add(x, 1);
    add(source, 1);
    rt.copy(x, copied);
    add(source, 1);
    add(other, 1);
  });
  const pl::Run run = plan.run();
  CHECK(run.cancel());
  CHECK_FAILS(run.get(), cancelled, "receive 1");
  CHECK(!run.cancel());
  a.sync();
  CHECK_FAILS(value_of(copied), dependency_failed, "receive 1");
  CHECK(value_of(source) == 5);
  CHECK(value_of(other) == 5);

  const pl::Plan reader = rt.record([&] {
    add(other, 1);
    add(copied, 1);
    a.fill(x, 8U);
    add(x, 1);
  });
  reader.run();
  CHECK_FAILS(a.sync(), dependency_failed);
  CHECK(value_of(other) == 6);
  CHECK(value_of(x) == 9);
}

TEST_CASE_FIXTURE(Planning, "nor does it reach further behind a part that was made call by call") {
  Latch latch(a);
  const pl::Buffer x = word(a, 1);
  const pl::Buffer y = word(a, 2);
  const pl::Buffer copied = word(a, 3);
  const pl::Buffer other = word(a, 4);
  const pl::Buffer source = word(b, 5);
  const pl::Buffer sent = b.allocate(4);
  const pl::TransferOptions staged{.route = pl::Route::staged};
  const pl::Plan plan = rt.record([&] {
    rt.copy(x, y);
    rt.copy(y, sent, staged);  // It ends the first part.
    rt.copy(y, copied);
    add(other, 1);
  });
  latch.stall(x);
  const pl::Transfer doomed = rt.copy(source, x, staged);
  const pl::Run run = plan.run();
  CHECK(doomed.cancel());
  latch.open();
  CHECK_FAILS(run.get(), dependency_failed, "cancelled");
  CHECK_FAILS(value_of(copied), dependency_failed);
  CHECK(value_of(other) == 5);
}

TEST_CASE_FIXTURE(Planning, "parts stay fused behind any number of the run's own halves") {
  constexpr unsigned steps = 4200;  // More than a run searches for missing partners.
  if (a.info().name != "host" || node) return skip("it is the same on any rig");
  const pl::Buffer x = upload(a, Words{0, 0});
  const pl::Plan plan = rt.record([&] {
    for (unsigned id = 0; id < steps; ++id) {
      a.receive(id, x.slice(0, 4));
      add(x, 1);
    }
    add(x, 1);
  });
  const pl::Run run = plan.run();
  CHECK(rt.stats().pending == 2 * steps);
  run.cancel();
}

TEST_CASE("calls with more conflicts than a runtime may hold are not fused") {
  const Pair pair({.pending_conflicts = 1000});
  const pl::Buffer cache = upload(pair.a, Words(64, 0));
  const pl::Buffer copies = pair.a.allocate(64 * cache.size());
  const auto operations_of = [&](unsigned steps) {
    const pl::Plan plan = pair.rt.record([&] {
      for (unsigned i = 0; i < steps; ++i) {
        pair.a.fill(cache.slice(4 * i, 4), steps);
        pair.rt.copy(cache, copies.slice(i * cache.size(), cache.size()));
      }
    });
    pair.a.sync();
    const std::uint64_t before = pair.rt.stats().succeeded;
    plan.run().get();
    return pair.rt.stats().succeeded - before;
  };
  CHECK(operations_of(8) == 1);
  CHECK(operations_of(64) == 3 * 64);
  Words expected(64, 64);
  expected.back() = 0;
  CHECK(download<unsigned>(copies.slice(62 * cache.size(), cache.size())) == expected);
}

TEST_CASE_FIXTURE(Planning, "a launch keeps the tensor and the tensor map that it was given") {
  const pl::Kernel bump = a.compile({.source = R"(
    #include <peerlane/arguments.cuh>
    __global__ void bump(peerlane::TensorSpan<unsigned, 1> x) { x(1) += 10; })",
                                     .entry = "bump"});
  const pl::Buffer x = upload(a, Words{1, 2, 3, 4});
  const pl::Plan plan = rt.record([&] {
    for (int i = 0; i < 2; ++i) a.launch(bump, {}, pl::tensor(x, {2}, {8}, 4));
  });
  plan.run();
  const pl::Profile profile = a.start_profile();
  plan.run();
  CHECK(download<unsigned>(x) == Words{1, 2, 43, 4});

  if (!a.info().features.tensor_maps) return;
  const pl::Kernel take = a.compile({.source = R"(
    #include <peerlane/arguments.cuh>
    __global__ void take(const __grid_constant__ peerlane::TensorMap map) {})",
                                     .entry = "take"});
  const pl::Buffer tiles = a.allocate(256);
  const pl::Plan reader = rt.record([&] {
    a.launch(take, {}, pl::in(a.tensor_map(tiles, {.shape = {64}, .format = pl::Tiled{{4}}})));
  });
  reader.run().get();
  a.receive(1, tiles).cancel();
  CHECK_FAILS(reader.run().get(), dependency_failed);
}

TEST_CASE_FIXTURE(Planning, "pairs that cannot be copied fail in each run") {
  const pl::Buffer x = word(a, 1);
  const pl::Buffer y = word(b, 2);
  const pl::Plan unequal = rt.record([&] {
    a.send(1, x);
    b.receive(1, b.allocate(8));
  });
  const pl::Plan cycle = rt.record([&] {
    a.send(2, x);
    b.send(3, y);
    a.receive(3, x);
    b.receive(2, y);
  });
  const pl::Plan alone = rt.record([&] { a.send(4, a.allocate(1), {.timeout = 10ms}); });
  for (int run = 0; run < 2; ++run) {
    CHECK_FAILS(unequal.run().get(), size_mismatch);
    CHECK_FAILS(alone.run().get(), timeout);
  }
  CHECK_FAILS(cycle.run().get(), invalid_argument, "cycle");
}

TEST_CASE_FIXTURE(Planning, "what a plan cannot hold is refused, and nothing has run") {
  const pl::Buffer x = word(a, 1);
  const auto recorded = [&](const std::function<void()>& call) {
    return rt.record([&] {
      add(x, 1);
      call();
    });
  };
  CHECK_FAILS(recorded([&] { a.read(x); }), invalid_argument, "read", "a plan holds only");
  CHECK_FAILS(recorded([&] { a.write(x, noise(4, 1)); }), invalid_argument, "a plan holds only");
  CHECK_FAILS(recorded([&] { a.sync(); }), invalid_argument, "a plan holds only");
  CHECK_FAILS(recorded([&] { rt.send_message(1, {}); }), invalid_argument, "a plan holds only");
  CHECK_FAILS(recorded([&] { x.clear_failure(); }), invalid_argument, "a plan holds only");
  CHECK_FAILS(recorded([&] { (void)rt.record([] {}); }), invalid_argument, "recording already");
  CHECK_FAILS(recorded([&] { a.launch(adder, {}, x); }), invalid_argument, "call 2 of the plan");
  CHECK_FAILS(recorded([&] { a.send(1, x, {.peer = "nobody"}); }), not_found, "call 2", "nobody");
  CHECK_FAILS(rt.record({}), invalid_argument, "empty");
  CHECK(value_of(x) == 1);
}

TEST_CASE_FIXTURE(Planning, "other threads are not recorded, and a plan may hold another's run") {
  const pl::Buffer x = word(a, 0);
  const pl::Plan inner = rt.record([&] {
    add(x, 1);
    std::jthread([&] { add(x, 100); }).join();
  });
  const pl::Plan outer = rt.record([&] {
    for (int i = 0; i < 3; ++i) inner.run();
  });
  CHECK(value_of(x) == 100);
  {
    std::vector<std::jthread> runners(4);
    for (std::jthread& each : runners) {
      each = std::jthread([&] {
        for (int run = 0; run < 25; ++run) outer.run();
      });
    }
  }
  CHECK(value_of(x) == 400);
}

TEST_CASE_FIXTURE(Planning, "if a call of a run throws, the halves before it are cancelled") {
  const pl::Buffer x = word(a, 1);
  const pl::Plan plan = rt.record([&] {
    a.receive(1, a.allocate(4));
    a.send(2, x);
    add(x, 1);
  });
  const pl::Transfer rival = b.send(2, word(b, 0));
  CHECK_FAILS(plan.run(), invalid_argument, "call 2 of the plan, send 2");
  a.sync();
  CHECK(std::ranges::count(rt.pending(), 0U, &pl::Pending::device) == 0);
  CHECK(value_of(x) == 1);
}

TEST_CASE_FIXTURE(Planning,
                  "a plan keeps its memory and its kernels until its last run has ended") {
  Latch latch(a);
  const pl::Buffer result = word(a, 0);
  const std::uint64_t before = rt.stats().bytes_in_use;
  pl::Plan plan = rt.record([&] {
    const pl::Buffer scratch = a.allocate(mib);
    a.launch(compile(a, "number"), {}, pl::out(scratch), 5U, std::size_t{8});
    rt.copy(scratch.slice(12, 4), result);
  });
  a.trim();
  CHECK(rt.stats().bytes_in_use == before + mib);
  latch.stall(result);
  plan.run();
  plan = {};
  CHECK(rt.stats().bytes_in_use == before + mib);
  latch.open();
  CHECK(value_of(result) == 8);
  CHECK(eventually([&] { return rt.stats().bytes_in_use == before; }));

  plan = rt.record([&] { add(result, 1), add(result, 1); });
  rt.close();
  CHECK_FAILS(plan.run().get(), shutting_down);
}

TEST_CASE_FIXTURE(Planning, "a run takes new block indices, and is ordered by those") {
  Words numbers(16);
  std::iota(numbers.begin(), numbers.end(), 0U);
  const pl::Buffer pool = upload(a, numbers);
  const pl::Buffer target = upload(b, Words(16, 0));
  const auto blocks = [](const pl::Buffer& whole, std::vector<std::uint64_t> indices) {
    return whole.blocks(4, std::move(indices));
  };
  // The second are one run of bytes.
  for (const std::vector<std::uint64_t>& first : {std::vector<std::uint64_t>{7, 1, 3}, {0, 1, 2}}) {
    a.write(pool, std::as_bytes(std::span(numbers)));
    b.fill(target, 0U);
    const pl::Buffer from = blocks(pool, first);
    const pl::Buffer to = blocks(target, first);
    const pl::Plan plan = rt.record([&] {
      add(pool.slice(48, 4), 100);
      a.send(1, from);
      b.receive(1, to);
      add(pool.slice(52, 4), 100);
      add(pool.slice(48, 4), 100);
    });
    plan.run({.views = {{from, blocks(pool, {13, 12, 5})}, {to, blocks(target, {15, 14, 9})}}});
    plan.run();
    Words expected(16);
    for (const std::uint64_t index : first) expected[index] = numbers[index];
    expected[15] = 13;
    expected[14] = 112;
    expected[9] = 5;
    CHECK(download<unsigned>(target) == expected);

    CHECK_FAILS(plan.run({.views = {{from, blocks(pool, {1})}}}), invalid_argument, "4 bytes");
    CHECK_FAILS(plan.run({.views = {{from, to}}}), invalid_argument, "device");
    CHECK_FAILS(plan.run({.views = {{pool, pool}}}), invalid_argument, "no call");
    CHECK_FAILS(plan.run({.views = {{from, from}, {from, from}}}), invalid_argument, "the same");
    CHECK_FAILS(plan.run({.views = {{pool.slice(48, 4), pool.slice(0, 4)}}}), invalid_argument,
                "address");
    CHECK_FAILS(plan.run({.views = {{to, blocks(target, {1, 1, 4})}}}), invalid_argument, "twice");
    CHECK(rt.stats().failed_turns == 0);
    a.sync();
  }
}

TEST_CASE_FIXTURE(Planning, "a plan holds gets and puts, and takes new views of their exposure") {
  const pl::Buffer exposed = upload(b, Words{1, 2, 3, 4, 0, 0, 0, 0});
  rt.expose("cells", exposed, {.writable = true});
  const pl::Remote cells = rt.remote("", "cells").get();
  const pl::Remote from = cells.blocks(4, {1, 0});
  const pl::Remote to = cells.slice(16, 8);
  const pl::Buffer x = a.allocate(8);
  const pl::Plan plan = rt.record([&] {
    a.get(from, x);
    add(x, 10);
    a.put(x, to, {.notify = pl::Notification{5, noise(3, 1)}});
  });
  plan.run();
  plan.run({.remotes = {{from, cells.blocks(4, {3, 2})}, {to, cells.blocks(4, {7, 6})}}}).get();
  CHECK(download<unsigned>(exposed) == Words{1, 2, 3, 4, 12, 11, 13, 14});
  for (int run = 0; run < 2; ++run) CHECK(equal(rt.receive_message(5).get(), noise(3, 1)));
  CHECK_FAILS(plan.run({.remotes = {{to, cells.blocks(4, {7, 7})}}}), invalid_argument, "twice");
}

TEST_CASE_FIXTURE(Planning, "launches in a row are one operation, unless a profile times them") {
  const pl::Buffer x = word(a, 0);
  const pl::Buffer grid = upload(a, Words{1, 1, 1});
  const pl::Plan plan = rt.record([&] {
    for (int i = 0; i < 300; ++i) add(x, 1);
  });
  CHECK(operations_of(plan) == 1);
  const pl::Profile profile = a.start_profile();
  CHECK(operations_of(plan) == 300);
  CHECK(profile.end().get() > 0ns);
  rt.record([&] { a.launch_indirect(adder, grid, {}, x, 5U, std::size_t{1}); }).run();
  CHECK(value_of(x) == 605);
}

TEST_CASE_FIXTURE(Planning, "the mark that a run leaves on wrapped memory ends once it is known") {
  if (lacks("wrap")) return;
  const pl::Buffer home = word(a, 1);
  const pl::Buffer wrapped = a.wrap(home.address(), 4);
  const pl::Buffer x = word(a, 1);
  const pl::Run run = rt.record([&] {
                          a.receive(1, x);
                          add(x, 1);
                          rt.copy(x, wrapped);
                        }).run();
  b.send(1, b.allocate(8));
  REQUIRE(run.wait_for(test_timeout));
  CHECK_FAILS(value_of(wrapped), dependency_failed);
  CHECK_FAILS(run.get(), size_mismatch);
  CHECK(value_of(wrapped) == 1);
}

}  // namespace
