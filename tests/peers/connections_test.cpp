// Finding each other, and turning away those who may not.
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <thread>

#include "base/failure.hpp"
#include "tests/peers/support.hpp"

namespace {

using namespace test;

pl::Transfer send_to_b(const pl::Runtime& rt) {
  return rt.device(0).send(1, rt.device(0).allocate(4), to_b);
}

TEST_CASE("start order does not matter, nor does both sides calling at once") {
  const pl::ScratchDirectory scratch;
  for (int round = 0; round < scaled(20); ++round) {
    const auto start = [&](const char* name, const char* other) {
      pl::RuntimeOptions options{
          .devices = {"host"}, .name = name, .listen = "unix:" + scratch.path(name)};
      pl::Runtime rt(options);
      rt.add_peer(other, "unix:" + scratch.path(other));
      return rt;
    };
    const pl::Runtime one = start("a", "b");
    const auto early = one.send_message(1, noise(3, 1), {.peer = "b", .timeout = test_timeout});
    std::this_thread::sleep_for(round % 4 * 1ms);
    const pl::Runtime two = start("b", "a");
    CHECK(equal(two.receive_message(1, {.peer = "a", .timeout = test_timeout}).get(), noise(3, 1)));
    CHECK(arrives(two, "b", one, "a"));
    early.get();
  }
  CHECK(std::filesystem::is_empty(scratch.path("")));
}

TEST_CASE("nothing listens unless asked, and TCP needs the secret") {
  const std::size_t descriptors = count_own("fd");
  const pl::Runtime plain({.devices = {"host"}, .name = "a"});
  CHECK((plain.address().empty() && count_own("fd") == descriptors));
  CHECK_FAILS(pl::Runtime({.devices = {"host"}, .name = "a", .listen = "tcp://127.0.0.1:0"}),
              invalid_argument, "secret");

  const pl::Runtime two(peer_options("b", 1));
  CHECK_FAILS(plain.add_peer("b", two.address()), invalid_argument, "secret");
  const Setting level("PEERLANE_LOG", "info");
  const std::string log = stderr_of([&] {
    const pl::Runtime wrong({.devices = {"host"}, .name = "a", .secret = "correct horse"});
    wrong.add_peer("b", two.address());
    CHECK_FAILS(send_to_b(wrong).get(), unauthorized, "secrets differ");
  });
  CHECK(
      (log.find("secrets differ") != std::string::npos && log.find("horse") == std::string::npos));
  CHECK_FAILS(two.remove_peer("a"), not_found);
}

TEST_CASE("a secret is bytes, and white space at its end does not count") {
  const auto with_secrets = [](std::string first, std::string second) {
    return Linked([&](pl::RuntimeOptions& own) { own.secret = own.name == "a" ? first : second; });
  };
  const std::string bytes("\x9c\0\xff\xfe \xc8", 6);
  const Linked alike = with_secrets(bytes + "\r\n", bytes + " \t");
  CHECK(arrives(alike.one, "a", alike.two, "b"));
  const Setting quiet("PEERLANE_LOG", "off");
  const Linked unlike = with_secrets(" " + bytes, bytes);
  CHECK_FAILS(send_to_b(unlike.one).get(), unauthorized);
  CHECK_FAILS(with_secrets("\n", "\n"), invalid_argument, "secret");
}

TEST_CASE("another name, or TLS on one side only, is a clear refusal") {
  const pl::Runtime other(peer_options("c"));
  pl::RuntimeOptions options = peer_options("a");
  const pl::Runtime one(options);
  one.add_peer("b", other.address());
  CHECK_FAILS(send_to_b(one).get(), not_found, "called 'c'");
  options.tls.emplace();
  const pl::Runtime secure(options);
  secure.add_peer("b", other.address());
  CHECK_FAILS(send_to_b(secure).get(), unauthorized, "TLS");
}

TEST_CASE("what fails before the first connection keeps its turn, or is forgotten") {
  const pl::Runtime one(peer_options("a"));
  const pl::Runtime two(peer_options("b", 1));
  const pl::Runtime other(peer_options("c"));
  one.add_peer("b", other.address());
  CHECK_FAILS(send_to_b(one).get(), not_found);
  CHECK_FAILS(one.send_message(5, noise(1, 1), {.peer = "b"}).get(), not_found);
  one.forget(5, "b");
  one.add_peer("b", two.address());
  REQUIRE(eventually([&] { return one.stats().connected_peers == 1; }));
  one.send_message(5, noise(2, 2), {.peer = "b"}).get();
  CHECK(equal(two.receive_message(5, {.peer = "a"}).get(), noise(2, 2)));
  CHECK_FAILS(two.device(0).receive(1, two.device(0).allocate(4), from_a).get(), not_found,
              "kept its turn");
}

TEST_CASE_FIXTURE(Linked, "a forked child has none of the sockets") {
  REQUIRE(arrives(one, "a", two, "b"));
  const auto sockets = [] {
    int count = 0;
    struct stat status {};
    for (int descriptor = 3; descriptor < 1000; ++descriptor)
      count += fstat(descriptor, &status) == 0 && S_ISSOCK(status.st_mode) ? 1 : 0;
    return count;
  };
  const int before = sockets();
  const pid_t child = fork();
  if (child == 0) _exit(sockets());
  int status = 0;
  waitpid(child, &status, 0);
  CHECK(WEXITSTATUS(status) <=
        before - 6);  // Two listeners, and both ends of two sockets at least.
  CHECK(arrives(one, "a", two, "b"));
}

TEST_CASE("with an authority, only its certificates are accepted") {
  const pl::ScratchDirectory scratch;
  for (const char* name : {"ours", "theirs"}) {
    const std::string path = scratch.path(name);
    const std::string command = fmt::format(
        "openssl req -x509 -newkey ed25519 -nodes -subj /CN={0} -out {1}.pem -keyout {1}.key "
        "2>/dev/null",
        name, path);
    if (std::system(command.c_str()) != 0) return missing("it needs the openssl program");
  }
  const auto files = [&](const std::string& own) {
    return pl::Tls{scratch.path(own + ".pem"), scratch.path(own + ".key"),
                   scratch.path("ours.pem")};
  };
  const Linked trusted([&](pl::RuntimeOptions& options) { options.tls = files("ours"); });
  CHECK(arrives(trusted.one, "a", trusted.two, "b"));
  const Linked untrusted([&](pl::RuntimeOptions& options) {
    options.tls = files(options.name == "b" ? "theirs" : "ours");
  });
  CHECK_FAILS(send_to_b(untrusted.one).get(), unauthorized, "certificate");
  CHECK_FAILS(pl::Runtime({.devices = {"host"}, .tls = files("absent")}), invalid_argument,
              "certificate_file", "absent");
  CHECK_FAILS(pl::Runtime({.devices = {"host"},
                           .tls = pl::Tls{scratch.path("ours.pem"), scratch.path("theirs.key")}}),
              invalid_argument, "key_file");
}

TEST_CASE("a socket's file is private, and takes the place of nothing that lives") {
  const pl::ScratchDirectory scratch;
  const auto listen = [&](const char* name) {
    return pl::Runtime({.devices = {"host"}, .name = "a", .listen = "unix:" + scratch.path(name)});
  };
  const pl::Runtime first = listen("live");
  CHECK(std::filesystem::status(scratch.path("live")).permissions() ==
        std::filesystem::perms{0600});
  CHECK_FAILS(listen("live"), unavailable, "in use");
  pl::write_file(scratch.path("notes"), "precious");
  CHECK_FAILS(listen("notes"), unavailable, "notes");
  CHECK(pl::read_file(scratch.path("notes")) == "precious");
  REQUIRE(mknod(scratch.path("stale").c_str(), S_IFSOCK | 0600, 0) == 0);
  CHECK(listen("stale").address() == "unix:" + scratch.path("stale"));
}

TEST_CASE("bad names and addresses are refused") {
  pl::RuntimeOptions options = peer_options("a");
  options.limits.peers = 1;
  const pl::Runtime rt(options);
  for (const std::string& address : std::vector<std::string>{"localhost:1",
                                                             "tcp://localhost",
                                                             "tcp://localhost:65536",
                                                             "tcp://::1:5",
                                                             "tcp://:5",
                                                             "tcp://localhost:0",
                                                             "tcp://localhost:5/",
                                                             "unix:",
                                                             "unix:/" + std::string(200, 'x'),
                                                             {"unix:a\0b", 8}}) {
    CHECK_FAILS(rt.add_peer("b", address), invalid_argument, "add_peer");
  }
  for (const std::string& name : {std::string(), std::string("a"), std::string(256, 'x')})
    CHECK_FAILS(rt.add_peer(name), invalid_argument, "name");
  rt.add_peer("b");
  CHECK_FAILS(rt.add_peer("c"), resource_limit, "limits.peers");
  CHECK_FAILS(pl::Runtime({.devices = {"host"}}).add_peer("b", "unix:b"), invalid_argument,
              "`.name`");
  options.listen = rt.address();
  CHECK_FAILS(pl::Runtime(options), unavailable, "in use");
}

TEST_CASE_FIXTURE(
    Linked, "removing a peer fails both sides' halves, and each takes the other for restarted") {
  a.send(99, a.allocate(4), to_b).cancel();
  const pl::Transfer sent = send_to_b(one);
  const pl::Transfer got = b.receive(2, b.allocate(4), from_a);
  one.send_message(1, {}, {.peer = "b"}).get();
  one.remove_peer("b");
  CHECK_FAILS(sent.get(), peer_lost, "removed");
  CHECK_FAILS(got.get(), peer_lost, "'a'");
  CHECK_FAILS(send_to_b(one), not_found);
  one.add_peer("b", two.address());
  CHECK(arrives(one, "a", two, "b"));
  CHECK((peer_of(one, "b").incarnation == 2 && peer_of(two, "a").incarnation == 2));
}

}  // namespace
