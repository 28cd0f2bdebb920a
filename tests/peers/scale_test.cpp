// Many peers: what an idle one holds, that it is still heard, and the end of descriptors.
#include <netinet/in.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <filesystem>
#include <fstream>
#include <thread>

#include "base/descriptor.hpp"
#include "base/extent.hpp"
#include "net/address.hpp"
#include "tests/peers/support.hpp"

namespace test::scale {
namespace {

std::int64_t open_descriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

/// The pages that the channels of this process hold, counted once for each end.
std::int64_t channel_pages() {
  std::int64_t count = 0;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find("peerlane-channel") == std::string::npos) continue;
    const pl::Address begin = std::stoull(line, nullptr, 16);
    const std::uint64_t bytes = std::stoull(line.substr(line.find('-') + 1), nullptr, 16) - begin;
    std::vector<unsigned char> pages(bytes / static_cast<std::uint64_t>(getpagesize()));
    REQUIRE(mincore(pl::pointer_to(begin), bytes, pages.data()) == 0);
    count += std::ranges::count_if(pages, [](unsigned char page) { return (page & 1) != 0; });
  }
  return count;
}

/// Listens on a free port.
pl::Runtime on_host(const std::string& name, pl::Timeout peer_timeout = 10s) {
  return pl::Runtime({.devices = {"host"},
                      .name = name,
                      .listen = "tcp://127.0.0.1:0",
                      .secret = secret,
                      .peer_timeout = peer_timeout});
}

/// While it lives, this process can open nothing more.
class NoDescriptors {
 public:
  NoDescriptors() {
    getrlimit(RLIMIT_NOFILE, &before_);
    const rlimit none{3, before_.rlim_max};
    REQUIRE(setrlimit(RLIMIT_NOFILE, &none) == 0);
  }
  NoDescriptors(const NoDescriptors&) = delete;
  NoDescriptors& operator=(const NoDescriptors&) = delete;
  ~NoDescriptors() { setrlimit(RLIMIT_NOFILE, &before_); }

 private:
  rlimit before_{};
};

TEST_CASE("each of many peers holds two descriptors, and is heard however long it was quiet") {
  // No heartbeat comes in time to cover up for news that was missed.
  const pl::Runtime hub = on_host("hub", 1h);
  const pl::Runtime first = on_host("first", 1h);
  first.add_peer("hub", hub.address());
  first.send_message(0, {}, {"hub"}).get();
  std::vector<pl::Runtime> spokes;
  for (int i = 0; i < 20; ++i) {
    spokes.push_back(on_host(std::to_string(i), 1h));
    // A runtime opens some descriptors once, for its first peer.
    spokes.back().add_peer("first", first.address());
    spokes.back().send_message(0, {}, {"first"}).get();
  }
  std::vector<pl::Buffer> first_allocations{hub.device(0).allocate(1)};
  for (const pl::Runtime& spoke : spokes) first_allocations.push_back(spoke.device(0).allocate(1));
  const std::int64_t before = open_descriptors();
  for (const pl::Runtime& spoke : spokes) spoke.add_peer("hub", hub.address());
  for (std::size_t round = 0; round < 12; ++round) {
    for (std::size_t i = round % 3; i < spokes.size(); i += 1 + round % 4) {
      const std::string name = std::to_string(i);
      spokes[i].send_message(1, {}, {"hub", test_timeout}).get();
      REQUIRE(arrives(spokes[i], name, hub, "hub", 100, pl::Route::ipc));
      if (round % 2 == 0) std::this_thread::sleep_for(3ms);
    }
  }
  CHECK(open_descriptors() - before == 2 * 2 * std::ssize(spokes));
}

TEST_CASE("an idle channel gives its pages back, and works on") {
  const pl::Runtime one = on_host("a", 1s);
  const pl::Runtime two = on_host("b", 1s);
  one.add_peer("b", two.address());
  for (std::uint64_t round = 1; round <= 2; ++round) {
    const Data data = noise(mib, round);
    one.send_message(1, data, {"b"}).get();
    CHECK(equal(two.receive_message(1, {"a"}).get(), data));
    CHECK(eventually([] { return channel_pages() > 0 && channel_pages() <= 8; }));
  }
}

TEST_CASE("a runtime that is out of descriptors says so, and connects once it has some") {
  const pl::Runtime rt = on_host("a");
  const pl::Runtime other = on_host("c");
  const pl::Device device = rt.device(0);
  const pl::Buffer x = device.allocate(8);
  rt.add_peer("b");
  const pl::Descriptor caller(socket(AF_INET, SOCK_STREAM, 0));
  const sockaddr_in address{
      AF_INET, htons(pl::net::Url::parse(rt.address()).port), {htonl(INADDR_LOOPBACK)}, {}};
  const auto names_it = [&](const std::string& peer) {
    return eventually([&] {
      return mismatch([&] { device.receive(1, x, {.peer = peer, .timeout = 10ms}).get(); },
                      pl::Errc::timeout, {"out of descriptors", "ulimit -n"})
          .empty();
    });
  };
  {
    const NoDescriptors none;
    REQUIRE(connect(caller.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) ==
            0);
    rt.add_peer("c", other.address());
    CHECK(names_it("b"));
    CHECK(names_it("c"));
  }
  const pl::Runtime late = on_host("b");
  late.add_peer("a", rt.address());
  CHECK(becomes(rt, "b", pl::PeerState::connected));
  CHECK(becomes(rt, "c", pl::PeerState::connected));
}

}  // namespace
}  // namespace test::scale
