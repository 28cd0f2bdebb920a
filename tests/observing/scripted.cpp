// scripted NAME LISTEN DEVICE DEVICE: a runtime that obeys the lines of its input, and answers each
// with one line. It has buffers 0 to 3 on its first device, and 4 to 7 on its second.
#include <peerlane/peerlane.hpp>

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <functional>
#include <iostream>
#include <map>
#include <sstream>

namespace pl = peerlane;

namespace {

std::atomic<bool> is_disk_stalled{false};

class Script {
 public:
  explicit Script(const pl::RuntimeOptions& options) : rt_(options) {
    for (std::size_t i = 0; i < 8; ++i) buffers_.push_back(rt_.device(i / 4).allocate(4096));
  }

  [[gnu::noinline]] std::string obey(const std::string& line) {
    words_ = std::istringstream(line);
    const std::string verb = word();
    if (verb == "address") return rt_.address();
    if (verb == "start_trace") return rt_.start_trace(word());
    if (verb == "send" || verb == "receive") return post_half(verb == "send");
    if (verb == "get") return to_string(transfers_.at(number()).get().route).data();
    const std::map<std::string, std::function<void()>> others{
        {"stop_trace", [&] { rt_.stop_trace(); }},
        {"close", [&] { rt_.close(); }},
        {"sync", [&] { rt_.device(number()).sync(); }},
        {"cancel", [&] { transfers_.at(number()).cancel(); }},
        {"fill", [&] { fill(); }},
        {"launch", [&] { launch(); }},
        {"flood", [&] { flood(); }},
        {"add_peer", [&] { add_peer(); }},
        {"send_message", [&] { send_message(); }},
        {"receive_message", [&] { receive_message(); }},
        {"stall", [&] { is_disk_stalled = number() != 0, is_disk_stalled.notify_all(); }}};
    others.at(verb)();
    return "";
  }

 private:
  std::string word() {
    std::string next;
    words_ >> next;
    return next;
  }
  std::uint64_t number() { return std::stoull(word()); }

  /// ID BUFFER [PEER]. Returns the number that `get` and `cancel` take.
  [[gnu::noinline]] std::string post_half(bool sends) {
    const std::uint64_t id = number();
    const pl::Buffer& buffer = buffers_.at(number());
    const pl::TransferOptions options{.peer = word()};
    const pl::Device device = buffer.device();
    if (sends) transfers_.push_back(device.send(id, buffer, options));
    if (!sends) transfers_.push_back(device.receive(id, buffer, options));
    return std::to_string(transfers_.size() - 1);
  }

  void fill() {
    const pl::Buffer& buffer = buffers_.at(number());
    buffer.device().fill(buffer, 1);
  }

  void launch() {
    const pl::Buffer& buffer = buffers_.at(number());
    const pl::Device device = buffer.device();
    const pl::Kernel kernel =
        device.compile({.source = "__global__ void bump(int* x) { ++*x; }", .entry = "bump"});
    device.launch(kernel, {}, buffer);
  }

  void flood() {
    for (std::uint64_t left = number(); left > 0; --left) rt_.copy(buffers_[0], buffers_[4]);
    rt_.device(1).sync();
  }

  void add_peer() {
    const std::string name = word();
    rt_.add_peer(name, word());
  }

  void send_message() {
    const std::uint64_t id = number();
    rt_.send_message(id, {}, {.peer = word()}).get();
  }

  void receive_message() {
    const std::uint64_t id = number();
    std::ignore = rt_.receive_message(id, {.peer = word()});
  }

  pl::Runtime rt_;
  std::vector<pl::Buffer> buffers_;
  std::vector<pl::Transfer> transfers_;
  std::istringstream words_;
};

}  // namespace

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" ssize_t pwrite(int file, const void* bytes, size_t count, off_t offset) {
  is_disk_stalled.wait(true);
  return syscall(SYS_pwrite64, file, bytes, count, offset);
}

int main(int argc, char** argv) try {
  if (argc != 5) return 2;
  const char* const secret = std::getenv("PEERLANE_SECRET");
  Script script({.devices = {argv[3], argv[4]},
                 .name = argv[1],
                 .listen = argv[2],
                 .secret = secret != nullptr ? secret : "",
                 .tls = std::getenv("SCRIPTED_TLS") ? std::optional(pl::Tls{}) : std::nullopt});
  for (std::string line; std::getline(std::cin, line);) {
    std::string answer;
    try {
      answer = "ok " + script.obey(line);
    } catch (const pl::Error& error) {
      answer = std::string(to_string(error.code())) + ' ' + error.what();
    }
    std::ranges::replace(answer, '\n', '|');
    std::cout << answer << '\n' << std::flush;
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
