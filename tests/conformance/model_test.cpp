// Random programs against a reference that follows each word from writer to reader.
#include <deque>
#include <map>
#include <random>
#include <set>

#include "tests/support/rig.hpp"

namespace {

using namespace test;

constexpr std::size_t words = 24;

struct Range {
  std::size_t first = 0;
  std::size_t count = 0;

  [[nodiscard]] bool meets(Range other) const {
    return std::max(first, other.first) < std::min(first + count, other.first + other.count);
  }
};

struct Step;

/// Where a word's value comes from.
struct Origin {
  Step* writer = nullptr;
  bool excused = false;
};

/// It writes, to each word, `addend` plus the word that it or its partner read.
struct Step {
  std::size_t device = 0;
  Range reads;
  Range writes;
  unsigned addend = 0;
  std::vector<Origin> inputs;
  std::vector<Origin> overwritten;
  Step* partner = nullptr;
  bool fails = false;  ///< At first only if cancelled, mismatched, or part of a cycle.
  std::function<void()> get;
  std::function<bool()> settled;
  pl::Transfer transfer;
  pl::Future<pl::Bytes> read;
  std::map<std::size_t, unsigned> values;
};

void spread_failures(std::deque<Step>& steps) {
  const auto spoiled = [](Origin in) {
    return in.writer != nullptr && !in.excused && in.writer->fails;
  };
  for (bool spreading = true; std::exchange(spreading, false);) {
    for (Step& step : steps) {
      if (step.fails) continue;
      step.fails = (step.partner != nullptr && step.partner->fails) ||
                   std::any_of(step.inputs.begin(), step.inputs.end(), spoiled);
      spreading |= step.fails;
    }
  }
}

unsigned value(Origin origin, std::size_t word) {
  if (origin.writer == nullptr) return 0;
  Step& step = *origin.writer;
  const std::size_t i = word - step.writes.first;
  if (!step.values.contains(i)) {
    const Step& source = step.partner != nullptr ? *step.partner : step;
    step.values[i] = step.fails ? value(step.overwritten[i], word)
                     : source.inputs.empty()
                         ? step.addend
                         : step.addend + value(source.inputs[i], source.reads.first + i);
  }
  return step.values[i];
}

class Program : Pair {
 public:
  void run(std::uint64_t seed) {
    random_.seed(seed);
    for (std::size_t device = 0; device < 2; ++device) {
      memory_[device] = upload(rt.device(device), std::vector<unsigned>(words));
      origins_[device].assign(words, {});
    }
    for (int i = 0; i < 80; ++i) act(pick(2));
    for (auto& [key, line] : lines_) {
      for (Step* half : line) stop(*half);
      rt.forget(key.first);
    }
    for (std::size_t device = 0; device < 2; ++device) {
      excuse(device, {0, words});
      read(device, {0, words});
    }
    spread_failures(steps_);
    for (Step& step : steps_) check(step);
    for (std::uint64_t id = 0; id < 4; ++id) rt.forget(id);
    steps_.clear();
    lines_.clear();
  }

 private:
  std::size_t pick(std::size_t count) { return random_() % count; }
  Range range(std::size_t count) { return {pick(words - count + 1), count}; }
  [[nodiscard]] pl::Buffer view(std::size_t device, Range range) const {
    return memory_[device].slice(range.first * 4, range.count * 4);
  }

  template <class Future>
  Step& note(std::size_t device, Range reads, Range writes, unsigned addend, Future future) {
    Step& step = steps_.emplace_back();
    std::tie(step.device, step.reads, step.writes, step.addend) =
        std::tie(device, reads, writes, addend);
    step.get = [future] { future.get(); };
    step.settled = [future] { return future.wait_for(0s); };
    for (std::size_t i = 0; i < reads.count; ++i)
      step.inputs.push_back(origins_[device][reads.first + i]);
    for (std::size_t i = 0; i < writes.count; ++i) {
      step.overwritten.push_back(std::exchange(origins_[device][writes.first + i], {&step}));
    }
    return step;
  }

  void act(std::size_t index) {
    const pl::Device device = rt.device(index);
    const Range one = range(1 + pick(6));
    const Range other = range(one.count);
    const auto number = static_cast<unsigned>(pick(1000));
    const std::vector<unsigned> numbers(one.count, number);
    const pl::Buffer x = view(index, one);
    switch (pick(12)) {
      case 0:
        note(index, {}, one, number, device.write(x, std::as_bytes(std::span(numbers))));
        break;
      case 1: note(index, {}, one, number, device.fill(x, number)); break;
      case 2: note(index, one, one, number, device.launch(add_, {}, x, number, one.count)); break;
      case 3:
        if (one.meets(other)) break;
        note(index, other, one, 0,
             device.launch(assign_, {}, pl::out(x), pl::in(view(index, other)), one.count));
        break;
      case 4: read(index, one); break;
      case 5: excuse(index, one); break;
      case 6:
        if (!steps_.empty()) stop(steps_[pick(steps_.size())]);
        break;
      default: post_half(pick(4), pick(2) == 0, index);
    }
  }

  void read(std::size_t device, Range range) {
    const pl::Future<pl::Bytes> future = rt.device(device).read(view(device, range));
    note(device, range, {}, 0, future).read = future;
  }

  void excuse(std::size_t device, Range range) {
    view(device, range).clear_failure();
    for (std::size_t i = 0; i < range.count; ++i) origins_[device][range.first + i].excused = true;
  }

  static void stop(Step& step) { step.fails |= step.transfer.valid() && step.transfer.cancel(); }

  void post_half(std::uint64_t id, bool sends, std::size_t index) {
    if (sends) index = id % 2;
    const Range where = range(pick(16) == 0 ? 1 : 2 + id);
    pl::TransferOptions options;
    if (pick(4) == 0) options.route = pl::Route::staged;
    std::set<const Step*> unsettled;
    for (const Step& step : steps_) {
      if (!step.settled()) unsettled.insert(&step);
    }
    const pl::Device device = rt.device(index);
    const pl::Transfer transfer = sends ? device.send(id, view(index, where), options)
                                        : device.receive(id, view(index, where), options);
    Step& half = note(index, sends ? where : Range{}, sends ? Range{} : where, 0, transfer);
    half.transfer = transfer;

    std::deque<Step*>& partners = lines_[{id, !sends}];
    if (partners.empty()) return lines_[{id, sends}].push_back(&half);
    Step& partner = *partners.front();
    partners.pop_front();
    half.fails = partner.reads.count + partner.writes.count != where.count ||
                 !unsettled.contains(&partner) || waits_for(half, partner, unsettled);
    half.partner = &partner;
    partner.partner = &half;
  }

  /// Through conflicts with earlier steps, and through pairs. It uses up `open`.
  bool waits_for(const Step& step, const Step& goal, std::set<const Step*>& open) const {
    const auto leads_there = [&](const Step* next) {
      return open.erase(next) == 1 && (next == &goal || waits_for(*next, goal, open));
    };
    for (auto earlier = steps_.begin(); &*earlier != &step; ++earlier) {
      const bool conflict = earlier->writes.meets(step.reads) ||
                            earlier->writes.meets(step.writes) || earlier->reads.meets(step.writes);
      if (earlier->device == step.device && conflict && leads_there(&*earlier)) return true;
    }
    return leads_there(step.partner);
  }

  static void check(Step& step) {
    const std::string outcome = mismatch(step.get, pl::Errc{});
    REQUIRE_MESSAGE((outcome != "no error") == step.fails, outcome);
    if (!step.read.valid() || step.fails) return;
    const pl::Bytes bytes = step.read.get();
    for (std::size_t i = 0; i < step.reads.count; ++i) {
      REQUIRE(bytes.as<unsigned>()[i] == value(step.inputs[i], step.reads.first + i));
    }
  }

  std::mt19937_64 random_;
  pl::Kernel add_ = compile(a, "add");
  pl::Kernel assign_ = compile(a, "assign");
  std::array<pl::Buffer, 2> memory_;
  std::array<std::vector<Origin>, 2> origins_;
  std::deque<Step> steps_;
  std::map<std::pair<std::uint64_t, bool>, std::deque<Step*>>
      lines_;  ///< By id, and whether sends.
};

TEST_CASE("random programs give the reference's bytes and failures") {
  Program program;
  for (int seed = 0; seed < scaled(300); ++seed) {
    CAPTURE(seed);
    program.run(static_cast<std::uint64_t>(seed));
  }
}

}  // namespace
