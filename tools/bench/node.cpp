// A client of a node in another process, beside the same calls in this one.
#include <sys/socket.h>

#include <barrier>
#include <cstring>
#include <thread>

#include "base/descriptor.hpp"
#include "base/failure.hpp"
#include "tools/bench/cases.hpp"

namespace peerlane::bench {
namespace {

/// Launches that each add 1 to a number.
class Counter {
 public:
  explicit Counter(const Device& device)
      : device_(device),
        add_(device.compile(
            {.source = "__global__ void add(unsigned* sum, unsigned value) { *sum += value; }",
             .entry = "add"})),
        sum_(device.allocate(sizeof expected_)) {
    device.fill(sum_, expected_);
  }

  void add_and_wait(unsigned times) {
    for (unsigned i = 1; i < times; ++i) device_.launch(add_, {}, sum_, 1U);
    device_.launch(add_, {}, sum_, 1U).get();
    expected_ += times;
  }

  [[nodiscard]] std::uint64_t wrong_bytes() const {
    return device_.read(sum_).get().as<unsigned>()[0] == expected_ ? 0 : sizeof expected_;
  }

 private:
  unsigned expected_ = 0;
  Device device_;
  Kernel add_;
  Buffer sum_;
};

/// A Unix socket with blocking calls, and a thread at its other end.
class BareSocket {
 public:
  BareSocket() {
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
      raise(Errc::resource_limit, "no descriptor is free; raise `ulimit -n`");
    near_ = Descriptor(ends[0]);
    far_ = Descriptor(ends[1]);
  }

  void time_round_trips(Samples& samples, int count) const {
    std::array<std::byte, 32> here{};
    std::array<std::byte, 32> there{};
    const std::jthread echo([&] {
      for (int i = 0; i < count; ++i) {
        take(far_, there);
        give(far_, there);
      }
    });
    for (int i = 0; i < count; ++i) {
      samples.add(time_of([&] {
        give(near_, here);
        take(near_, here);
      }));
    }
  }

  void move(std::span<std::byte> to, std::span<const std::byte> from) const {
    const std::jthread reader([&] { take(far_, to); });
    give(near_, from);
  }

 private:
  static void give(const Descriptor& end, std::span<const std::byte> bytes) {
    for (ssize_t count = 0;
         !bytes.empty() && (count = send(end.get(), bytes.data(), bytes.size(), 0)) > 0;)
      bytes = bytes.subspan(static_cast<std::size_t>(count));
  }
  static void take(const Descriptor& end, std::span<std::byte> bytes) {
    for (ssize_t count = 0;
         !bytes.empty() && (count = recv(end.get(), bytes.data(), bytes.size(), 0)) > 0;)
      bytes = bytes.subspan(static_cast<std::size_t>(count));
  }

  Descriptor near_;
  Descriptor far_;
};

// Two processes take turns on one GPU, so each has it for an untimed launch first.
void time_launches(const Setup& setup, const Device& remote, const BareSocket& socket) {
  const unsigned burst = remote.info().uuid.empty() ? 2000 : 10'000;
  Counter served(remote);
  Counter embedded(setup.from());
  Result sustained{.name = "node_launch", .baseline = "embedded"};
  Result single{.name = "node_launch_wait", .baseline = "embedded + 2 round trips"};
  Samples alone;
  Samples round_trips;
  repeat(setup.time_per_row, {&sustained, &single}, [&] {
    for (auto [counter, bursts, singles] :
         {std::tie(served, sustained.own, single.own), std::tie(embedded, sustained.bare, alone)}) {
      Counter& own = counter;
      own.add_and_wait(1);
      bursts.add(time_of([&] { own.add_and_wait(burst); }), burst);
      for (int i = 0; i < 200; ++i) singles.add(time_of([&] { own.add_and_wait(1); }));
    }
    socket.time_round_trips(round_trips, 200);
  });
  single.figures = {{"embedded_us", alone.percentile(50)},
                    {"round_trip_us", round_trips.percentile(50)}};
  single.bare.add(std::chrono::round<Clock::duration>(std::chrono::duration<double, std::micro>(
      alone.percentile(50) + 2 * round_trips.percentile(50))));
  sustained.wrong_bytes = single.wrong_bytes = served.wrong_bytes() + embedded.wrong_bytes();
  setup.report(sustained);
  setup.report(single);
}

void time_bytes(const Setup& setup, const Device& remote, const BareSocket& socket,
                std::uint64_t bytes) {
  std::vector<std::byte> sent(bytes);
  std::vector<std::byte> got(bytes);
  const Buffer buffer = remote.allocate(bytes);
  Result write{.name = "node_write", .bytes = bytes, .baseline = "bare Unix socket"};
  Result read{.name = "node_read", .bytes = bytes, .baseline = write.baseline};
  std::uint64_t seed = 0;
  const auto checked = [&](auto move) {
    ++seed;
    for (std::uint64_t i = 0; i < bytes; ++i)
      sent[i] = static_cast<std::byte>((i ^ i >> 8 ^ i >> 17 ^ i >> 25) + seed);
    move();
    for (std::uint64_t i = sent == got ? bytes : 0; i < bytes; ++i)
      read.wrong_bytes += sent[i] != got[i] ? 1U : 0U;
  };
  repeat(setup.time_per_row, {&write, &read}, [&] {
    checked([&] {
      write.own.add(time_of([&] { remote.write(buffer, sent).get(); }));
      read.own.add(time_of([&] { remote.read_into(buffer, got).get(); }));
    });
    checked([&] { write.bare.add(time_of([&] { socket.move(got, sent); })); });
  });
  read.bare = write.bare;
  write.wrong_bytes = read.wrong_bytes;
  setup.report(write);
  setup.report(read);
}

/// Adds the time for each of `total` launches, which so many of the clients share.
void time_crowd(Samples& samples, std::span<Counter> clients, unsigned total) {
  std::barrier gate(std::ssize(clients) + 1);
  std::vector<std::jthread> threads;
  std::vector<Failure> failures(clients.size());
  for (std::size_t i = 0; i < clients.size(); ++i) {
    threads.emplace_back([&, i] {
      gate.arrive_and_wait();
      failures[i] =
          attempt([&] { clients[i].add_and_wait(total / static_cast<unsigned>(clients.size())); });
      gate.arrive_and_wait();
    });
  }
  samples.add(time_of([&] {
                gate.arrive_and_wait();
                gate.arrive_and_wait();
              }),
              total);
  for (const Failure& failure : failures) {
    if (failure) raise(failure);
  }
}

void time_clients(const Setup& setup) {
  const unsigned total = setup.from().info().uuid.empty() ? 10'000 : 200'000;
  std::vector<Runtime> connections;
  std::vector<Counter> clients;
  while (clients.size() < 100)
    clients.emplace_back(connections.emplace_back(connect(setup.node_url)).device(0));
  Result result{.name = "node_100_clients", .baseline = "4 clients"};
  repeat(setup.time_per_row, {&result}, [&] {
    time_crowd(result.own, clients, total);
    time_crowd(result.bare, std::span(clients).first(4), total);
  });
  for (const Counter& client : clients) result.wrong_bytes += client.wrong_bytes();
  setup.report(result);
}

}  // namespace

void run_node(const Setup& setup) {
  const Runtime client = connect(setup.node_url);
  const BareSocket socket;
  time_launches(setup, client.device(0), socket);
  for (const std::uint64_t bytes : setup.sizes) time_bytes(setup, client.device(0), socket, bytes);
  time_clients(setup);
}

}  // namespace peerlane::bench
