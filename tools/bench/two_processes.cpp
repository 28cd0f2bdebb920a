#include "tools/bench/two_processes.hpp"

#include "base/failure.hpp"
#include "tools/bench/baseline_sockets.hpp"
#include "tools/bench/payload.hpp"

namespace peerlane::bench {
namespace {

enum Word : std::uint64_t { hello, order, round_due, posted, verdict };

/// One row's work. Both processes make the same slots of it, and count the same rounds.
struct Order {
  std::uint64_t bytes = 0;
  std::uint64_t slots = 0;
  bool blocks = false;
};

class Rounds {
 public:
  Rounds(const Setup& setup, const PayloadKernels& kernels, Order wanted, Side side)
      : slots_(setup, kernels, wanted.bytes, round_up(wanted.bytes, wanted.blocks ? 8 : 256),
               wanted.blocks ? 2 * wanted.slots : wanted.slots) {
    const Buffer& all = side == Side::send ? slots_.source() : slots_.target();
    if (wanted.blocks) {
      std::mt19937_64 random(1);
      const BlockLists lists = draw_blocks(wanted.slots, random);
      slots_.expect(lists);
      views.push_back(all.blocks(wanted.bytes, side == Side::send ? lists.from : lists.to));
    }
    for (std::uint64_t i = 0; !wanted.blocks && i < wanted.slots; ++i)
      views.push_back(all.slice(slots_.offset(i), wanted.bytes));
  }

  template <class Transfers>
  std::uint64_t checked(Transfers transfers) {
    return slots_.checked(transfers);
  }

  std::vector<Buffer> views;

 private:
  Slots slots_;
};

/// The other process.
struct Other {
  void tell(Word word, const std::vector<std::uint64_t>& numbers = {}) const {
    runtime.send_message(word, std::as_bytes(std::span(numbers)), {.peer = name}).get();
  }

  [[nodiscard]] std::vector<std::uint64_t> hear(Word word) const {
    const auto numbers = runtime.receive_message(word, {.peer = name}).get().as<std::uint64_t>();
    return {numbers.begin(), numbers.end()};
  }

  const Runtime& runtime;
  const char* name;
};

Setup on_first_device(Setup setup) {
  setup.receiver = setup.sender;
  return setup;
}

Order order_for(std::string_view name, std::uint64_t bytes) {
  if (name == "small") return {bytes, burst_slots(bytes)};
  if (name != "blocks") return {bytes, single_slots(bytes)};
  if (bytes % 8 != 0)
    raise(Errc::invalid_argument, "a block has {} bytes; give a multiple of 8", bytes);
  return {bytes, block_count, true};
}

}  // namespace

bool runs_between_processes(std::string_view name) {
  return name == "transfer" || name == "small" || name == "blocks";
}

std::string meet_receiver(const Runtime& runtime, Timeout patience) {
  runtime.add_peer(receiver_name);
  const auto uuid =
      runtime.receive_message(hello, {.peer = receiver_name, .timeout = patience}).get().as<char>();
  return {uuid.begin(), uuid.end()};
}

void run_as_sender(const Setup& setup, std::string_view name) {
  const Other receiver{setup.runtime, receiver_name};
  const Device device = setup.from();
  const PayloadKernels kernels(device);
  const TransferOptions options{.peer = receiver_name, .route = setup.route};
  const bool sustained = name == "small";
  BareSockets sockets(Limits{}.peer_connections);
  for (const std::uint64_t bytes : setup.sizes) {
    const Order wanted = order_for(name, bytes);
    receiver.tell(order, {wanted.bytes, wanted.slots, wanted.blocks ? 1U : 0U});
    Rounds rounds(on_first_device(setup), kernels, wanted, Side::send);
    const std::vector<Buffer>& views = rounds.views;
    Result result{.name = std::string(name),
                  .bytes = views[0].size(),
                  .baseline = "bare loopback sockets",
                  .piece_bytes = wanted.blocks ? bytes : 0};

    Transfer last;
    const auto send_each = [&] {
      (void)receiver.hear(posted);
      const Clock::duration all = time_of([&] {
        for (std::uint64_t i = 0; i < views.size(); ++i) {
          const Time start = Clock::now();
          last = device.send(i, views[i], options);
          if (sustained) continue;
          last.get();
          result.own.add(Clock::now() - start);
        }
        device.sync();
      });
      if (sustained) result.own.add(all, views.size());
    };
    repeat(setup.time_per_row, {&result}, [&] {
      receiver.tell(round_due, {1});
      rounds.checked(send_each);
      result.wrong_bytes += receiver.hear(verdict).at(0);
      for (std::size_t i = 0; i < (sustained ? 1 : views.size()); ++i) {
        const std::uint64_t count = sustained ? views.size() : 1;
        result.bare.add(time_of([&] { sockets.move(result.bytes, count); }), count);
      }
    });
    receiver.tell(round_due);
    result.route = to_string(last.get().route);
    setup.report(result);
  }
  receiver.tell(order);
}

void run_as_receiver(const Setup& setup) {
  const Other sender{setup.runtime, sender_name};
  const Device device = setup.from();
  const PayloadKernels kernels(device);
  const std::string uuid = device.info().uuid;
  setup.runtime.send_message(hello, std::as_bytes(std::span(uuid)), {.peer = sender_name}).get();
  for (auto numbers = sender.hear(order); !numbers.empty(); numbers = sender.hear(order)) {
    Rounds rounds(on_first_device(setup), kernels,
                  {numbers.at(0), numbers.at(1), numbers.at(2) != 0}, Side::receive);
    const auto receive_all = [&] {
      for (std::uint64_t i = 0; i < rounds.views.size(); ++i)
        device.receive(i, rounds.views[i], {.peer = sender_name});
      sender.tell(posted);
      device.sync();
    };
    while (!sender.hear(round_due).empty()) sender.tell(verdict, {rounds.checked(receive_all)});
  }
}

}  // namespace peerlane::bench
