// Plans whose halves have their partners in another runtime.
#include <csignal>
#include <future>
#include <random>

#include "api/handles.hpp"
#include "tests/peers/support.hpp"

namespace {

using namespace test;

TEST_CASE_FIXTURE(Linked, "two plans, or a plan and plain calls, pair turn by turn") {
  constexpr std::size_t count = 300;
  const pl::Kernel add_on_a = compile(a, "add");
  const pl::Kernel add_on_b = compile(b, "add");
  const pl::Buffer x = upload(a, std::vector(count, 0U));
  const pl::Buffer y = b.allocate(x.size());
  const pl::Plan there_and_back = one.record([&] {
    for (int i = 0; i < 3; ++i) a.launch(add_on_a, {}, x, 1U, count);
    a.send(1, x, to_b);
    a.receive(2, x, to_b);
    for (int i = 0; i < 3; ++i) a.launch(add_on_a, {}, x, 100U, count);
  });
  const auto answer = [&] {
    b.receive(1, y, from_a);
    for (int i = 0; i < 2; ++i) b.launch(add_on_b, {}, y, 10U, count);
    b.send(2, y, from_a);
  };
  const pl::Plan answers = two.record(answer);
  for (int turn = 0; turn < 12; ++turn) {
    const pl::Run run = there_and_back.run();
    turn % 3 == 0 ? answer() : void(answers.run());
    if (turn % 4 == 0) run.get();
  }
  CHECK(download<unsigned>(x) == std::vector(count, 12 * 323U));
}

TEST_CASE_FIXTURE(Linked,
                  "a run that waits for its peer holds back no call of the next that is free") {
  const pl::Kernel add = compile(a, "add");
  const pl::Buffer sent = upload(a, std::vector{0U});
  const pl::Buffer counter = upload(a, std::vector{0U});
  const pl::Plan plan = one.record([&] {
    for (const pl::Buffer& each : {counter, sent}) a.launch(add, {}, each, 1U, std::size_t{1});
    a.send(1, sent, to_b);
  });
  for (int run = 0; run < 3; ++run) plan.run();
  CHECK(download<unsigned>(counter) == std::vector{3U});
  const pl::Buffer y = b.allocate(4);
  for (unsigned run = 1; run <= 3; ++run) {
    b.receive(1, y, from_a);
    CHECK(download<unsigned>(y) == std::vector{run});
  }
}

/// Small buffers on both ends, in an order that is not that of their addresses.
struct Many : Linked {
  static constexpr std::size_t count = 512;
  static constexpr std::uint64_t size = 24;

  static pl::Buffer part(const pl::Buffer& all, std::size_t index) {
    return all.slice(index * 5 % count * size, size);
  }
  void send_each() const {
    for (std::size_t i = 0; i < count; ++i) a.send(i % 100, part(x, i), to_b);
  }
  void receive_each() const {
    for (std::size_t i = 0; i < count; ++i) b.receive(i % 100, part(y, i), from_a);
  }

  [[nodiscard]] std::uint64_t settled() const { return two.stats().succeeded + two.stats().failed; }
  /// Calls both at the same time, and waits for their work. Returns whether that was one transfer.
  bool together(const std::function<void()>& on_a, const std::function<void()>& on_b) const {
    const std::uint64_t before = settled();
    std::atomic<int> arrived = 0;
    const auto meet = [&] {
      for (++arrived; arrived < 2;) std::this_thread::yield();
    };
    std::future<void> other = std::async(std::launch::async, [&] { meet(), on_b(), b.sync(); });
    meet();
    on_a();
    a.sync();
    other.get();
    return settled() - before < count / 2;
  }
  void fill_and_connect(std::uint64_t seed) const {
    a.write(x, noise(x.size(), seed)).get();
    one.send_message(0, {}, {.peer = "b"}).get();
    two.receive_message(0, {.peer = "a"}).get();
  }

  const pl::Buffer x = a.allocate(count * size);
  const pl::Buffer y = b.allocate(count * size);
  const pl::Plan sends = one.record([&] { send_each(); });
  const pl::Plan receives = two.record([&] { receive_each(); });
};

TEST_CASE_FIXTURE(Many, "runs that meet move their halves as a batch, and else one by one") {
  std::mt19937 random(1);
  unsigned batched = 0;
  for (std::uint64_t round = 0; round < 24 || (batched == 0 && round < 2000); ++round) {
    fill_and_connect(round);
    const auto way = [&](const pl::Plan& plan, const std::function<void()>& calls) {
      return [&plan, calls, choice = random() % 6] {
        if (choice == 0) std::this_thread::sleep_for(5ms);
        choice == 1 ? calls() : void(plan.run());
      };
    };
    const auto on_a = way(sends, [&] { send_each(); });
    batched += together(on_a, way(receives, [&] { receive_each(); })) ? 1U : 0U;
    REQUIRE(holds(y, noise(x.size(), round)));
  }
  CHECK(batched > 0);
  CHECK(one.stats().failed_turns + two.stats().failed_turns == 0);
}

TEST_CASE_FIXTURE(Many, "runs whose turns or sizes differ pair as their calls would") {
  fill_and_connect(1);
  const pl::Buffer spare = b.allocate(size);
  a.send(99, upload(a, noise(size, 2)), to_b);
  CHECK_FALSE(
      together([&] { sends.run(); }, [&] { receives.run(), b.receive(99, spare, from_a); }));
  CHECK(holds(part(y, 99), noise(size, 2)));
  CHECK(holds(part(y, 199), download(part(x, 99))));
  CHECK(holds(spare, download(part(x, 499))));

  const pl::Plan uneven = two.record([&] {
    for (std::size_t i = 0; i < count; ++i)
      b.receive(i % 100, part(y, i).slice(0, i == 7 ? 8 : size), from_a);
  });
  CHECK_FALSE(together([&] { CHECK_FAILS(sends.run().get(), size_mismatch, "7"); },
                       [&] { CHECK_FAILS(uneven.run().get(), size_mismatch, "7"); }));
  CHECK(holds(part(y, 99), download(part(x, 99))));
}

TEST_CASE_FIXTURE(Many, "a half that waits for an earlier partner holds back no other of its run") {
  fill_and_connect(1);
  const pl::Transfer earlier = a.receive(1000, part(x, 0), to_b);
  together([&] { sends.run(); },
           [&] {
             receives.run();
             CHECK(holds(part(y, 1), download(part(x, 1))));
             b.send(1000, upload(b, noise(size, 2)), from_a);
           });
  CHECK(holds(part(y, 0), noise(size, 2)));
}

TEST_CASE_FIXTURE(Many, "batches go both ways at once, between the kernels of their runs") {
  const auto step = [&](const pl::Runtime& rt, const pl::Buffer& own,
                        const pl::TransferOptions& peer) {
    const pl::Device device = rt.device(0);
    const pl::Kernel add = compile(device, "add");
    const pl::Buffer other = device.allocate(own.size());
    return rt.record([&] {
      device.launch(add, {}, own, 1U, own.size() / 4);
      for (std::size_t i = 0; i < count; ++i) {
        device.receive(i, part(other, i), peer);
        device.send(i, part(own, i), peer);
      }
      rt.copy(other, own);
    });
  };
  fill_and_connect(0);
  a.fill(x, 0U).get();
  b.fill(y, 1000U).get();
  const std::array plans{step(one, x, to_b), step(two, y, from_a)};
  unsigned rounds = 0;
  for (bool was_batch = false; !was_batch || rounds % 2 != 0; ++rounds) {
    REQUIRE(rounds < 2000);
    was_batch |= together([&] { plans[0].run(); }, [&] { plans[1].run(); });
  }
  CHECK(download<unsigned>(x) == std::vector(x.size() / 4, rounds));
  CHECK(download<unsigned>(y) == std::vector(x.size() / 4, 1000 + rounds));
}

TEST_CASE_FIXTURE(Many, "a run that throws fails the batch that its peer counts on") {
  one.add_peer("c");
  const pl::Plan throwing = one.record([&] {
    a.send(1, a.allocate(4), {.peer = "c"});
    send_each();
  });
  one.remove_peer("c");
  fill_and_connect(1);
  for (bool was_batch = false; !was_batch;) {
    pl::Run run;
    std::future<void> other = std::async(std::launch::async, [&] { run = receives.run(); });
    CHECK_FAILS(throwing.run(), not_found, "call 1");
    other.get();
    if (was_batch = two.pending().size() < count / 2; was_batch) {
      CHECK_FAILS(run.get(), cancelled, "batch of 512 receives", "has thrown");
    } else {
      sends.run().get();
      run.get();
    }
  }
  fill_and_connect(2);
  together([&] { sends.run(); }, [&] { receives.run(); });
  CHECK(holds(y, noise(x.size(), 2)));
}

TEST_CASE_FIXTURE(Many,
                  "a run's gets of one exposure are a batch, as are its puts unless they overlap") {
  fill_and_connect(1);
  const pl::Exposure exposure = one.expose("x", x, {.writable = true});
  const pl::Remote theirs = two.remote("a", "x").get();
  const auto completed_by = [&](const std::function<void(std::size_t)>& post) {
    const std::uint64_t before = settled();
    two.record([&] {
         for (std::size_t i = 0; i < count; ++i) post(i);
       })
        .run()
        .get();
    return settled() - before;
  };
  CHECK(completed_by([&](std::size_t i) { b.get(theirs.slice(i * size, size), part(y, i)); }) < 4);
  CHECK(holds(part(y, 3), download(x.slice(3 * size, size))));
  a.fill(x, 0U).get();
  CHECK(completed_by([&](std::size_t i) { b.put(part(y, i), theirs.slice(i * size, size)); }) < 4);
  CHECK(holds(x, noise(x.size(), 1)));
  CHECK(completed_by([&](std::size_t i) { b.put(part(y, 0), theirs.slice(i / 2 * size, size)); }) >=
        count);
}

TEST_CASE_FIXTURE(Many, "a run without a batch that throws has posted no later half") {
  one.add_peer("c");
  const pl::Plan throwing = one.record([&] {
    a.send(1, part(x, 1), to_b);
    a.send(1, part(x, 0), {.peer = "c"});
    for (std::size_t i = 2; i < 20; ++i) a.send(i, part(x, i), to_b);
  });
  one.remove_peer("c");
  fill_and_connect(1);
  CHECK_FAILS(throwing.run(), not_found, "call 2");
  CHECK(one.stats().failed_turns == 1);
}

TEST_CASE_FIXTURE(Many, "the marks of a failed batch on wrapped memory end once it has thrown") {
  fill_and_connect(1);
  const pl::Exposure exposure = one.expose("x", x);
  const pl::Remote theirs = two.remote("a", "x").get();
  const pl::Runtime other({.devices = {b.info().name}});
  const pl::Buffer owned = upload(other.device(0), noise(y.size(), 2));
  other.device(0).sync();
  const pl::Buffer wrapped = b.wrap(owned.address(), owned.size());
  const pl::Plan gets = two.record([&] {
    for (std::size_t i = 0; i < 32; ++i)
      b.get(theirs.slice(i * size, size), part(i % 2 == 0 ? y : wrapped, i));
  });
  exposure.withdraw().get();
  CHECK_FAILS(gets.run().get(), not_found, "withdrawn");
  CHECK(holds(wrapped, noise(y.size(), 2)));
  CHECK_FAILS(b.read(y).get(), dependency_failed, "withdrawn");
}

// A node takes each call's exposure as its client describes it.
TEST_CASE_FIXTURE(Many, "a get with a wrong size of its exposure is refused among right ones") {
  using pl::detail::Handles;
  fill_and_connect(1);
  const pl::Exposure exposure = one.expose("x", x.slice(0, x.size() / 2));
  const pl::Remote theirs = two.remote("a", "x").get();
  pl::detail::Exposed larger = *Handles::view(theirs).exposed;
  larger.size = x.size();
  const pl::Remote wrong =
      Handles::remote(Handles::memory(y)->service,
                      {std::make_shared<const pl::detail::Exposed>(larger), {{0, x.size()}}});
  const pl::Plan gets = two.record([&] {
    for (std::size_t i = 0; i < 8; ++i) b.get(theirs.slice(i * size, size), part(y, i));
    b.get(wrong.slice(x.size() - size, size), part(y, 8));
  });
  CHECK_THROWS(gets.run().get());
  CHECK(holds(part(y, 7), download(x.slice(7 * size, size))));
}

TEST_CASE("a run's gets of a strided exposure list no more pieces than a view may") {
  const Linked peers([](pl::RuntimeOptions& options) { options.limits.view_pieces = 2048; });
  constexpr std::uint64_t count = 64;
  constexpr std::uint64_t size = 128;
  const pl::Buffer column =
      upload(peers.a, noise(2 * count * size * 2, 1)).strided({count * size}, {4}, 2);
  const pl::Exposure exposure = peers.one.expose("column", column);
  const pl::Remote theirs = peers.two.remote("a", "column").get();
  const pl::Buffer y = peers.b.allocate(count * size);
  const pl::Plan gets = peers.two.record([&] {
    for (std::uint64_t i = 0; i < count; ++i)
      peers.b.get(theirs.slice(2 * i * size, size), y.slice(i * size, size));
  });
  gets.run().get();
  CHECK(holds(y.slice(63 * size, size), download(column.slice(126 * size, size))));
}

TEST_CASE_FIXTURE(Parent, "a run whose peer dies fails, and marks what it had yet to compute") {
  const auto child = start("b");
  const pl::Kernel add = compile(device, "add");
  const pl::Buffer x = device.allocate(4);
  const pl::Buffer y = upload(device, std::vector{0U});
  const pl::Plan plan = rt.record([&] {
    device.receive(7, x, {.peer = "b"});
    device.launch(add, {}, x, 1U, std::size_t{1});
    rt.copy(x, y);
  });
  const pl::Run run = plan.run();
  child->signal(SIGKILL);
  REQUIRE(run.wait_for(test_timeout));
  CHECK_FAILS(run.get(), peer_lost, "'b'");
  CHECK_FAILS(download(y), dependency_failed, "peer_lost");
}

}  // namespace
