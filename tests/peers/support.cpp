#include "tests/peers/support.hpp"

#include <spawn.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>

namespace test {
namespace {

pl::Runtime start(const char* name, std::size_t device,
                  const std::function<void(pl::RuntimeOptions&)>& change) {
  pl::RuntimeOptions options = peer_options(name, device);
  change(options);
  return pl::Runtime(options);
}

}  // namespace

pl::RuntimeOptions peer_options(const std::string& name, std::size_t device) {
  return {.devices = {rig().devices[device]},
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
             const std::string& receiver, std::uint64_t size) {
  const Data data = noise(size, size);
  const pl::Buffer y = upload(to.device(0), repeated(size, 0));
  const pl::Transfer sent = from.device(0).send(99, upload(from.device(0), data),
                                                {.peer = receiver, .timeout = patience});
  to.device(0).receive(99, y, {.peer = sender, .timeout = patience}).get();
  return sent.get().bytes == size && holds(y, data);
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
  if (pid_ != 0) kill(pid_, number);
}

int Child::wait() {
  int status = 0;
  if (pid_ == 0 || waitpid(std::exchange(pid_, 0), &status, 0) < 0) return -1;
  return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

std::size_t count_own(const char* folder) {
  const std::filesystem::directory_iterator entries(std::string("/proc/self/") + folder);
  return static_cast<std::size_t>(std::distance(begin(entries), end(entries)));
}

}  // namespace test
