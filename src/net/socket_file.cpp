#include "net/socket_file.hpp"

#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "base/failure.hpp"

namespace peerlane::net {
namespace {

bool is_stale(const sockaddr_un& address) {
  struct stat status {};
  if (lstat(address.sun_path, &status) != 0 || !S_ISSOCK(status.st_mode)) return false;
  const int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  const bool refused =
      connect(probe, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 &&
      errno == ECONNREFUSED;
  close(probe);
  return refused;
}

}  // namespace

SocketFile::SocketFile(int socket, std::string path) : path_(std::move(path)) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  path_.copy(address.sun_path, sizeof address.sun_path - 1);
  if (is_stale(address)) unlink(path_.c_str());
  // Nobody can connect before it listens, so the mode is set in time.
  struct stat status {};
  if (bind(socket, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      chmod(path_.c_str(), S_IRUSR | S_IWUSR) != 0 || lstat(path_.c_str(), &status) != 0) {
    const std::string reason = std::generic_category().message(errno);
    raise(Errc::unavailable,
          "cannot listen on {}: {}; name a free path in a folder that you may write to",
          quote(path_), reason);
  }
  inode_ = status.st_ino;
}

SocketFile::~SocketFile() {
  if (struct stat status{}; lstat(path_.c_str(), &status) == 0 && status.st_ino == inode_)
    unlink(path_.c_str());
}

Failure check_user(int socket) {
  ucred other{};
  socklen_t size = sizeof other;
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &other, &size) != 0)
    return make_failure(Errc::peer_lost, "its user is not known: {}",
                        std::generic_category().message(errno));
  if (other.uid == geteuid()) return {};
  return make_failure(Errc::unauthorized,
                      "the other end of the Unix socket is another user's; use TCP between users");
}

}  // namespace peerlane::net
