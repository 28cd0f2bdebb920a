// GPUDirect, as far as simulated GPUs show it.
#include <future>

#include "tests/rdma/support.hpp"
#include "tests/support/application.hpp"
#include "tests/support/fake_sysfs.hpp"
#include "tests/support/sim/sim.hpp"

namespace test::gpu {
namespace {

void on_both_gpus(pl::RuntimeOptions& options) {
  options.devices = {"cuda:0", "cuda:1"};
  options.limits.staging_bytes = 4 * mib;
}

std::size_t count_on_gpu(const tap::Log& log) {
  return static_cast<std::size_t>(
      std::ranges::count(log.registrations, true, &tap::Registration::on_gpu));
}

/// What a new runtime on both GPUs logs.
std::string findings() {
  const Setting talkative("PEERLANE_LOG", "info");
  pl::RuntimeOptions options = peer_options("a");
  on_both_gpus(options);
  return stderr_of([&] { const pl::Runtime rt(options); });
}

bool has(const std::string& text, std::string_view words) {
  return text.find(words) != std::string::npos;
}

TEST_CASE(
    "each GPU moves its pool in place, stages in its own memory, and is flushed if it must be") {
  sim::reset({.with_unordered_rdma = {1}});
  tap::take_log();
  const Linked started(on_both_gpus);
  CHECK(count_on_gpu(tap::take_log()) == 4);  // Before any transfer.
  OnUcx peers(on_both_gpus);
  for (const std::size_t gpu : {0U, 1U}) {
    CAPTURE(gpu);
    const pl::Buffer x = peers.one.device(gpu).allocate(3 * mib);
    const pl::Buffer y = peers.two.device(gpu).allocate(x.size());
    const std::uint64_t flushes = sim::call_count("cuFlushGPUDirectRDMAWrites");
    CHECK(peers.moves(x, y));
    tap::Log log = tap::take_log();
    CHECK((bytes_within(log, x) == x.size() && bytes_within(log, y) == y.size()));
    for (const tap::Registration& made : log.registrations)
      CHECK((made.on_gpu && made.thread == std::this_thread::get_id()));
    CHECK(peers.moves(comb(x), comb(y)));
    log = tap::take_log();
    CHECK(bytes_within(log, x) + bytes_within(log, y) == 0);
    CHECK(log.registrations.empty());  // So it has used no pinned memory.
    CHECK(sim::call_count("cuFlushGPUDirectRDMAWrites") - flushes == 2 * gpu);
  }
}

TEST_CASE("a few bytes are read into a GPU like any others") {
  sim::reset({});
  OnUcx peers([](pl::RuntimeOptions& options) {
    if (options.name == "b") on_both_gpus(options);
  });
  for (const std::uint64_t size : {std::uint64_t{1}, std::uint64_t{64}, mib + 1}) {
    const pl::Buffer y = peers.b.allocate(size);
    CHECK(peers.moves(peers.a.allocate(size), y));
    CHECK(bytes_within(tap::take_log(), y) == size);
  }
}

TEST_CASE("a partner finishes beside a load if the first probe leaves only the sockets") {
  const Setting quiet("PEERLANE_LOG", "off");
  for (const bool sends : {true, false}) {
    CAPTURE(sends);
    sim::reset({.loads_block_others = true});
    const Linked peers([](pl::RuntimeOptions& options) {
      if (options.name == "a") options.devices = {"cuda:0"};
    });
    REQUIRE(becomes(peers.one, "b", pl::PeerState::connected));
    const app::Context context(0);
    const app::Kernel stall(context, kernel_text, "stall");
    const app::Code code = app::build(0, kernel_text, "add");
    const app::Handle stream = app::make_stream();
    const pl::Buffer flag = peers.a.allocate(64, {.pinned = true});
    peers.a.fill(flag, std::uint8_t{0}).get();
    const Data data = noise(mib, 1);
    const pl::Buffer x = upload(peers.a, sends ? data : repeated(mib, 0));
    const pl::Buffer y = upload(peers.b, sends ? repeated(mib, 0) : data);
    peers.a.sync();
    tap::set({.fate = [](const tap::Read&) { return tap::Fate::is_spoilt; }});

    const pl::Transfer half = sends ? peers.a.send(1, x, to_b) : peers.a.receive(1, x, to_b);
    stall.launch(stream.get(), 1, flag.address(), flag.address(), 0U, std::size_t{0});
    const std::future<void> stuck = std::async(std::launch::async, [&] {
      const app::Context same(0);
      app::load(code);
    });
    CHECK(stuck.wait_for(20ms) == std::future_status::timeout);
    const pl::Transfer partner = sends ? peers.b.receive(1, y, from_a) : peers.b.send(1, y, from_a);
    CHECK(partner.wait_for(test_timeout / 2));
    std::atomic_ref(*static_cast<unsigned*>(flag.address())) = 1;
    CHECK((half.get().route == pl::Route::tcp && holds(x, data) && holds(y, data)));
    app::synchronise(stream.get());
    tap::set({});
  }
}

TEST_CASE("a fine view too large for the GPU's stages goes through pinned memory") {
  sim::reset({});
  OnUcx peers(on_both_gpus);
  CHECK(peers.moves(comb(peers.a.allocate(10 * mib)), comb(peers.b.allocate(10 * mib))));
  const tap::Log log = tap::take_log();
  CHECK((log.registrations.size() == 2 && count_on_gpu(log) == 0));
}

TEST_CASE("either half may insist on ucx where the two share memory") {
  sim::reset({});
  const OnUcx peers([](pl::RuntimeOptions& options) {
    on_both_gpus(options);
    options.limits.ipc_mappings = pl::Limits().ipc_mappings;
  });
  for (unsigned bits = 0; bits < 16; ++bits) {
    CAPTURE(bits);
    const auto view = [](const pl::Device& device, bool is_fine) {
      return is_fine ? comb(device.allocate(2 * mib)) : device.allocate(mib);
    };
    const pl::Buffer x = view(peers.a, (bits & 1) != 0);
    const pl::Buffer y = view(peers.b, (bits & 2) != 0);
    pl::TransferOptions sending = to_b;
    pl::TransferOptions receiving = from_a;
    ((bits & 4) != 0 ? sending : receiving).route = pl::Route::ucx;
    peers.a.write(x, noise(mib, bits));
    if ((bits & 8) != 0) peers.a.send(1, x, sending);
    const pl::Transfer received = peers.b.receive(1, y, receiving);
    if ((bits & 8) == 0) peers.a.send(1, x, sending);
    CHECK(received.get().route == pl::Route::ucx);
    CHECK(holds(y, noise(mib, bits)));
  }
}

TEST_CASE("a get and a put move fine views of a GPU") {
  sim::reset({});
  const OnUcx peers(on_both_gpus);
  const pl::Buffer x = peers.b.allocate(mib);
  const pl::Buffer y = comb(peers.a.allocate(2 * mib));
  const pl::Exposure exposure = peers.two.expose("x", x, {.writable = true});
  const pl::Remote remote = peers.one.remote("b", "x").get();
  for (std::uint64_t round = 0; round < 8; ++round) {
    peers.a.write(y, noise(mib, round));
    peers.a.put(y, remote).get();
    peers.a.fill(y, std::uint8_t{0});
    peers.a.get(remote, y).get();
    CHECK((holds(x, noise(mib, round)) && holds(y, noise(mib, round))));
  }
}

TEST_CASE("a receive fails if its flush does") {
  sim::reset({.with_unordered_rdma = {0}});
  const OnUcx peers(on_both_gpus);
  for (const pl::Buffer& y : {peers.b.allocate(mib), comb(peers.b.allocate(2 * mib))}) {
    sim::fail_calls("cuFlushGPUDirectRDMAWrites", 0, 999);
    peers.a.send(1, peers.a.allocate(mib), to_b);
    CHECK_FAILS(peers.b.receive(1, y, from_a).get(), unavailable, "cuFlushGPUDirectRDMAWrites");
  }
}

TEST_CASE("a put has landed only once the owner's GPU is flushed") {
  sim::reset({.with_unordered_rdma = {0}});
  const OnUcx peers(on_both_gpus);
  const pl::Exposure exposure = peers.two.expose("x", peers.b.allocate(mib), {.writable = true});
  const pl::Remote remote = peers.one.remote("b", "x").get();
  sim::fail_calls("cuFlushGPUDirectRDMAWrites", 0, 999);
  CHECK_FAILS(peers.a.put(peers.a.allocate(mib), remote).get(), unavailable,
              "cuFlushGPUDirectRDMAWrites");
}

TEST_CASE("the application's GPU memory is registered once, for as long as it is allocated") {
  sim::reset({});
  OnUcx peers(on_both_gpus);
  const app::Context context(0);
  const pl::Buffer y = peers.b.allocate(mib);
  REQUIRE(peers.moves(peers.a.allocate(mib), y));
  const std::size_t before = tap::live_gpu_registrations();
  for (const auto kind : {app::Memory::plain, app::Memory::exportable, app::Memory::pool}) {
    const bool has_identity = kind != app::Memory::pool;
    const app::Handle memory = app::allocate(context, kind, 2 * mib);
    const auto part = [&](std::uint64_t at) {
      return peers.a.wrap(static_cast<std::byte*>(memory.get()) + at, mib);
    };
    tap::take_log();
    CHECK((peers.moves(part(0), y) && peers.moves(part(mib), y)));
    const tap::Log log = tap::take_log();
    CHECK(bytes_within(log, part(mib)) == (has_identity ? mib : 0));
    CHECK(std::ranges::count_if(log.registrations, [&](const tap::Registration& made) {
            return made.extent.contains(extent_of(part(0)));
          }) == (has_identity ? 1 : 0));
    if (kind != app::Memory::exportable) continue;
    app::unmap(memory.get(), 2 * mib);
    app::map_anew(context, memory.get(), 2 * mib);
    CHECK(peers.moves(part(0), y));
    CHECK(count_on_gpu(tap::take_log()) >= 1);
  }
  CHECK(eventually([&] { return tap::live_gpu_registrations() <= before; }));
}

TEST_CASE("a GPU without GPUDirect goes through pinned memory, and the log says so") {
  sim::reset({.without_gpu_direct = {0}});
  std::optional<OnUcx> peers;
  CHECK(has(stderr_of([&] { peers.emplace(on_both_gpus); }), "cuda:0 has no GPUDirect RDMA"));
  const pl::Buffer x = peers->a.allocate(mib);
  const pl::Buffer y = peers->two.device(1).allocate(mib);
  CHECK(peers->moves(x, y));
  const tap::Log log = tap::take_log();
  CHECK((bytes_within(log, x) == 0 && bytes_within(log, y) == mib));
}

TEST_CASE("GPUDirect is checked for each GPU") {
  sim::reset({});
  int seen = 0;
  tap::set({.skips_adapters = [&] { return ++seen == 2; }});
  std::string said = findings();
  CHECK(has(said, "cuda:0 has GPUDirect RDMA"));
  CHECK(has(said, "cuda:1 has no GPUDirect RDMA: no adapter takes its memory"));
  // The first GPU's way out, and then its way back: each is one byte, and then the rest.
  for (const int spoilt : {1, 2, 3, 4}) {
    seen = 0;
    tap::set({.fate = [&](const tap::Read&) {
      return ++seen == spoilt ? tap::Fate::is_spoilt : tap::Fate::passes;
    }});
    said = findings();
    CHECK(has(said, "cuda:0 has no GPUDirect RDMA: a probe has passed its adapter with wrong"));
    CHECK(has(said, "cuda:1 has GPUDirect RDMA"));
  }
  tap::set({});
}

TEST_CASE("UCX gets the adapters that are nearest to the GPUs, and RDMA's transports alone") {
  sim::reset({});
  const FakeSysfs sysfs;
  const std::string a_switch = "pci5100:40/5100:40:01.0/5100:41:00.0/";
  sysfs.add_pci_device(a_switch + "5100:42:00.0/5100:00:00.0", 0);
  sysfs.add_pci_device(a_switch + "5100:42:01.0/5100:10:00.0", 0);
  sysfs.add_pci_device(a_switch + "5100:42:02.0/5100:11:00.0", 0);
  sysfs.add_pci_device("pci5100:40/5100:40:02.0/5100:12:00.0", 0);
  sysfs.add_pci_device("pci5100:80/5100:80:01.0/5100:01:00.0", 1);
  sysfs.add_pci_device("pci5100:c0/5100:c0:01.0/5100:13:00.0", 1);
  sysfs.add_adapter("mlx5_0", "5100:12:00.0");
  sysfs.add_adapter("mlx5_1", "5100:10:00.0");
  sysfs.add_adapter("mlx5_2", "5100:11:00.0", "1: DOWN");
  sysfs.add_adapter("mlx5_3", "5100:13:00.0");
  const Setting root("PEERLANE_TOPOLOGY_ROOT", sysfs.root().c_str());
  const Setting for_others("UCX_TLS", "tcp,cuda_ipc");
  const std::string said = findings();
  CHECK(has(said, "cuda:0 has GPUDirect RDMA; nearest to it: mlx5_1:1 (PIX)"));
  CHECK(has(said, "cuda:1 has no GPUDirect RDMA: its nearest adapter is behind another host"));
  tap::Log log = tap::take_log();
  CHECK(log.settings["NET_DEVICES"] == "mlx5_1:1,mlx5_3:1");
  CHECK(log.settings["TLS"] == "rc,srd,cuda_copy");
  // UCX 1.16 names it without its prefix.
  CHECK(log.settings["CUDA_COPY_REG_WHOLE_ALLOC"] + log.settings["REG_WHOLE_ALLOC"] == "off");
}

}  // namespace
}  // namespace test::gpu
