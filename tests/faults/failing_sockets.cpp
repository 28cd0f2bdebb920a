// It takes the place of some of the C library's functions, for the whole program.
#include "tests/faults/failing_sockets.hpp"

#include <dlfcn.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <atomic>
#include <cerrno>

namespace {

std::atomic<std::int64_t> calls_to_pass{-1};
std::atomic<const char*> failed_call{""};

template <class Function, class... Args>
auto fail_or_call(Function* /*own*/, const char* name, Args... args) {
  using Result = std::invoke_result_t<Function, Args...>;
  if (calls_to_pass-- != 0) return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name))(args...);
  failed_call = name;
  errno = ENOMEM;
  return Result{-1};
}

}  // namespace

void test::fail_socket_call(std::uint64_t skip) {
  failed_call = "";
  calls_to_pass = static_cast<std::int64_t>(skip);
}

std::string test::mend_sockets() {
  calls_to_pass = -1;
  return failed_call.load();
}

#define FAIL_OR_CALL(name, ...) return fail_or_call(&(name), #name, __VA_ARGS__)

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
int socket(int family, int type, int protocol) noexcept {
  FAIL_OR_CALL(socket, family, type, protocol);
}
int bind(int own, const sockaddr* address, socklen_t size) noexcept {
  FAIL_OR_CALL(bind, own, address, size);
}
int listen(int own, int backlog) noexcept { FAIL_OR_CALL(listen, own, backlog); }
int connect(int own, const sockaddr* address, socklen_t size) {
  FAIL_OR_CALL(connect, own, address, size);
}
int accept(int own, sockaddr* address, socklen_t* size) {
  FAIL_OR_CALL(accept, own, address, size);
}
int accept4(int own, sockaddr* address, socklen_t* size, int flags) {
  FAIL_OR_CALL(accept4, own, address, size, flags);
}
int getsockname(int own, sockaddr* address, socklen_t* size) noexcept {
  FAIL_OR_CALL(getsockname, own, address, size);
}
int getsockopt(int own, int level, int option, void* value, socklen_t* size) noexcept {
  FAIL_OR_CALL(getsockopt, own, level, option, value, size);
}
int setsockopt(int own, int level, int option, const void* value, socklen_t size) noexcept {
  FAIL_OR_CALL(setsockopt, own, level, option, value, size);
}
ssize_t send(int own, const void* bytes, size_t size, int flags) {
  FAIL_OR_CALL(send, own, bytes, size, flags);
}
ssize_t recv(int own, void* bytes, size_t size, int flags) {
  FAIL_OR_CALL(recv, own, bytes, size, flags);
}
ssize_t sendmsg(int own, const msghdr* message, int flags) {
  FAIL_OR_CALL(sendmsg, own, message, flags);
}
ssize_t recvmsg(int own, msghdr* message, int flags) { FAIL_OR_CALL(recvmsg, own, message, flags); }
int epoll_create1(int flags) noexcept { FAIL_OR_CALL(epoll_create1, flags); }
int eventfd(unsigned count, int flags) noexcept { FAIL_OR_CALL(eventfd, count, flags); }
int memfd_create(const char* label, unsigned flags) noexcept {
  FAIL_OR_CALL(memfd_create, label, flags);
}

// The kernel needs memory only to add to the set.
int epoll_ctl(int set, int change, int own, epoll_event* event) noexcept {
  if (change == EPOLL_CTL_ADD) FAIL_OR_CALL(epoll_ctl, set, change, own, event);
  return reinterpret_cast<decltype(&epoll_ctl)>(dlsym(RTLD_NEXT, "epoll_ctl"))(set, change, own,
                                                                               event);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
