// Machines of several NUMA nodes and PCIe host bridges.
#include <sched.h>

#include <filesystem>

#include "base/thread.hpp"
#include "tests/simulated/setup.hpp"
#include "tests/support/fake_sysfs.hpp"
#include "tests/support/rig.hpp"

namespace test::placement {
namespace {

using Cpus = std::set<int>;

Cpus cpus_of(pid_t thread) {
  cpu_set_t allowed{};
  sched_getaffinity(thread, sizeof allowed, &allowed);
  Cpus cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(static_cast<std::size_t>(cpu), &allowed)) cpus.insert(cpu);
  }
  return cpus;
}

/// Of the threads whose names begin so.
std::multiset<Cpus> cpus_of(const std::string& name) {
  std::multiset<Cpus> all;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    pl::attempt([&] {
      if (pl::read_file(task.path() / "comm").starts_with(name))
        all.insert(cpus_of(std::stoi(task.path().filename())));
    });
  }
  return all;
}

/// As `taskset` does, for this thread and while it lives.
class Taskset {
 public:
  explicit Taskset(const Cpus& cpus) { set(cpus); }
  Taskset(const Taskset&) = delete;
  Taskset& operator=(const Taskset&) = delete;
  ~Taskset() { set(before_); }

 private:
  static void set(const Cpus& cpus) {
    cpu_set_t allowed{};
    for (const int cpu : cpus) CPU_SET(static_cast<std::size_t>(cpu), &allowed);
    sched_setaffinity(0, sizeof allowed, &allowed);
  }

  Cpus before_ = cpus_of(0);
};

/// The cards 0 and 2 share a host bridge on node 0, and card 1 is on node 1. Each node has one of
/// this thread's processors. The node of card 3 is unknown.
struct TwoSockets {
  TwoSockets() {
    sysfs.add_numa_node(0, std::to_string(first));
    sysfs.add_numa_node(1, std::to_string(last) + ",60000");
    sysfs.add_pci_device("pci5100:00/5100:10:01.0/5100:00:00.0", 0);
    sysfs.add_pci_device("pci5100:80/5100:80:01.0/5100:01:00.0", 1);
    sysfs.add_pci_device("pci5100:00/5100:10:02.0/5100:02:00.0", 0);
    sysfs.add_pci_device("pci5100:00/5100:10:03.0/5100:03:00.0", -1);
  }

  const int first = *cpus_of(0).begin();
  const int last = *cpus_of(0).rbegin();
  const FakeSysfs sysfs;
  const Setting root{"PEERLANE_TOPOLOGY_ROOT", sysfs.root().c_str()};
  const Setting quiet{"PEERLANE_LOG", "off"};
};

pl::Report move(const pl::Runtime& rt, std::size_t from, std::size_t to, std::uint64_t size,
                std::optional<pl::Route> route = {}) {
  const Data data = noise(size, from + to);
  const pl::Buffer target = rt.device(to).allocate(size);
  const pl::Transfer copied = rt.copy(upload(rt.device(from), data), target, {.route = route});
  CHECK(holds(target, data));
  return copied.get();
}

TEST_SUITE("driver") {
  TEST_CASE_FIXTURE(
      TwoSockets,
      "a device's thread and pinned memory stay on its GPU's NUMA node, within what was given") {
    if (first == last) return skip("it needs two processors");
    const Cpus both{first, last};
    for (const auto& [device, given, expected] : {std::tuple("cuda:0", both, Cpus{first}),
                                                  {"cuda:1", both, Cpus{last}},
                                                  {"cuda:1", Cpus{first}, Cpus{first}},
                                                  {"cuda:3", both, both}}) {
      for (const bool host_vmm : {true, false}) {
        INFO(std::string(device), " on ", given.size(), " processors");
        simulate({.gpus = 4, .host_vmm = host_vmm});
        const Taskset taskset(given);
        const pl::Runtime rt({.devices = {device}});
        CHECK(holds(rt.device(0).allocate(noise(3 * mib, 1), {.pinned = true}), noise(3 * mib, 1)));
        move(rt, 0, 0, mib, pl::Route::staged);
        CHECK(cpus_of("pl-device") == std::multiset{expected});
        const std::vector<Cpus> pinning = sim::cpus_of_pinning();
        CHECK(std::set(pinning.begin(), pinning.end()) == std::set<Cpus>{expected});
        CHECK(cpus_of(0) == given);
      }
    }
  }

  TEST_CASE_FIXTURE(
      TwoSockets,
      "a confined thread does not confine those it starts, nor take too small a share") {
    if (first == last) return skip("it needs two processors");
    const Taskset taskset({first, last});
    const std::array near{static_cast<unsigned>(last)};
    std::vector<Cpus> seen;
    const auto look = [&] { seen.push_back(cpus_of(0)); };
    pl::start_thread("confined", [&] {
      pl::confine_thread(near, 1);
      look();
      pl::confine_thread(near, 2);
      look();
      pl::start_thread("free", look).join();
      pl::run_on_cpus(std::array{static_cast<unsigned>(first)}, look);
    }).join();
    CHECK(seen == std::vector<Cpus>{{first, last}, {last}, {first, last}, {first}});
    CHECK_FAILS(pl::run_on_cpus(near, [] { pl::raise(pl::Errc::out_of_memory, "full"); }),
                out_of_memory, "full");
  }

  TEST_CASE_FIXTURE(
      TwoSockets,
      "across host bridges, the measured speed chooses between peer access and staging") {
    // Staging makes 20 GB/s.
    simulate({.gpus = 3, .peer_speeds = {{{0, 1}, 12}, {{1, 0}, 15}, {{0, 2}, 1}}});
    const pl::Runtime rt({.devices = {"cuda:0", "cuda:1", "cuda:2"}});
    const pl::Report slow = move(rt, 0, 1, mib);
    CHECK(slow.route == pl::Route::staged);
    CHECK(slow.reason.find("measured peer access as slower") != std::string::npos);
    CHECK(rt.route(rt.device(0), rt.device(1)).reason == slow.reason);
    CHECK(move(rt, 0, 1, 64 * kib).route == pl::Route::direct);
    CHECK(move(rt, 0, 1, mib, pl::Route::direct).route == pl::Route::direct);

    const pl::Report back = move(rt, 1, 0, mib);
    CHECK(back.route == pl::Route::direct);
    CHECK(back.reason.find("has kept up with staging") != std::string::npos);
    CHECK(move(rt, 0, 2, mib).reason == "peer access is enabled and has passed its probe");
  }

  TEST_CASE_FIXTURE(
      TwoSockets, "between two runtimes, reads and writes across host bridges are measured each") {
    // A stage is filled and then read, which makes 10 GB/s.
    simulate({.peer_speeds = {{{1, 0}, 6}, {{0, 1}, 7}}});
    const pl::ScratchDirectory scratch;
    const pl::Runtime one(
        {.devices = {"cuda:0"}, .name = "a", .listen = "unix:" + scratch.path("a")});
    const pl::Runtime two({.devices = {"cuda:1"}, .name = "b"});
    two.add_peer("a", one.address());
    const pl::Buffer y = two.device(0).allocate(mib);
    for (std::uint64_t round = 0; round < 6; ++round) {
      CAPTURE(round);
      const bool pushes = round % 2 == 1;
      const pl::Buffer x = upload(one.device(0), noise(mib, round));
      pl::Transfer got;
      if (pushes) got = two.device(0).receive(1, y, {.peer = "a"});
      two.send_message(0, {}, {.peer = "a"}).get();
      one.device(0).send(1, x, {.peer = "b"});
      one.send_message(0, {}, {.peer = "b"}).get();
      if (!pushes) got = two.device(0).receive(1, y, {.peer = "a"});
      CHECK(holds(y, noise(mib, round)));
      // The first push is guessed to be as slow as the pull was.
      const char* const words =
          pushes && round > 1 ? "the sender maps" : "measured peer access as slower";
      CHECK(got.get().reason.find(words) != std::string::npos);
    }
  }
}

}  // namespace
}  // namespace test::placement
