#include "tools/bench/two_processes.hpp"

#include "base/extent.hpp"
#include "base/failure.hpp"
#include "tools/bench/baseline_pull.hpp"
#include "tools/bench/baseline_sockets.hpp"
#include "tools/bench/payload.hpp"

namespace peerlane::bench {
namespace {

enum Word : std::uint64_t { hello, order, turn_due, posted, verdict, bare_name, finished };
/// What the receiver is to do next in a row.
enum Turn : std::uint64_t { receive_all, open_bare, pull_bare };

/// One row's work. Both processes make the same slots of it, and count the same rounds.
struct Order {
  std::uint64_t bytes = 0;
  std::uint64_t slots = 0;
  bool blocks = false;
  bool sustained = false;
  bool planned = false;
};

struct Rounds : Slots {
  Rounds(const Setup& setup, const PayloadKernels& kernels, Order wanted)
      : Slots(setup, kernels, wanted.bytes, round_up(wanted.bytes, wanted.blocks ? 8 : 256),
              wanted.blocks ? 2 * wanted.slots : wanted.slots),
        work(wanted) {
    if (!work.blocks) return;
    std::mt19937_64 random(1);
    lists = draw_blocks(work.slots, random);
    expect(lists);
  }

  /// Of the source, the target, or memory like them.
  [[nodiscard]] std::vector<Buffer> views(const Buffer& all, Side side) const {
    if (work.blocks) return {all.blocks(work.bytes, side == Side::send ? lists.from : lists.to)};
    std::vector<Buffer> each;
    for (std::uint64_t i = 0; i < work.slots; ++i) each.push_back(all.slice(offset(i), work.bytes));
    // Else a plan could move them as one run.
    if (work.planned) std::ranges::shuffle(each, std::mt19937_64(1));
    return each;
  }

  const Order work;
  BlockLists lists;
};

/// The other process.
struct Other {
  void tell(Word word, const std::vector<std::uint64_t>& numbers = {}) const {
    runtime.send_message(word, std::as_bytes(std::span(numbers)), {.peer = name}).get();
  }

  [[nodiscard]] std::vector<std::uint64_t> receive(Word word) const {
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

Order order_for(const Setup& setup, std::string_view name, std::uint64_t bytes) {
  const bool on_gpu = !setup.from().info().uuid.empty();
  // A GPU is through 256 MiB so soon that the way there and back would count for much.
  if (name == "small")
    return {bytes, setup.burst.value_or(burst_slots(on_gpu ? (bytes + 7) / 8 : bytes)), false,
            true};
  if (name == "plan")
    return {bytes, std::min<std::uint64_t>(burst_slots(bytes), 256), false, true, true};
  if (name != "blocks") return {bytes, single_slots(bytes)};
  if (bytes % 8 != 0)
    raise(Errc::invalid_argument, "a block has {} bytes; give a multiple of 8", bytes);
  return {bytes, block_count, true};
}

/// Times `start(i)` and then `finish()` for each of `count`; or if sustained, all and one `finish`.
template <class Start, class Finish>
void time_each(Samples& samples, std::uint64_t count, bool sustained, Start start, Finish finish) {
  if (!sustained) {
    for (std::uint64_t i = 0; i < count; ++i) {
      samples.add(time_of([&] {
        start(i);
        finish();
      }));
    }
    return;
  }
  samples.add(time_of([&] {
                for (std::uint64_t i = 0; i < count; ++i) start(i);
                finish();
              }),
              count);
}

/// The sender's side of one row.
class SenderRow {
 public:
  SenderRow(const Setup& setup, const PayloadKernels& kernels, Order work, bool wrapped)
      : setup_(setup), rounds_(on_first_device(setup), kernels, work) {
    if (wrapped) share_bare_source();
    views_ = rounds_.views(wrapped ? bare_source_ : rounds_.source(), Side::send);
  }

  Result measure(std::string_view name, BareSockets& sockets) {
    Result result{.name = std::string(name),
                  .bytes = views_[0].size(),
                  .piece_bytes = rounds_.work.blocks ? rounds_.work.bytes : 0};
    repeat(setup_.time_per_row, {&result}, [&] {
      const Report report = send_all(result);
      result.route = to_string(report.route);
      // A bare pull needs memory that the other device reaches.
      if (report.route != Route::ipc || report.reason.starts_with("through shared pinned memory")) {
        move_by_sockets(result, sockets);
      } else if (rounds_.work.blocks) {
        move_within(result);
      } else {
        let_pull(result);
      }
    });
    receiver_.tell(turn_due);
    (void)receiver_.receive(finished);  // It has let go of the baseline's memory.
    return result;
  }

 private:
  void share_bare_source() {
    pull_.emplace(setup_.from(), rounds_.source().size());
    bare_source_ = setup_.from().wrap(pull_->source(), rounds_.source().size());
  }

  /// Runs `transfers` in step with the receiver's `turn`. Two processes take turns on one GPU, so
  /// this one's work on it comes first.
  template <class Transfers>
  void serialized(Result& result, Turn turn, Transfers transfers) {
    rounds_.renew();
    if (pull_) setup_.runtime.copy(rounds_.source(), bare_source_).get();
    receiver_.tell(turn_due, {turn});
    (void)receiver_.receive(posted);
    transfers();
    result.wrong_bytes += receiver_.receive(verdict).at(0);
  }

  Report send_all(Result& result) {
    const Device device = setup_.from();
    const TransferOptions options{.peer = receiver_name, .route = setup_.route};
    Transfer last;
    if (rounds_.work.planned && !plan_) {
      plan_ = setup_.runtime.record([&] {
        for (std::uint64_t i = 0; i < views_.size(); ++i) device.send(i, views_[i], options);
      });
    }
    serialized(result, receive_all, [&] {
      // Here the sender copies, and in the baseline the receiver. Each starts with the GPU its own.
      device.fill(scratch_, std::uint32_t{1}).get();
      if (plan_) {
        result.own.add(time_of([&] { plan_->run().get(); }), views_.size());
        // A run has no report, so a transfer like its own tells the route.
        last = device.send(0, views_[0], options);
        return;
      }
      time_each(
          result.own, views_.size(), rounds_.work.sustained,
          [&](std::uint64_t i) { last = device.send(i, views_[i], options); },
          [&] { rounds_.work.sustained ? device.sync() : void(last.get()); });
    });
    return last.get();
  }

  void move_by_sockets(Result& result, BareSockets& sockets) const {
    result.baseline = sockets.name;
    const std::uint64_t count = rounds_.work.sustained ? views_.size() : 1;
    for (std::uint64_t done = 0; done < views_.size(); done += count)
      result.bare.add(time_of([&] { sockets.move(result.bytes, count); }), count);
  }

  void move_within(Result& result) {
    result.baseline = "the same in one process";
    if (own_target_.empty()) own_target_ = rounds_.views(rounds_.target(), Side::receive);
    const Buffer from = rounds_.views(rounds_.source(), Side::send)[0];
    (void)rounds_.move(from, own_target_[0]);
    result.wrong_bytes += rounds_.checked_again(
        [&] { result.bare.add(time_of([&] { (void)rounds_.move(from, own_target_[0]); })); });
  }

  void let_pull(Result& result) {
    result.baseline = "pull with polled flags";
    if (!std::exchange(is_open_, true)) {
      if (!pull_) share_bare_source();
      const std::string name = pull_->name();
      receiver_.tell(turn_due, {open_bare});
      setup_.runtime.send_message(bare_name, std::as_bytes(std::span(name)),
                                  {.peer = receiver_name});
    }
    serialized(result, pull_bare, [&] {
      time_each(
          result.bare, views_.size(), rounds_.work.sustained,
          [&](std::uint64_t) { pull_->offer(); }, [&] { pull_->await_pulls(); });
    });
  }

  const Setup& setup_;
  const Other receiver_{setup_.runtime, receiver_name};
  Rounds rounds_;
  std::optional<BarePull> pull_;
  std::optional<Plan> plan_;
  bool is_open_ = false;
  Buffer bare_source_;
  Buffer scratch_ = setup_.from().allocate(4096);
  std::vector<Buffer> views_;
  std::vector<Buffer> own_target_;
};

void serve_row(const Setup& setup, const PayloadKernels& kernels, Order work) {
  const Other sender{setup.runtime, sender_name};
  const Device device = setup.from();
  Rounds rounds(on_first_device(setup), kernels, work);
  const std::vector<Buffer> views = rounds.views(rounds.target(), Side::receive);
  std::optional<BarePull> pull;
  const auto post_each = [&] {
    for (std::uint64_t i = 0; i < views.size(); ++i)
      device.receive(i, views[i], {.peer = sender_name});
  };
  const Plan plan = work.planned ? setup.runtime.record(post_each) : Plan();
  const Buffer spare = device.allocate(work.planned ? work.bytes : 0);
  const auto receive_each = [&] {
    if (!work.planned) post_each();
    sender.tell(posted);
    if (work.planned) {
      plan.run();
      device.receive(0, spare, {.peer = sender_name});
    }
    device.sync();
  };
  const auto pull_each = [&] {
    sender.tell(posted);
    pull->pull(static_cast<std::byte*>(rounds.target().address()), work.slots, work.bytes,
               rounds.offset(1), work.sustained);
  };
  for (auto turn = sender.receive(turn_due); !turn.empty(); turn = sender.receive(turn_due)) {
    if (turn[0] == open_bare) {
      const Bytes name = setup.runtime.receive_message(bare_name, {.peer = sender_name}).get();
      pull.emplace(device, rounds.source().size(),
                   std::string(name.as<char>().begin(), name.as<char>().end()));
    } else {
      sender.tell(verdict, {turn[0] == pull_bare && pull ? rounds.checked(pull_each)
                                                         : rounds.checked(receive_each)});
    }
  }
  pull.reset();
  sender.tell(finished);
}

}  // namespace

bool runs_between_processes(std::string_view name) {
  return name == "transfer" || name == "small" || name == "plan" || name == "blocks";
}

std::string meet_receiver(const Runtime& runtime, Timeout timeout) {
  runtime.add_peer(receiver_name);
  const auto uuid =
      runtime.receive_message(hello, {.peer = receiver_name, .timeout = timeout}).get().as<char>();
  return {uuid.begin(), uuid.end()};
}

void run_as_sender(const Setup& setup, std::string_view name, bool wrapped) {
  const Other receiver{setup.runtime, receiver_name};
  const PayloadKernels kernels(setup.from());
  BareSockets sockets(Limits{}.peer_connections, setup.uses_tls);
  for (const std::uint64_t bytes : setup.sizes) {
    const Order work = order_for(setup, name, bytes);
    receiver.tell(order, {work.bytes, work.slots, work.blocks ? 1U : 0U, work.sustained ? 1U : 0U,
                          work.planned ? 1U : 0U});
    setup.report(SenderRow(setup, kernels, work, wrapped).measure(name, sockets));
  }
  receiver.tell(order);
}

void run_as_receiver(const Setup& setup) {
  const Other sender{setup.runtime, sender_name};
  const Device device = setup.from();
  const PayloadKernels kernels(device);
  const std::string uuid = device.info().uuid;
  setup.runtime.send_message(hello, std::as_bytes(std::span(uuid)), {.peer = sender_name}).get();
  for (auto numbers = sender.receive(order); !numbers.empty(); numbers = sender.receive(order))
    serve_row(
        setup, kernels,
        {numbers.at(0), numbers.at(1), numbers.at(2) != 0, numbers.at(3) != 0, numbers.at(4) != 0});
}

}  // namespace peerlane::bench
