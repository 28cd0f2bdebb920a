#include "tests/faults/workload.hpp"

#include <algorithm>
#include <optional>

#include "tests/support/rig.hpp"

namespace test {
namespace {

constexpr std::uint64_t large = 100 * kib;

/// Work that has been started, and what became of it.
class Books {
 public:
  /// False if it throws.
  bool attempt(const std::function<void()>& action) {
    try {
      action();
      return true;
    } catch (const pl::Error& error) {
      if (error.code() != pl::Errc::cancelled) codes.push_back(error.code());
      return false;
    }
  }

  void expect(const pl::Buffer& buffer, Data data) {
    reads_.emplace_back(buffer.device().read(buffer), std::move(data));
  }

  /// After a failure, a half may be left without its partner; so that ends the wait.
  void settle() {
    const auto is_settled = [](const pl::Transfer& half) { return half.wait_for(0s); };
    const auto has_failed = [&](const pl::Transfer& half) {
      return is_settled(half) && !attempt([&] { half.get(); });
    };
    CHECK(eventually([&] {
      return !codes.empty() || std::ranges::all_of(halves, is_settled) ||
             std::ranges::any_of(halves, has_failed);
    }));
    for (const pl::Transfer& half : halves) half.cancel();
    for (const pl::Transfer& half : std::exchange(halves, {})) {
      REQUIRE(half.wait_for(test_timeout));
      attempt([&] { half.get(); });
    }
    for (const auto& read : std::exchange(reads_, {})) {
      REQUIRE(read.first.wait_for(test_timeout));
      attempt([&] { CHECK(equal(read.first.get(), read.second)); });
    }
  }

  Codes codes;
  std::vector<pl::Transfer> halves;

 private:
  std::vector<std::pair<pl::Future<pl::Bytes>, Data>> reads_;
};

pl::Buffer scattered(const pl::Device& device, std::uint64_t bytes) {
  std::vector<std::uint64_t> blocks;
  for (std::uint64_t i = 0; i < 50; ++i) blocks.push_back(i * 7 % 50);
  return device.allocate(bytes).blocks(bytes / 50, blocks);
}

/// `user` puts into, and gets from, an exposure of the last device of `owner`, whom it calls
/// `peer`.
void start_accesses(Books& books, const pl::Runtime& owner, const pl::Runtime& user,
                    const std::string& peer) {
  const pl::Device home = owner.device(owner.device_count() - 1);
  const pl::Buffer exposed = home.allocate(2 * large);
  home.write(exposed.slice(0, large), noise(large, 2));
  const pl::Exposure exposure = owner.expose("x", exposed, {.writable = true});
  books.attempt([&] {
    const pl::Device device = user.device(0);
    const pl::Remote remote = user.remote(peer, "x", {pl::Timeout::unless_lost(2s)}).get();
    const pl::Buffer y = scattered(device, large);
    const pl::Transfer got = device.get(remote.slice(0, large), y, {.notify = {{1}}});
    const pl::Transfer put = device.put(y, remote.slice(large, large));
    books.halves.insert(books.halves.end(), {got, put});
    books.expect(y, noise(large, 2));
    books.settle();
    put.get();
    books.expect(exposed.slice(large, large), noise(large, 2));
  });
  REQUIRE(exposure.withdraw().wait_for(test_timeout));
}

void start_within(Books& books, const pl::Runtime& rt) {
  const pl::Device a = rt.device(0);
  const pl::Device b = rt.device(1);
  const std::vector<unsigned> words(large / 4, 3);
  const pl::Buffer x = a.allocate(large);
  const pl::Buffer y = scattered(b, large);
  const pl::Buffer z = a.allocate(large, {.pinned = true});
  a.fill(x, 1U);
  a.launch(compile(a, "add"), {}, x, 2U, words.size());
  books.halves = {rt.copy(x, y), rt.copy(y, z, {.route = pl::Route::staged})};
  const std::span bytes = std::as_bytes(std::span(words));
  books.expect(z, {bytes.begin(), bytes.end()});

  const pl::Buffer from = a.allocate(1000);
  const pl::Buffer to = b.allocate(1000);
  a.receive(1, from);  // It holds the flood back until all of it is there.
  for (std::uint64_t at = 0; at < 1000; at += 100)
    books.halves.push_back(rt.copy(from.slice(at, 100), to.slice(at, 100)));
  books.halves.push_back(b.send(1, upload(b, noise(1000, 1))));
  books.expect(to, noise(1000, 1));
  start_accesses(books, rt, rt, "");
}

void start_with_peer(Books& books, const pl::Runtime& one, const pl::Runtime& two,
                     std::uint64_t id) {
  const pl::Device a = one.device(0);
  const pl::Device b = two.device(0);
  for (const pl::Buffer& x : {a.allocate(100), a.allocate(large), scattered(a, large),
                              a.allocate(large, {.pinned = true})}) {
    const Data data = noise(x.size(), ++id);
    const pl::Buffer y = b.allocate(x.size());
    a.write(x, data);
    books.halves.push_back(a.send(id, x, {.peer = "b"}));
    books.halves.push_back(b.receive(id, y, {.peer = "a"}));
    books.expect(y, data);
  }
  start_accesses(books, two, one, "b");
}

/// `start(books, round)` runs once under the fault, and then until it passes.
void run_twice(Books& books, const Mend& mend,
               const std::function<void(Books&, std::uint64_t)>& start) {
  books.attempt([&] { start(books, 0); });
  books.settle();
  mend();
  std::uint64_t round = 0;
  CHECK(eventually([&] {
    Books again;
    again.attempt([&] { start(again, ++round); });
    again.settle();
    return again.codes.empty();
  }));
}

}  // namespace

Codes work_within(const std::vector<std::string>& devices, const Mend& mend) {
  Books books;
  books.attempt([&] {
    const pl::Runtime rt({.devices = devices, .limits = {.staging_bytes = 128 * kib}});
    run_twice(books, mend, [&](Books& own, std::uint64_t /*round*/) { start_within(own, rt); });
  });
  return books.codes;
}

Codes work_with_peer(const Link& link, const Mend& mend) {
  const pl::ScratchDirectory folder;
  pl::RuntimeOptions options{.limits = {.staging_bytes = 2 * mib, .peer_connections = 1},
                             .secret = "correct horse battery staple",
                             .peer_timeout = 1s};
  if (link.over_tcp) options.limits.ipc_mappings = 0;
  Books books;
  books.attempt([&] {
    std::tie(options.name, options.devices) = std::pair("a", std::vector{link.devices[0]});
    const pl::Runtime one(options);
    std::tie(options.name, options.devices) = std::pair("b", std::vector{link.devices[1]});
    options.listen = link.over_tcp ? "tcp://127.0.0.1:0" : "unix:" + folder.path("b");
    const pl::Runtime two(options);
    two.add_peer("a");
    one.add_peer("b", two.address());
    run_twice(books, mend,
              [&](Books& own, std::uint64_t round) { start_with_peer(own, one, two, 10 * round); });
  });
  return books.codes;
}

Codes work_on_node(const std::vector<std::string>& devices, const Mend& mend) {
  Books books;
  books.attempt([&] {
    const LocalNode node({.runtime = {.devices = devices}});
    run_twice(books, mend, [&](Books& own, std::uint64_t round) {
      const pl::Runtime rt = node.connect();
      const pl::Buffer y = rt.device(1).allocate(large);
      own.halves = {rt.copy(upload(rt.device(0), noise(large, round)), y)};
      own.expect(y, noise(large, round));
      own.settle();
    });
  });
  return books.codes;
}

}  // namespace test
