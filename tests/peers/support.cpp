#include "tests/peers/support.hpp"

#include <spawn.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <fstream>

#include "base/environment.hpp"
#include "tests/support/sim/sim.hpp"

namespace test {
namespace {

pl::Runtime start(const char* name, std::size_t device,
                  const std::function<void(pl::RuntimeOptions&)>& change) {
  pl::RuntimeOptions options = peer_options(name, device);
  change(options);
  return pl::Runtime(options);
}

}  // namespace

pl::Route usual_route() {
  const std::string name = pl::environment("PEERLANE_TEST_ROUTE");
  return name == "tcp" ? pl::Route::tcp : name == "ucx" ? pl::Route::ucx : pl::Route::ipc;
}

pl::Limits usual_limits() {
  return usual_route() == pl::Route::ipc ? pl::Limits{} : pl::Limits{.ipc_mappings = 0};
}

bool is_simulated() { return !pl::environment("PEERLANE_SIM_GPUS").empty(); }

pl::RuntimeOptions peer_options(const std::string& name, std::size_t device) {
  return {.devices = {rig().devices[device]},
          .limits = usual_limits(),
          .name = name,
          .listen = "tcp://127.0.0.1:0",
          .secret = secret};
}

Linked::Linked(const std::function<void(pl::RuntimeOptions&)>& change)
    : one(start("a", 0, change)), two(start("b", 1, change)) {
  one.add_peer("b", two.address());
  two.add_peer("a");
}

bool arrives(const pl::Runtime& from, const std::string& sender, const pl::Runtime& to,
             const std::string& receiver, std::uint64_t size, std::optional<pl::Route> route) {
  const Data data = noise(size, size);
  const pl::Buffer y = upload(to.device(0), repeated(size, 0));
  const pl::Transfer sent =
      from.device(0).send(99, upload(from.device(0), data),
                          {.peer = receiver, .timeout = test_timeout, .route = route});
  to.device(0).receive(99, y, {.peer = sender, .timeout = test_timeout}).get();
  return sent.get().bytes == size && holds(y, data);
}

pl::PeerInfo peer_of(const pl::Runtime& rt, const std::string& name) {
  for (const pl::PeerInfo& peer : rt.peers()) {
    if (peer.name == name) return peer;
  }
  return {};
}

bool becomes(const pl::Runtime& rt, const std::string& name, pl::PeerState state) {
  return eventually([&] { return peer_of(rt, name).state == state; });
}

Child::Child(std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), {"peers", "play", rig().devices[1]});
  std::vector<char*> pointers;
  pointers.reserve(arguments.size() + 1);
  for (std::string& argument : arguments) pointers.push_back(argument.data());
  pointers.push_back(nullptr);
  REQUIRE(posix_spawn(&pid_, std::filesystem::read_symlink("/proc/self/exe").c_str(), nullptr,
                      nullptr, pointers.data(), environ) == 0);
}

Child::~Child() {
  signal(SIGKILL);
  wait();
}

void Child::signal(int number) const {
  if (pid_ == 0) return;
  kill(pid_, number);
  siginfo_t info{};  // Its threads stop some time after the call.
  if (number == SIGSTOP)
    waitid(P_PID, static_cast<id_t>(pid_), &info, WSTOPPED | WEXITED | WNOWAIT);
}

void Child::pause() const {
  const auto runs_kernel = [](const std::filesystem::directory_entry& thread) {
    std::string name;
    std::ifstream(thread.path() / "comm") >> name;
    return name == sim::busy_thread_name;
  };
  const std::string threads = "/proc/" + std::to_string(pid_) + "/task";
  REQUIRE(eventually([&] {
    signal(SIGSTOP);
    if (std::ranges::none_of(std::filesystem::directory_iterator(threads), runs_kernel))
      return true;
    signal(SIGCONT);
    return false;
  }));
}

int Child::wait() {
  int status = 0;
  if (pid_ == 0 || waitpid(std::exchange(pid_, 0), &status, 0) < 0) return -1;
  return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

pl::RuntimeOptions Parent::options(pl::Timeout peer_timeout) {
  pl::RuntimeOptions own = peer_options("a");
  own.peer_timeout = peer_timeout;
  return own;
}

std::unique_ptr<Child> Parent::start(const std::string& name, const std::string& role) const {
  auto child = std::make_unique<Child>(std::vector<std::string>{role, name, rt.address()});
  rt.add_peer(name);
  rt.receive_message(0, {.peer = name, .timeout = 3 * test_timeout}).get();
  return child;
}

void Parent::order(const std::string& name, std::uint64_t size, std::uint64_t times) const {
  const std::array numbers{size, times};
  rt.send_message(1, std::as_bytes(std::span(numbers)), {.peer = name}).get();
}

std::optional<pl::Report> Parent::echoes(const std::string& name, const Data& data) const {
  order(name, data.size(), 1);
  const pl::Buffer y = device.allocate(data.size());
  device.send(1, upload(device, data), {.peer = name});
  const pl::Transfer back = device.receive(2, y, {.peer = name});
  return holds(y, data) ? std::optional(back.get()) : std::nullopt;
}

}  // namespace test
