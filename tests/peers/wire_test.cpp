// A peer that keeps to the protocol of sockets, and then does not.
#include <csignal>
#include <random>
#include <set>

#include "api/handles.hpp"
#include "tests/peers/raw_peer.hpp"
#include "transfer/peer/batches.hpp"

namespace test::wire {
namespace {

TEST_CASE_FIXTURE(Listening, "version 5 of the wire is exactly these bytes") {
  const Raw raw(path);
  const pl::Transfer got = begin(raw);
  raw.send_bytes(header(64, 5) + "later" + header(data, 8, 1, 0) + "xxxxxxxx");
  CHECK(raw.next_frame() == header(done, 0, 1));
  CHECK(holds(y, repeated(8, 'x')));
  const auto sent = rt.send_message(6, repeated(2, 'm'), {.peer = "0"});
  CHECK(raw.next_frame() == header(message, 2, 1, 6));
  CHECK(raw.receive_bytes(2) == "mm");
  raw.send_bytes(header(done, 0, 1) + header(offer, 3, 2, 5, 8, 8) + "\x1b[m");
  sent.get();
  CHECK_FAILS(device.receive(5, y, {.peer = "0"}).get(), cancelled, "\\x1b[m");
  CHECK(raw.next_frame().front() == refuse);
}

TEST_CASE_FIXTURE(Listening, "a data socket that one end never takes up loses nothing") {
  const Raw raw(path);
  raw.join();
  const Data bytes = noise(2048, 1);
  const pl::Transfer sent = device.send(5, upload(device, bytes), {.peer = "0"});
  REQUIRE(raw.next_frame() == header(offer, 0, 1, 5, 2048));
  raw.send_bytes(header(ready, 0, 1));
  {
    // As a process does that was paused in the handshake for longer than its timeout.
    const Raw abandoned(path);
    abandoned.greet(Raw::token);
    CHECK(abandoned.receive_bytes(32) == header(heartbeat, 0));
    abandoned.hang_up();
    CHECK(abandoned.receive_bytes(1).empty());
  }
  const Raw taken(path);
  taken.greet(Raw::token);
  taken.send_bytes(header(heartbeat, 0));
  std::set<std::string> chunks;
  for (int i = 0; i < 2; ++i) {
    const std::string frame = taken.next_frame();
    chunks.insert(frame + taken.receive_bytes(1024));
  }
  const std::string text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  CHECK(chunks == std::set{header(data, 1024, 1, 0) + text.substr(0, 1024),
                           header(data, 1024, 1, 1024) + text.substr(1024)});
  raw.send_bytes(header(done, 0, 1));
  CHECK(sent.get().bytes == 2048);
}

TEST_CASE_FIXTURE(Listening, "a manifest on the wire is exactly these bytes") {
  const Raw raw(path);
  raw.join();
  const pl::Manifest halves{{pl::Element::floating, 2}};
  const auto receive = [&] {
    return pl::detail::Handles::transfer(device, pl::Side::receive, 5, y, &halves, {.peer = "0"});
  };
  raw.send_bytes(header(offer, 3, 1, 5, 8) + "a\x04\x02");
  CHECK_FAILS(receive().get(), invalid_argument, "bfloat16 and the receive float16");
  const std::string part = little(8, 8) + little(0, 4) + little(1, 2) + "\x02\x04";
  raw.send_bytes(header(offer, 18, 2, 5, 8) + "d" + part + "k");
  CHECK_FAILS(receive().get(), invalid_argument, "float32 in 'k'");
}

TEST_CASE_FIXTURE(Listening, "a receiver that is paused for long still takes its batch's verdict") {
  constexpr auto timeout = 500ms;
  const Raw raw(path);
  raw.join();
  const pl::Plan plan = rt.record([&] {
    for (std::uint64_t id = 0; id < 8; ++id)
      device.receive(id, y.slice(id, 1), {.peer = "0", .timeout = timeout});
  });
  std::string shape;
  for (int i = 0; i < 8; ++i) shape += "1 0 ";
  raw.send_bytes(header(batch, 32, 0, 100, 0) +
                 pl::transfer::Batch({0, 1, 2, 3, 4, 5, 6, 7}, shape).digest +
                 header(message, 0, 1, 0));
  REQUIRE(raw.next_frame() == header(done, 0, 1));
  device.sync();

  static std::atomic<bool> has_resumed;
  const auto before = std::signal(SIGUSR2, [](int) {
    poll(nullptr, 0, 550);
    has_resumed = true;
  });
  const pl::Time start = pl::Clock::now();
  pl::Run run;
  std::thread caller([&] { run = plan.run(); });
  CHECK(raw.next_frame() == with_kind(header(batch_answer, 0, 0, 100), 1));
  pthread_kill(caller.native_handle(), SIGUSR2);
  while (!has_resumed && pl::Clock::now() < start + 2 * timeout) std::this_thread::sleep_for(1ms);
  std::this_thread::sleep_for(20ms);
  raw.send_bytes(header(batch_verdict, 0, 2, 100) + header(offer, 0, 3, 100, 8) +
                 header(data, 8, 3, 0) + "xxxxxxxx");
  caller.join();
  std::signal(SIGUSR2, before);
  if (pl::Clock::now() >= start + 2 * timeout) return skip("the machine is too busy");
  run.get();
  CHECK(holds(y, repeated(8, 'x')));
}

TEST_CASE_FIXTURE(Listening, "a new connection of one session repeats what was not taken") {
  {
    const Raw raw(path);
    raw.join();
    raw.send_bytes(header(offer, 0, 1, 4, 8));
    REQUIRE(raw.next_frame() == header(waiting, 0, 1));
    device.send(5, y, {.peer = "0"});
    const pl::Transfer sent = device.send(6, y, {.peer = "0"});
    rt.forget(7, "0");
    raw.hang_up();
    CHECK_FAILS(sent.get(), peer_lost);
  }
  const Raw raw(path);
  CHECK(raw.join(0, Raw::token, 1) == 1);
  const std::string again = raw.next_frame();
  const std::size_t text_bytes = static_cast<unsigned char>(again[4]);
  CHECK(again == header(offer, text_bytes, 2, 6, 0, static_cast<int>(pl::Errc::peer_lost)));
  CHECK(raw.receive_bytes(text_bytes).find("was lost") != std::string::npos);
  CHECK(raw.next_frame() == header(forget, 0, 3, 7));
  CHECK(std::set{raw.next_frame(), raw.next_frame()} ==
        std::set{header(ask_turns, 0, 0, 5), header(ask_turns, 0, 0, 6)});
  raw.send_bytes(header(ask_turns, 0, 0, 4));
  CHECK(raw.next_frame() == header(turns, 0, 0, 4, 1));
  CHECK_FAILS(device.receive(4, y, {.peer = "0"}).get(), peer_lost, "kept its turn");
  CHECK(raw.next_frame() == header(turns, 0, 0, 4, 0));
}

TEST_CASE_FIXTURE(Listening,
                  "a frame that is garbage, cut short or too long closes that connection only") {
  const std::vector<std::string> faults = {
      header(63, 0),
      header(propose, 0, 1),
      header(offer, 0, 9, 5, 8),
      header(offer, 1, 2, 5, 8) + "x",
      header(message, 1 << 30, 2),
      header(withdraw, 1 << 20, 1, 0, 0, 1),
      header(withdraw, 0, 1),
      header(data, 0xffffffff, 1),
      header(data, 9, 1) + "123456789",
      header(data, 4, 1) + "1234",
      header(data, 8, 1, 1024) + "12345678",
      header(data, 8, 1, ~0UL - 3) + "12345678",
      header(data, 8, 2) + "12345678",
      header(offer, 0, 2, 6, 8) + header(data, 4, 2) + "1234",
      header(offer, 0, 2, 6, 1) + header(data, 1, 2) + "1" + header(data, 1, 2) + "1",
      header(retire, 0),
      header(data, 8, 1) + "1234",
      "short"};
  for (std::size_t i = 0; i < faults.size(); ++i) {
    CAPTURE(i);
    const Raw raw(path);
    const pl::Transfer got = begin(raw);
    raw.send_bytes(faults[i]);
    if (i + 2 >= faults.size()) raw.hang_up();
    CHECK_FAILS(got.get(), peer_lost, i + 2 < faults.size() ? "protocol" : "closed");
    CHECK(raw.is_closed_on());
  }
  y.clear_failure();
  CHECK(holds(y, repeated(8, 0)));
  CHECK(arrives(rt, "a", bystander, "b"));
}

TEST_CASE_FIXTURE(Listening, "random frames never harm the runtime") {
  std::mt19937 random(1);
  const Setting quiet("PEERLANE_LOG", "off");
  for (int round = 0; round < scaled(300); ++round) {
    const Raw raw(path);
    const pl::Transfer got = begin(raw);
    const pl::Transfer sent = device.send(5, device.allocate(8), {.peer = "0"});
    for (std::uint64_t serial = 1; serial < 9;) {
      const auto type =
          static_cast<std::uint8_t>(random() % 8 == 0 ? 26 + random() % 2 : 4 + random() % 12);
      const std::uint64_t length = type == data ? 8 : 0;
      const bool offers = type == offer || type == message || type == forget;
      raw.send_bytes(header(type, length, offers ? ++serial : 1 + random() % 2,
                            type == data ? 0 : 5, 8, type == withdraw || type == refuse ? 7 : 0) +
                     std::string(length, 'x'));
    }
    raw.hang_up();
    REQUIRE((raw.is_closed_on() && got.wait_for(test_timeout) && sent.wait_for(test_timeout)));
    (void)mismatch([&] { device.sync(); }, pl::Errc::peer_lost);
  }
  CHECK(arrives(rt, "a", bystander, "b"));
}

TEST_CASE_FIXTURE(Listening,
                  "the owner checks each access, and answers with exactly these frames") {
  const pl::Buffer x = upload(device, noise(24, 1));
  rt.expose("r", x.slice(8, 8));
  const Raw raw(path);
  raw.join();
  raw.send_bytes(header(look_up, 1, 1) + "r");
  const std::string answer = raw.next_frame();
  std::uint64_t id = 0;
  answer.copy(reinterpret_cast<char*>(&id), 8, 16);
  CHECK(answer == header(found, 0, 1, id, 8));
  const auto view = [](std::uint64_t begin, std::uint64_t end) {
    return little(begin, 8) + little(end, 8);
  };
  const auto is_refused = [&](const std::string& request, std::uint8_t type, const char* words) {
    raw.send_bytes(request);
    const std::string frame = raw.next_frame();
    const std::string text = raw.receive_bytes(static_cast<std::uint8_t>(frame[4]));
    return frame[0] == static_cast<char>(type) && frame[1] != 0 && text.find(words) != text.npos;
  };
  CHECK(is_refused(header(get, 16, 2, id, 8) + view(1, 9), found, "not within"));
  CHECK(is_refused(header(get, 16, 3, id, 8) + view(4, 0), found, "not within"));
  CHECK(is_refused(header(get, 16, 4, id, 16) + view(0, 16), found, "8 bytes"));
  CHECK(is_refused(header(get, 16, 5, id + 1, 8) + view(0, 8), found, "withdrawn"));
  CHECK(is_refused(header(put, 16, 1, id, 8) + view(0, 8), refuse, "read-only"));

  raw.send_bytes(header(get, 16, 6, id, 8) + view(2, 6));
  CHECK(raw.next_frame() == header(got, 0, 1, 6, 4));
  CHECK(raw.next_frame() == header(set, 0, 1));
  raw.send_bytes(header(ready, 0, 1));
  CHECK(raw.next_frame() == header(data, 4, 1));
  const std::string bytes = raw.receive_bytes(4);
  CHECK(holds(x.slice(10, 4), std::as_bytes(std::span(bytes))));
  CHECK(holds(x, noise(24, 1)));
}

TEST_CASE("another version, another protocol and silence are turned away") {
  const pl::ScratchDirectory scratch;
  const Setting level("PEERLANE_LOG", "warning");
  const pl::Runtime rt({.devices = {"host"},
                        .name = "a",
                        .listen = "unix:" + scratch.path("a"),
                        .peer_timeout = 500ms});
  const std::string log = stderr_of([&] {
    for (const std::string& pending :
         {"peerlane" + little(1, 4), std::string("GET / HTTP/1.1\r\n\r\n"), std::string()}) {
      const Raw raw(scratch.path("a"));
      raw.send_bytes(pending);
      CHECK(raw.is_closed_on());
    }
  });
  CHECK(log.find("version 1 of the protocol, and this runtime 5") != std::string::npos);
}

}  // namespace
}  // namespace test::wire
