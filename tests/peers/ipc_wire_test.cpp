// A peer that keeps to the protocol of shared memory, and then does not.
#include <random>

#include "net/channel.hpp"
#include "tests/peers/raw_peer.hpp"

namespace test::wire {
namespace {

constexpr std::uint64_t page = 64 * kib;

std::string words(const std::vector<std::uint64_t>& numbers) {
  return {reinterpret_cast<const char*>(numbers.data()), 8 * numbers.size()};
}

constexpr char pushes_flag = 1 << 2;

std::string with_flags(std::string frame, char flags) { return frame.replace(3, 1, 1, flags); }

/// A host device with one segment, number 3, full of `x`.
struct Neighbour {
  explicit Neighbour(const std::string& path) : raw(path) {
    pl::net::Invitation invitation;
    raw.join(invitation.number());
    channel = pl::net::Channel::welcome(invitation, Raw::token);
    REQUIRE(write(file.get(), std::string(page, 'x').data(), page) == static_cast<ssize_t>(page));
    send_bytes(one_host_device);
    // But for the token of its process.
    REQUIRE(receive_bytes(one_host_device.size()).replace(16, 8, 8, '\0') == one_host_device);
  }

  void send_bytes(const std::string& bytes) const {
    REQUIRE(channel->write(bytes) == bytes.size());
  }

  std::string receive_bytes(std::size_t count = 32) {
    REQUIRE(eventually([&] {
      channel->read(unread);
      return unread.size() >= count;
    }));
    std::string frame = unread.substr(0, count);
    unread.erase(0, count);
    return frame;
  }

  /// Offers 8 bytes that are ready, in that kind of place.
  void offer_source(char kind, std::uint64_t offset) {
    send_bytes(with_kind(header(place, 1, 0, 3, offset), kind) + '\0' + header(offer, 0, 1, 5, 8) +
               header(set, 0, 1));
    REQUIRE(receive_bytes() == header(paired, 0, 1));
  }

  void give_layout(const std::string& layout) {
    REQUIRE(receive_bytes() == with_kind(header(ask, 0, 1, 3, 1), 2));
    send_bytes(header(give, layout.size(), 1) + layout);
  }

  void give_segment(std::uint64_t ticket, std::uint64_t bytes = page) {
    REQUIRE(receive_bytes() == with_kind(header(ask, 0, 1, 3, ticket), 1));
    channel->socket().send(ticket, {&file, 1});
    send_bytes(with_kind(header(give, 0, ticket, 0, bytes), 1));
  }

  Raw raw;
  std::unique_ptr<pl::net::Channel> channel;
  pl::Descriptor file = pl::make_shared_file("test");
  std::string unread;
};

struct ListeningHost : Listening {
  ListeningHost() : Listening("host") {}

  pl::Transfer receive() {
    device.sync();
    return device.receive(5, y, {.peer = "0"});
  }
};

TEST_CASE_FIXTURE(ListeningHost,
                  "a pull is exactly these frames, and succeeds only once confirmed") {
  for (const std::string ending : {"held", "withdraw", "death"}) {
    CAPTURE(ending);
    device.fill(y, std::uint8_t{0});
    Neighbour other(path);
    const pl::Transfer got = receive();
    other.offer_source(1, page - 8);
    other.give_segment(1);
    CHECK(other.receive_bytes() == with_kind(header(ready, 0, 1, 9, 4), 4));
    CHECK(other.receive_bytes() == header(pulled, 0, 1));
    CHECK_FALSE(got.wait_for(a_while));
    if (ending == "held") {
      other.send_bytes(header(held, 0, 1));
      CHECK(other.receive_bytes() == header(done, 0, 1));
      CHECK(holds(y, repeated(8, 'x')));
    } else if (ending == "withdraw") {
      other.send_bytes(header(withdraw, 0, 1, 0, 0, 8));
      CHECK_FAILS(got.get(), cancelled);
    }
    other.raw.hang_up();
    CHECK(other.raw.is_closed_on());
    if (ending == "death") CHECK_FAILS(got.get(), peer_lost);
    (void)mismatch([&] { device.sync(); }, pl::Errc::peer_lost);
  }
}

TEST_CASE_FIXTURE(ListeningHost, "what is lent for a pair that is over is given back at once") {
  Neighbour other(path);
  other.send_bytes(with_flags(header(bind_frame, 0, 7, 1), pushes_flag));
  CHECK(other.receive_bytes() == header(unbound, 0, 7));
}

TEST_CASE_FIXTURE(ListeningHost, "a source that lies outside its segments closes that connection") {
  const auto layout = [](std::vector<std::uint64_t> numbers, bool is_read = true) {
    return [numbers = std::move(numbers), is_read](Neighbour& other) {
      other.offer_source(2, 0);
      other.give_layout(words(numbers));
      if (is_read) other.give_segment(2);
    };
  };
  const auto flat = [](std::uint64_t offset) {
    return [offset](Neighbour& other) {
      other.offer_source(1, offset);
      other.give_segment(1);
    };
  };
  const auto frames = [](std::string bytes) {
    return [bytes = std::move(bytes)](Neighbour& other) {
      other.send_bytes(header(offer, 0, 1, 5, 8) + bytes);
    };
  };
  const std::vector<std::function<void(Neighbour&)>> faults{
      flat(page - 7),
      flat(~0UL - 3),
      layout({1, 0, 3, 0, 4, page - 3, 4}),
      layout({1, 0, 3, 0, 4, 1UL << 48, 4}),
      layout({1, 0, 3, 0, 4, 8, ~0UL}),
      layout({1, 0, 3, 0, 2, 8, 2}),
      layout({1, 1, 3, 0, 4, 2, page}),
      layout({1, 1, 3, 0, 4, 2, ~0UL - 7}),
      layout({1, ~0UL, 3, 0, 4, 2, page / 4 << 32}),
      layout({1, ~0UL, 3, page + 4, 4, 2, 1UL << 32}),
      layout({1, ~0UL, 3, 0, 4, 3, 1UL << 32}, false),
      layout({9, 0, 3, 0, 8}, false),
      layout({1, 2, 3, 0, 4, 2, 8}, false),
      layout({}, false),
      frames(header(held, 0, 1)),
      frames(header(give, 0, 1)),
      frames(header(give, 1 << 30, 1)),
      frames(header(relayed, 1, 1) + '\0'),
      frames(header(drained, 1, 0, 0, 64) + '\0'),
      frames(header(place, 0, 1)),
      frames(one_host_device),
      frames(header(pushed, 0, 1)),
      frames(header(unable, 0, 1)),
      frames(header(closed, 0, 0, 3)),
      frames(with_flags(header(bind_frame, 0, 1), pushes_flag)),
      [](Neighbour& other) {
        other.send_bytes(header(place, 1) + '\1' + header(offer, 0, 1, 5, 8));
      },
      frames(header(data, 8, 1) + "12345678"),
      [](Neighbour& other) { other.raw.send_bytes(header(offer, 0, 1, 5, 8)); }};
  for (std::size_t i = 0; i < faults.size(); ++i) {
    CAPTURE(i);
    Neighbour other(path);
    REQUIRE(eventually([&] { return rt.stats().connected_peers == 2; }));
    const pl::Transfer got = receive();
    faults[i](other);
    CHECK_FAILS(got.get(), peer_lost, "protocol");
    CHECK(other.raw.is_closed_on());
  }
  y.clear_failure();
  CHECK(holds(y, repeated(8, 0)));
  CHECK(arrives(rt, "a", bystander, "b"));
}

TEST_CASE_FIXTURE(ListeningHost, "a segment that is shorter than was said is not mapped") {
  Neighbour other(path);
  const pl::Transfer got = receive();
  other.offer_source(1, 0);
  other.give_segment(1, 2 * page);
  CHECK(other.receive_bytes() == with_kind(header(ask, 0, 1, 0, 2), 3));
  other.send_bytes(header(give, 0, 2, 0, 0, 13));
  CHECK(other.receive_bytes() == header(ready, 0, 1, 8));
  other.raw.send_bytes(header(data, 8, 1) + "yyyyyyyy");
  CHECK(holds(y, repeated(8, 'y')));
}

TEST_CASE_FIXTURE(ListeningHost, "random frames in shared memory never harm the runtime") {
  std::mt19937 random(1);
  const Setting quiet("PEERLANE_LOG", "off");
  for (int round = 0; round < scaled(300); ++round) {
    Neighbour other(path);
    const pl::Transfer got = receive();
    const pl::Transfer sent = device.send(5, device.allocate(8), {.peer = "0"});
    other.send_bytes(header(offer, 0, 1, 5, 8));
    for (int count = 0; count < 4; ++count) {
      const auto type =
          static_cast<std::uint8_t>(random() % 3 == 0 ? 7 + random() % 4 : 15 + random() % 20);
      const std::uint64_t length =
          type >= place && type <= drained && type != release ? random() % 2 : 0;
      other.send_bytes(with_kind(header(type, length, 1, random() % 4, random() % 3),
                                 static_cast<char>(random() % 6)) +
                       std::string(length, '\0'));
    }
    other.raw.hang_up();
    REQUIRE(
        (other.raw.is_closed_on() && got.wait_for(test_timeout) && sent.wait_for(test_timeout)));
    (void)mismatch([&] { device.sync(); }, pl::Errc::peer_lost);
  }
  CHECK(arrives(rt, "a", bystander, "b"));
}

}  // namespace
}  // namespace test::wire
