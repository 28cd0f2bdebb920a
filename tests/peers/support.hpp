// Runtimes that are each other's peers, in this process and in others.
#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "base/files.hpp"
#include "tests/support/rig.hpp"

namespace test {

inline constexpr const char* secret = "correct horse battery staple";

/// The route that the peers of this run take unasked: PEERLANE_TEST_ROUTE, or else `ipc`.
pl::Route usual_route();
/// Limits that leave them no faster one.
pl::Limits usual_limits();

bool is_simulated();

/// On one of the rig's first two devices, and listening on a free port.
pl::RuntimeOptions peer_options(const std::string& name, std::size_t device = 0);

/// The runtimes "a" and "b", of which the first has been told of the second.
struct Linked {
  explicit Linked(const std::function<void(pl::RuntimeOptions&)>& change = [](pl::RuntimeOptions&) {
  });

  pl::Runtime one;
  pl::Runtime two;
  pl::Device a = one.device(0);
  pl::Device b = two.device(0);
};

inline const pl::TransferOptions to_b{.peer = "b", .timeout = test_timeout};
inline const pl::TransferOptions from_a{.peer = "a", .timeout = test_timeout};

/// Whether a transfer of `size` bytes from the first device of one arrives whole in the other's.
bool arrives(const pl::Runtime& from, const std::string& sender, const pl::Runtime& to,
             const std::string& receiver, std::uint64_t size = 100'000,
             std::optional<pl::Route> route = {});

/// What `peers()` says of that one.
pl::PeerInfo peer_of(const pl::Runtime& rt, const std::string& name);
/// Whether it comes to be in that state.
bool becomes(const pl::Runtime& rt, const std::string& name, pl::PeerState state);

/// This program again, playing one of the roles in main.cpp. It is killed with this object.
class Child {
 public:
  explicit Child(std::vector<std::string> arguments);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  void signal(int number) const;
  /// SIGSTOP, for a child whose kernels are short. A GPU finishes the kernel of a stopped process,
  /// but a simulated one would stop with it, so there this waits for a moment between kernels.
  void pause() const;
  /// The exit status, or -1 after a signal.
  int wait();

 private:
  pid_t pid_ = 0;
};

/// The runtime "a", for children that echo.
struct Parent {
  static pl::RuntimeOptions options(pl::Timeout peer_timeout = 2s);

  /// `role` is `echo` or a variant of it.
  [[nodiscard]] std::unique_ptr<Child> start(const std::string& name,
                                             const std::string& role = "echo") const;
  /// Has that child send back so many transfers of this size.
  void order(const std::string& name, std::uint64_t size, std::uint64_t times) const;
  /// The report of the way back, if the data came whole.
  [[nodiscard]] std::optional<pl::Report> echoes(const std::string& name, const Data& data) const;

  pl::Runtime rt{options()};
  pl::Device device = rt.device(0);
};

/// The roles `owner`, which exposes "x" and then does nothing, and `user`, which gets from and puts
/// into the parent's "x" until that fails. Both last until they are killed.
[[noreturn]] void play_one_sided(const pl::Runtime& rt, bool is_owner);

/// The role `model`: plays the second runtime of the parent's random programs, until it is killed.
[[noreturn]] void play_programs(const pl::Runtime& rt, const std::string& device);

}  // namespace test
