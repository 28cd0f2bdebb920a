#pragma once

namespace peerlane::net {

/// While it lives, a child process does not get this descriptor, after `fork` or `exec`. One that
/// did would keep a socket alive when this process has died.
class Uninherited {
 public:
  explicit Uninherited(int descriptor);
  Uninherited(const Uninherited&) = delete;
  Uninherited& operator=(const Uninherited&) = delete;
  /// Before the descriptor is closed.
  ~Uninherited();

 private:
  int descriptor_;
};

}  // namespace peerlane::net
