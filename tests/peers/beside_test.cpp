// Transfers with another process, while the application keeps its streams and the driver busy.
#include <csignal>
#include <deque>
#include <future>
#include <random>
#include <thread>

#include "base/environment.hpp"
#include "tests/peers/partner.hpp"

namespace test::beside {
namespace {

/// So that 3 MiB is more than can be staged.
constexpr std::uint64_t staging_bytes = 256 * kib;
constexpr std::uint64_t unstaged = 3 * mib + 5;

pl::RuntimeOptions with_little_staging() {
  pl::RuntimeOptions options = Parent::options(test_timeout);
  options.limits.staging_bytes = staging_bytes;
  return options;
}

struct Application : Parent {
  Application() : Parent{pl::Runtime(with_little_staging())} {}

  [[nodiscard]] pl::Transfer post(pl::Side side, const pl::Buffer& buffer,
                                  pl::Route route = pl::Route::ipc, std::uint64_t id = 1) const {
    const pl::TransferOptions options{
        .stream = host.stream(), .peer = "b", .timeout = 2 * test_timeout, .route = route};
    return side == pl::Side::send ? device.send(id, buffer, options)
                                  : device.receive(id, buffer, options);
  }

  Host host{device};
  std::unique_ptr<Child> child = start("b", "partner");
};

/// Two kernels that spin until the test lets them go: one ahead of a half, and one that stands for
/// a collective behind it.
struct Spinners {
  explicit Spinners(const Application& s)
      : stall(*s.host.context, kernel_text, "stall"),
        code(app::build(s.host.context->gpu(), kernel_text, "add")),
        flags(s.device.allocate(64, {.pinned = true})) {}

  void start(const Application& s, std::size_t index) const {
    word(index) = 0;
    stall.launch(s.host.own_stream.get(), 1, static_cast<unsigned*>(flags.address()) + 2 * index,
                 flags.address(), 0U, std::size_t{0});
  }
  [[nodiscard]] std::atomic_ref<unsigned> word(std::size_t index) const {
    return std::atomic_ref(static_cast<unsigned*>(flags.address())[2 * index]);
  }

  app::Kernel stall;
  app::Code code;
  pl::Buffer flags;
};

std::vector<pl::Route> routes() {
  if (usual_route() == pl::Route::ucx) return {pl::Route::ucx};
  return {pl::Route::ipc, pl::Route::tcp};
}

struct Case {
  pl::Side side;
  bool is_early;
  bool waits;
  Memory memory;
  std::uint64_t size;
  pl::Route route;
};

std::vector<Case> all_cases() {
  std::vector<Case> cases;
  for (const pl::Route route : routes()) {
    for (const auto& [memory, size] : {std::pair{Memory::own, 100 * kib},
                                       {Memory::unowned, 4 * kib},
                                       {Memory::unowned, mib + 3},
                                       {Memory::owned, unstaged},
                                       {Memory::exportable, unstaged},
                                       {Memory::unowned, unstaged}}) {
      const bool is_mapped = route == pl::Route::ipc && memory != Memory::unowned;
      if (route == pl::Route::tcp && memory > Memory::unowned) continue;
      for (unsigned bits = 0; bits < 8; ++bits) {
        const Case next{(bits & 1) != 0 ? pl::Side::send : pl::Side::receive,
                        (bits & 2) != 0,
                        (bits & 4) != 0,
                        memory,
                        size,
                        route};
        if (next.waits || is_mapped || size < unstaged) cases.push_back(next);
      }
    }
  }
  return cases;
}

TEST_CASE_FIXTURE(
    Application,
    "a partner finishes while this process is in a load or a free, behind a collective") {
  const std::optional<Spinners> spinners =
      host.context ? std::optional<Spinners>(*this) : std::nullopt;
  // With one hardware queue, the probes between two GPUs would lie behind the first spinner.
  // Without peer access, it is the first transfers that find that out.
  const bool through_host =
      pl::environment("PEERLANE_PEER_ACCESS") == "0" || rig().devices[1] == "host";
  const bool warms_up = through_host || pl::environment("CUDA_DEVICE_MAX_CONNECTIONS") == "1";
  for (int way = 0; way < 2 && warms_up; ++way) {
    assign(rt, "b", {.side = way == 0 ? pl::Side::send : pl::Side::receive, .size = 1});
    post(way == 0 ? pl::Side::receive : pl::Side::send, upload(device, noise(1, 0))).get();
    REQUIRE(outcome(rt, "b").starts_with("ipc"));
  }
  for (std::uint64_t seed = 0; const Case& each : all_cases()) {
    if (++seed % static_cast<std::uint64_t>(10 / scaled(10)) != 0) continue;
    const bool can_be_staged = each.size < unstaged;
    if (spinners && through_host &&
        (each.route == pl::Route::tcp || each.memory > Memory::unowned ||
         (!can_be_staged && !each.waits)))
      continue;
    INFO("sends ", each.side == pl::Side::send, ", early ", each.is_early, ", waits ", each.waits,
         ", memory ", static_cast<int>(each.memory), ", ", each.size, " bytes by ", each.route);
    const Data data = noise(each.size, seed);
    Bytes bytes(device, each.memory, each.size);
    const std::weak_ptr<void> owner = bytes.memory;
    device.write(bytes.buffer, each.side == pl::Side::send ? data : repeated(each.size, 0)).get();
    const Task task{.side = each.side == pl::Side::send ? pl::Side::receive : pl::Side::send,
                    .size = each.size,
                    .seed = seed,
                    .memory = seed % 3 == 0 ? Memory::own : Memory::unowned,
                    .route = each.route,
                    .waits_on_stream = seed % 5 < 2};
    app::Handle doomed =
        spinners ? app::allocate(*host.context, app::Memory::plain, 4 * mib) : nullptr;

    if (!each.is_early) assign(rt, "b", task);
    if (spinners) spinners->start(*this, 0);
    const pl::Transfer half = post(each.side, bytes.buffer, each.route);
    std::future<void> stuck;
    if (spinners) {
      if (each.waits) half.enqueue_wait(host.stream());
      for (int i = 0; i < 2; ++i) spinners->start(*this, 1);
      stuck = std::async(std::launch::async, [&] {
        const app::Context context(host.context->gpu());
        seed % 2 == 0 ? app::load(spinners->code) : doomed.reset();
      });
      CHECK(stuck.wait_for(5ms) == std::future_status::timeout);
    }
    if (each.is_early) assign(rt, "b", task);
    if (spinners) spinners->word(0) = 1;
    const std::string partners = outcome(rt, "b");
    if (spinners) {
      CHECK(stuck.wait_for(0s) == std::future_status::timeout);
      spinners->word(1) = 1;
    }
    REQUIRE(partners.starts_with(std::string(to_string(each.route)) + ": "));
    half.get();
    if (spinners && through_host)
      CHECK(partners.find("shared pinned memory") != std::string::npos);
    else if (each.route == pl::Route::ipc && spinners && each.is_early &&
             each.memory != Memory::unowned)
      CHECK(
          partners.find(each.side == pl::Side::send ? "maps the source" : "maps the destination") !=
          std::string::npos);
    CHECK(holds(bytes.buffer, data));
    host.synchronise();
    if (each.memory != Memory::owned) continue;
    bytes = {};
    assign(rt, "b", {Task::Kind::trim});
    REQUIRE(outcome(rt, "b") == "trimmed");
    REQUIRE(eventually([&] { return owner.expired(); }));
  }
}

TEST_CASE_FIXTURE(Application, "halves and their waits go on while a thread keeps freeing memory") {
  if (!host.context) return skip("it needs a GPU's streams");
  const app::Kernel assign_words(*host.context, kernel_text, "assign");
  const std::size_t count = 20'000;
  const pl::Buffer x = device.allocate(4 * count);
  const pl::Buffer copy = device.allocate(x.size());
  const std::jthread freeing([&](const std::stop_token& stop) {
    const app::Context context(host.context->gpu());
    for (std::mt19937 random(1); !stop.stop_requested();) {
      const app::Handle doomed = app::allocate(context, app::Memory::plain, 4 * mib);
      std::this_thread::sleep_for(random() % 300 * 1us);
    }
  });
  for (std::uint64_t seed = 0; seed < static_cast<std::uint64_t>(scaled(is_simulated() ? 40 : 500));
       ++seed) {
    for (const pl::Side partners : {pl::Side::send, pl::Side::receive}) {
      assign(rt, "b", {.side = partners, .size = x.size(), .seed = seed, .route = routes()[0]});
      const bool receives = partners == pl::Side::send;
      post(receives ? pl::Side::receive : pl::Side::send, receives ? x : copy, routes()[0])
          .enqueue_wait(host.stream());
      if (receives)
        assign_words.launch(host.own_stream.get(), 32, copy.address(), x.address(), count);
      REQUIRE(outcome(rt, "b").starts_with(to_string(routes()[0])));
    }
  }
  host.synchronise();
}

TEST_CASE_FIXTURE(Application, "a partner finishes while an earlier get waits for the driver") {
  if (!host.context) return skip("it needs a GPU's streams");
  const Spinners spinners(*this);
  pl::RuntimeOptions options = peer_options("c");
  options.devices = {"host"};
  options.limits.ipc_mappings = 0;
  const pl::Runtime other(options);
  other.add_peer("a", rt.address());
  rt.add_peer("c");
  const pl::Device c = other.device(0);
  const Data exposed = noise(8 * kib, 1);
  const pl::Exposure exposure = rt.expose("x", upload(device, exposed));
  const pl::Remote remote = other.remote("a", "x").get();
  const pl::Buffer copy = c.allocate(exposed.size());
  c.get(remote, copy).get();  // It leaves pinned memory, with which the next one is eager.

  const Data data = noise(64, 2);
  // Being pinned, it queues no step that could make the get's copy too.
  const pl::Buffer x = device.allocate(data.size(), {.pinned = true});
  device.write(x, data).get();
  const pl::Buffer y = c.allocate(data.size());
  const pl::Transfer got = c.receive(1, y, {.peer = "a", .timeout = 2 * test_timeout});
  spinners.start(*this, 0);
  const pl::Transfer sent = device.send(1, x, {.stream = host.stream(), .peer = "c"});
  for (int i = 0; i < 2; ++i) spinners.start(*this, 1);
  const std::future<void> stuck = std::async(std::launch::async, [&] {
    const app::Context context(host.context->gpu());
    app::load(spinners.code);
  });
  CHECK(stuck.wait_for(5ms) == std::future_status::timeout);
  const pl::Transfer read = c.get(remote, copy);
  (void)read.wait_for(a_while);
  spinners.word(0) = 1;
  CHECK(got.wait_for(test_timeout));
  spinners.word(1) = 1;
  sent.get();
  CHECK(holds(y, data));
  CHECK(holds(copy, exposed));
  host.synchronise();
}

TEST_CASE_FIXTURE(Application,
                  "work behind enqueue_wait sees the bytes, and a failure lets it go on") {
  if (!host.context) return skip("it needs a GPU's streams");
  const app::Kernel assign_words(*host.context, kernel_text, "assign");
  const std::size_t count = 70'000;
  const pl::Buffer copy = device.allocate(4 * count);
  for (std::uint64_t seed = 0; const pl::Route route : routes()) {
    for (const Memory memory : {Memory::own, Memory::unowned}) {
      const Bytes bytes(device, memory, copy.size());
      const pl::Transfer got = post(pl::Side::receive, bytes.buffer, route);
      got.enqueue_wait(host.stream());
      assign_words.launch(host.own_stream.get(), 32, copy.address(), bytes.buffer.address(), count);
      CHECK_FALSE(got.wait_for(0s));
      assign(rt, "b", {.size = copy.size(), .seed = ++seed, .route = route});
      host.synchronise();
      CHECK(got.wait_for(0s));
      CHECK(holds(copy, noise(copy.size(), seed)));
      CHECK(outcome(rt, "b").starts_with(to_string(route)));
    }
  }
  const pl::Transfer late = device.receive(8, copy, {.peer = "b", .timeout = 20ms});
  late.enqueue_wait(host.stream());
  host.synchronise();
  CHECK_FAILS(device.sync(), timeout, "receive 8");
  const pl::Transfer unwanted = device.receive(9, copy, {.peer = "b"});
  unwanted.enqueue_wait(host.stream());
  child->signal(SIGSTOP);
  CHECK(unwanted.cancel());
  host.synchronise();
  CHECK_FAILS(unwanted.get(), cancelled);
}

TEST_CASE_FIXTURE(Application,
                  "a stream that waits for one transfer holds up no other that was posted before") {
  if (!host.context) return skip("it needs a GPU's streams");
  for (const pl::Route route : routes()) {
    const Bytes first(device, Memory::unowned, unstaged);
    const Bytes second(device, Memory::unowned, unstaged);
    device.write(first.buffer, noise(unstaged, 1)).get();
    const pl::Transfer sent = post(pl::Side::send, first.buffer, route);
    const pl::Transfer got = post(pl::Side::receive, second.buffer, route);
    got.enqueue_wait(host.stream());
    sent.enqueue_wait(host.stream());
    assign(rt, "b", {.side = pl::Side::receive, .size = unstaged, .seed = 1, .route = route});
    REQUIRE(outcome(rt, "b").starts_with(to_string(route)));
    assign(rt, "b", {.size = unstaged, .seed = 2, .route = route});
    REQUIRE(outcome(rt, "b").starts_with(to_string(route)));
    host.synchronise();
    CHECK(holds(second.buffer, noise(unstaged, 2)));
  }
}

TEST_CASE_FIXTURE(Application,
                  "a push that is queued and then refused never writes, even from a stopped peer") {
  if (!host.context) return skip("`host` only pulls");
  const Spinners spinners(*this);
  const pl::Buffer y = upload(device, repeated(mib, 7));
  device.sync();
  spinners.start(*this, 0);
  const pl::Transfer got = post(pl::Side::receive, y);
  assign(rt, "b", {.size = y.size(), .seed = 1, .route = pl::Route::ipc});
  child->signal(SIGSTOP);
  spinners.word(0) = 1;  // It is granted its claim, which it has yet to read.
  CHECK_FALSE(got.wait_for(a_while));
  CHECK(got.cancel());
  REQUIRE(got.wait_for(test_timeout));
  child->signal(SIGCONT);
  CHECK(outcome(rt, "b").find("cancelled") != std::string::npos);
  y.clear_failure();
  CHECK(holds(y, repeated(mib, 7)));
}

TEST_CASE_FIXTURE(
    Application,
    "an owner is kept until the peer has closed its handle or is gone, and only so many") {
  if (!host.context) return skip("it needs IPC handles");
  std::vector<std::weak_ptr<void>> owners;
  const auto send = [&] {
    const Bytes bytes(device, Memory::owned, 1500 * kib);
    owners.emplace_back(bytes.memory);
    device.write(bytes.buffer, noise(1500 * kib, 1)).get();
    const pl::Transfer sent = post(pl::Side::send, bytes.buffer);
    assign(rt, "b", {.side = pl::Side::receive, .size = 1500 * kib, .seed = 1});
    std::string result = outcome(rt, "b");
    sent.get();
    return result;
  };
  const auto kept = [&] {
    return std::ranges::count(owners, false, &std::weak_ptr<void>::expired);
  };
  for (int i = 0; i < 2; ++i) CHECK(send().find("maps the source") != std::string::npos);
  CHECK(eventually([&] { return owners[0].use_count() + owners[1].use_count() == 2; }));
  CHECK(send().find("staged") != std::string::npos);
  CHECK(eventually([&] { return kept() == 2; }));
  assign(rt, "b", {Task::Kind::trim});
  CHECK(outcome(rt, "b") == "trimmed");
  CHECK(eventually([&] { return kept() == 0; }));

  CHECK(send().find("maps the source") != std::string::npos);
  child->signal(SIGSTOP);
  rt.remove_peer("b");
  std::this_thread::sleep_for(300ms);
  CHECK(kept() == 1);
  child.reset();
  CHECK(eventually([&] { return kept() == 0; }));
}

TEST_CASE_FIXTURE(
    Linked, "an address that returns with other memory is mapped anew, and idle mappings go") {
  const Host host(a);
  if (!host.context) return skip("it needs VMM memory");
  const std::uint64_t size = 6 * mib;
  const Bytes x(a, Memory::exportable, size);
  const pl::Buffer y = b.allocate(size);
  one.send_message(0, {}, {.peer = "b"}).get();
  for (std::uint64_t seed = 0; seed < 4; ++seed) {
    const pl::Buffer view =
        seed < 2 ? x.buffer.slice(mib, 4 * mib) : x.buffer.strided({5}, {mib}, 1000);
    for (int life = 0; life < 2; ++life) {
      const Data data = noise(view.size(), 2 * seed + static_cast<std::uint64_t>(life));
      a.write(view, data).get();
      const pl::Transfer sent = a.send(1, view, to_b);
      CHECK(b.receive(1, y.slice(0, view.size()), from_a).get().reason.find("maps the source") !=
            std::string::npos);
      sent.get();
      CHECK(holds(y.slice(0, view.size()), data));
      app::unmap(x.memory.get(), size);
      CHECK_FAILS(a.send(1, view, to_b), invalid_argument, "no longer mapped");
      app::map_anew(*host.context, x.memory.get(), size);
    }
  }
  // One that a waiting half relies on stays, since its owner may be unable to export it again.
  a.send(2, x.buffer, to_b);
  b.receive(2, y, from_a).get();
  a.send(2, x.buffer, to_b);
  CHECK(eventually([&] { return two.stats().ipc_mappings == 1; }));
  std::this_thread::sleep_for(600ms);
  CHECK(two.stats().ipc_mappings == 1);
  b.receive(2, y, from_a).get();
  CHECK(eventually([&] { return two.stats().ipc_mappings == 0; }));
}

// PEERLANE_TEST_KILLS gives the number of peers. It prints how long a stream was held at worst.
TEST_CASE_FIXTURE(
    Parent, "a peer that is killed at any moment leaves no stream waiting, and no late byte") {
  const std::string asked = pl::environment("PEERLANE_TEST_KILLS");
  const int kills = asked.empty() ? 4 : std::stoi(asked);
  const std::uint64_t size = is_simulated() || shared_gpu(device) < 0 ? mib : 64 * mib;
  const Host host(device);
  const std::array targets{Bytes(device, Memory::own, size), Bytes(device, Memory::unowned, size)};
  const pl::Buffer x = upload(device, noise(size, 1));
  std::mt19937 random(1);
  std::chrono::nanoseconds longest{};
  std::deque<std::unique_ptr<Child>> starting;
  for (int round = 0, started = 0; round < kills; ++round) {
    for (; started < std::min(kills, round + 8); ++started) {
      rt.add_peer(std::to_string(started));
      starting.push_back(std::make_unique<Child>(
          std::vector<std::string>{"partner", std::to_string(started), rt.address()}));
    }
    const std::string name = std::to_string(round);
    const std::unique_ptr<Child> child = std::move(starting.front());
    starting.pop_front();
    const std::optional route = round % 4 == 3 ? pl::Route::tcp : pl::Route::ipc;
    rt.receive_message(0, {.peer = name, .timeout = 3 * test_timeout}).get();
    assign(rt, name,
           {.kind = Task::Kind::flood,
            .size = size,
            .memory = random() % 2 == 0 ? Memory::own : Memory::unowned,
            .route = route});

    const pl::Buffer& y = targets[random() % 2].buffer;
    const pl::TransferOptions options{.stream = host.stream(), .peer = name, .route = route};
    std::vector<pl::Transfer> all;
    for (int i = 0; i < 8; ++i)
      all.insert(all.end(), {device.receive(1, y, options), device.send(2, x, options)});
    all.push_back(device.receive(3, y, options));
    for (const pl::Transfer& each : all) {
      if (host.context) each.enqueue_wait(host.stream());
    }
    std::this_thread::sleep_for(random() % 3000 * 1us);
    const auto killed_at = std::chrono::steady_clock::now();
    child->signal(SIGKILL);
    host.synchronise();
    longest =
        std::max<std::chrono::nanoseconds>(longest, std::chrono::steady_clock::now() - killed_at);
    CHECK_FAILS(all.back().get(), peer_lost);
    for (const pl::Transfer& each : all) REQUIRE(each.wait_for(test_timeout));
    device.fill(y, std::uint8_t{9}).get();
    child->wait();
    REQUIRE(holds(y, repeated(size, 9)));
    rt.remove_peer(name);
  }
  std::printf("%d peers killed; a stream went on after at most %.0f ms\n", kills,
              std::chrono::duration<double, std::milli>(longest).count());
}

}  // namespace
}  // namespace test::beside
