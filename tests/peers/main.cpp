// peers DEVICE,DEVICE [doctest options]: transfers between runtimes. It is also the other processes
// of its tests, as `peers play DEVICE ROLE NAME ...`.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <csignal>
#include <cstdio>
#include <thread>

#include "base/failure.hpp"
#include "net/fabric.hpp"
#include "tests/peers/support.hpp"
#ifdef PEERLANE_HAS_CUDA
#include "tests/peers/partner.hpp"
#endif

namespace {

using namespace test;

/// Receives transfers of id 1 from "a", each of the size that a message has told, and sends each
/// back under id 2. An empty message ends it.
int echo(const pl::Runtime& rt) {
  const pl::Device device = rt.device(0);
  while (true) {
    const auto order = rt.receive_message(1, {.peer = "a"}).get().as<std::uint64_t>();
    if (order.empty()) return 0;
    const pl::Buffer x = device.allocate(order[0]);
    for (std::uint64_t i = 0; i < order[1]; ++i) {
      device.receive(1, x, {.peer = "a"});
      device.send(2, x, {.peer = "a"});
    }
  }
}

/// One of `count` ranks, each of which exchanges data with every other for 20 rounds. Succeeds if
/// `victim` is lost, no other is, and no byte is wrong.
int all_to_all(const pl::Runtime& rt, std::uint64_t rank, const std::string& folder,
               std::uint64_t count, std::uint64_t victim) {
  const auto size_of = [](std::uint64_t round) { return round % 2 == 0 ? 200'000U : 1000U; };
  const pl::Device device = rt.device(0);
  std::vector<std::uint64_t> others;
  for (std::uint64_t other = 0; other < count; ++other) {
    if (other == rank) continue;
    others.push_back(other);
    rt.add_peer(std::to_string(other), fmt::format("unix:{}{}", folder, other));
  }
  for (std::uint64_t round = 0;; ++round) {
    std::vector<std::pair<pl::Buffer, pl::Transfer>> got;
    std::vector<pl::Transfer> sent;
    for (const std::uint64_t other : others) {
      const pl::TransferOptions options{.peer = std::to_string(other),
                                        .timeout = pl::Timeout::unless_lost(5 * test_timeout)};
      const pl::Buffer y = device.allocate(size_of(round));
      got.emplace_back(y, device.receive(0, y, options));
      sent.push_back(
          device.send(0, upload(device, noise(y.size(), round * count + rank)), options));
    }
    for (std::size_t i = others.size(); i-- > 0;) {
      try {
        got[i].second.get();
        if (!holds(got[i].first, noise(size_of(round), round * count + others[i]))) return 3;
        sent[i].get();
      } catch (const pl::Error& error) {
        if (others[i] != victim || error.code() != pl::Errc::peer_lost) throw;
        others.erase(others.begin() + static_cast<long>(i));
      }
    }
    if (rank == victim && round == 1) pl::write_file(folder + "running", "");
    if (rank == victim && round == 9) std::this_thread::sleep_for(5 * test_timeout);
    if (round == 19) return others.size() == count - 2 ? 0 : 4;
  }
}

/// Denies this process what a container does: reaching into another one.
void confine() {
  std::vector<sock_filter> rules{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr))};
  for (const unsigned call :
       std::initializer_list<unsigned>{SYS_pidfd_getfd, SYS_ptrace, SYS_process_vm_readv}) {
    rules.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1));
    rules.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM));
  }
  rules.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));
  const sock_fprog program{static_cast<unsigned short>(rules.size()), rules.data()};
  if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
      prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) != 0)
    pl::raise(pl::Errc::unavailable, "this process cannot confine itself");
}

/// Calls `exit` while two runtimes of this process are busy over TLS.
[[noreturn]] void exit_while_busy(pl::RuntimeOptions options, std::chrono::milliseconds delay) {
  // Handlers run in reverse, so this one leaves the threads time after any that OpenSSL adds.
  std::atexit([] { std::this_thread::sleep_for(100ms); });
  options.tls.emplace();
  const pl::Runtime caller(options);
  options.name = "a";
  options.listen = "tcp://127.0.0.1:0";
  const pl::Runtime listener(options);
  caller.add_peer("a", listener.address());
  caller.send_message(0, {}, {.peer = "a"}).get();
  const pl::Buffer x = listener.device(0).allocate(8 * mib);
  const pl::Buffer y = caller.device(0).allocate(x.size());
  for (int i = 0; i < 1000; ++i) {
    listener.device(0).send(1, x, {.peer = "b", .route = pl::Route::tcp});
    caller.device(0).receive(1, y, {.peer = "a"});
  }
  std::this_thread::sleep_for(delay);
  std::exit(0);
}

int play(const std::vector<std::string>& words) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  pl::RuntimeOptions options{.devices = {words[0]},
                             .limits = usual_limits(),
                             .name = words[2],
                             .secret = secret,
                             .peer_timeout = test_timeout};
  if (words[1] == "exit") exit_while_busy(options, 10ms + std::stoi(words[3]) * 1ms);
  if (words[1] == "confined") confine();
  if (words[1] != "rank") {
    const pl::Runtime rt(options);
    rt.add_peer("a", words[3]);
    rt.send_message(0, {}, {.peer = "a"}).get();
    if (words[1] == "model") play_programs(rt, words[0]);
    if (words[1] == "owner" || words[1] == "user") play_one_sided(rt, words[1] == "owner");
#ifdef PEERLANE_HAS_CUDA
    if (words[1] == "partner") do_tasks(rt);
    if (words[1] == "replayer") replay_exchanges(rt);
#endif
    return echo(rt);
  }
  options.listen = "unix:" + words[3] + words[2];
  options.limits.peer_connections = 1;
  options.peer_timeout = 5s;
  return all_to_all(pl::Runtime(options), std::stoull(words[2]), words[3], std::stoull(words[4]),
                    std::stoull(words[5]));
}

}  // namespace

int main(int argc, char** argv) {
  const std::string first = argc > 1 ? argv[1] : "";
  const std::size_t comma = first.find(',');
  int status = 2;
  setenv("PEERLANE_RDMA", usual_route() == pl::Route::ucx ? "1" : "0", 1);
  const pl::Failure failure = pl::attempt([&] {
    if (first == "play") {
      status = play({argv + 2, argv + argc});
    } else if (comma == std::string::npos) {
      std::puts("usage: peers DEVICE,DEVICE [doctest options]");
    } else if (usual_route() == pl::Route::ucx && !pl::net::Fabric::is_built()) {
      std::puts("SKIPPED: this build has no UCX");
      status = skipped_status;
    } else if (first.starts_with("cuda") && pl::devices().size() == 1) {
      status = without_gpu();
    } else {
      status = run_on({{first.substr(0, comma), first.substr(comma + 1)}}, argc, argv);
    }
  });
  if (failure) std::fprintf(stderr, "peers: %s\n", failure->what());
  return failure ? 1 : status;
}
