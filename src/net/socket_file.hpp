#pragma once

#include <sys/types.h>

#include <string>

#include "base/failure.hpp"

namespace peerlane::net {

/// The file of a listening Unix socket: private to its user, and removed with this object.
class SocketFile {
 public:
  /// Binds `socket`, in place of a stale one. Throws `unavailable` for a live one, or another file.
  SocketFile(int socket, std::string path);
  SocketFile(const SocketFile&) = delete;
  SocketFile& operator=(const SocketFile&) = delete;
  ~SocketFile();

 private:
  std::string path_;
  ino_t inode_ = 0;
};

/// Null if the other end of a Unix socket is a process of this user.
Failure check_user(int socket);

}  // namespace peerlane::net
