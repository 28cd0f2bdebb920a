#include "transfer/transports/ipc/neighbour.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/syscall.h>

#include "net/crypto.hpp"

namespace peerlane::transfer {
namespace {

/// What a process's descriptor and board go with on the side socket. No ticket gets that far.
constexpr std::uint64_t process_word = ~std::uint64_t{0};

/// Unlike a process id, it holds across namespaces. A forked child has another.
std::uint64_t process_token() {
  static const std::uint64_t token = net::random_token();
  return token + static_cast<std::uint64_t>(getpid());
}

bool has_exited(const Descriptor& process) {
  pollfd watched{process.get(), POLLIN, 0};
  return poll(&watched, 1, 0) > 0;
}

}  // namespace

bool OwnBoard::is_released() const {
  return mapped.words().is_released != 0 || has_exited(*peers_process);
}

void Neighbour::greet(Link& link, std::string_view gpus, bool can_push, const OwnBoard* board) {
  if (board != nullptr) {
    const std::array files{Descriptor(static_cast<int>(syscall(SYS_pidfd_open, getpid(), 0))),
                           Descriptor(fcntl(board->file.get(), F_DUPFD_CLOEXEC, 0))};
    link.channel()->socket().send(process_word, files);
  }
  const Frame frame{.type = Frame::Type::devices,
                    .pushes = can_push,
                    .length = static_cast<std::uint32_t>(gpus.size()),
                    .first = board != nullptr ? process_token() : 0};
  link.session.outbox.append(frame.text()).append(gpus);
}

Neighbour::Neighbour(const Frame& devices, std::string_view body, net::Channel& channel,
                     std::shared_ptr<OwnBoard> own, bool has_gpu)
    : is_this_process(devices.first == process_token()) {
  for (std::size_t end = 0; (end = body.find('\n')) != std::string_view::npos;
       body.remove_prefix(end + 1))
    gpus.emplace_back(body.substr(0, end));
  std::vector<Descriptor> files = channel.socket().take(process_word);
  if (files.size() != 2) return;
  auto peers = std::make_shared<const PeersBoard>(files[1]);
  if (!own) return;
  // Only a GPU's work, and a mapping of its memory, outlast a connection.
  own->peers_process = std::make_shared<const Descriptor>(
      has_gpu || devices.pushes ? std::move(files[0]) : Descriptor());
  own_board = std::move(own);
  board = std::move(peers);
  can_push = devices.pushes;
}

const std::string& Neighbour::gpu_of(std::uint8_t device) const {
  require_frame(device < gpus.size(), "a place on its device {} of {}", device, gpus.size());
  return gpus[device];
}

bool Neighbour::has_device(bool on_host) const {
  return std::ranges::any_of(gpus, [&](const std::string& gpu) { return gpu.empty() == on_host; });
}

bool Neighbour::shares_gpu(const backend::Context& context) const {
  return !context.is_host() && std::ranges::count(gpus, context.info().uuid) > 0;
}

bool Neighbour::is_gone() const { return has_exited(*own_board->peers_process); }

}  // namespace peerlane::transfer
