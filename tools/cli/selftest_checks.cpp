#include "tools/cli/selftest_checks.hpp"

#include <algorithm>
#include <functional>
#include <numeric>
#include <random>

#include "base/clock.hpp"
#include "base/failure.hpp"

namespace peerlane::cli {
namespace {

constexpr auto half_timeout = std::chrono::seconds(15);
constexpr std::byte poison{0xa5};

/// Equal runs of bytes, by their places in a buffer.
struct Runs {
  std::uint64_t bytes = 0;
  std::vector<std::uint64_t> places;
};

Runs rows(std::uint64_t count, std::uint64_t bytes, std::uint64_t stride, std::uint64_t origin) {
  Runs runs{bytes, {}};
  for (std::uint64_t i = 0; i < count; ++i) runs.places.push_back(origin + i * stride);
  return runs;
}

/// Makes a view of a buffer.
using Viewer = std::function<Buffer(const Buffer&)>;

Viewer slice(std::uint64_t offset, std::uint64_t bytes) {
  return [=](const Buffer& whole) { return whole.slice(offset, bytes); };
}

/// A source of noise and a poisoned target, with what the target should come to hold: of these,
/// what is in this process.
class Trial {
 public:
  Trial(const RouteCheck& check, std::uint64_t bytes, std::uint64_t seed,
        std::chrono::seconds timeout = half_timeout)
      : check_(check), timeout_(timeout), sent_(bytes) {
    for (std::uint64_t i = 0; i < bytes; ++i)
      sent_[i] = static_cast<std::byte>((i + (seed << 32)) * 0x9e3779b97f4a7c15 >> 56);
    if (const auto& sender = check.from.device)
      sender->write(source_ = sender->allocate(bytes), sent_);
    if (const auto& receiver = check.to.device) {
      receiver->fill(target_ = receiver->allocate(bytes), poison);
      expected_.assign(bytes, poison);
    }
  }

  void post(std::uint64_t id, const Viewer& from, const Viewer& to) {
    const auto options = [&](const RouteEnd& end) {
      return TransferOptions{
          .peer = end.peer, .timeout = Timeout::unless_lost(timeout_), .route = check_.route};
    };
    if (const auto& sender = check_.from.device)
      halves_.push_back(sender->send(id, from(source_), options(check_.from)));
    if (const auto& receiver = check_.to.device)
      halves_.push_back(receiver->receive(id, to(target_), options(check_.to)));
  }

  void expect(const Runs& from, const Runs& to) {
    for (std::size_t i = 0; i < from.places.size() && !expected_.empty(); ++i)
      std::copy_n(&sent_[from.places[i]], from.bytes, &expected_[to.places[i]]);
  }

  void overwrite_source() const {
    if (const auto& sender = check_.from.device) sender->fill(source_, std::byte{0});
  }

  /// Waits for what was posted, and returns the last report.
  Report finish() {
    Report report;
    for (const Transfer& half : std::exchange(halves_, {})) report = half.get();
    return report;
  }

  /// Null if the target is right.
  [[nodiscard]] Failure compare(const char* what) const {
    if (expected_.empty()) return {};
    const Bytes found = target_.device().read(target_).get();
    const auto [wanted, got] = std::mismatch(expected_.begin(), expected_.end(), found.data());
    if (wanted == expected_.end()) return {};
    return make_failure(Errc::dependency_failed,
                        "WRONG BYTES in {}: byte {} of {} is {:#04x}, not {:#04x}", what,
                        wanted - expected_.begin(), expected_.size(), std::to_integer<int>(*got),
                        std::to_integer<int>(*wanted));
  }

 private:
  const RouteCheck& check_;
  const std::chrono::seconds timeout_;
  Buffer source_;
  Buffer target_;
  std::vector<std::byte> sent_;
  std::vector<std::byte> expected_;
  std::vector<Transfer> halves_;
};

}  // namespace

void check_kernel(const Device& device) {
  const Kernel triple = device.compile({.source = R"(
      __global__ void triple(unsigned* x, size_t count) {
        const size_t i = blockIdx.x * size_t(blockDim.x) + threadIdx.x;
        if (i < count) x[i] *= 3;
      })",
                                        .entry = "triple"});
  std::vector<unsigned> numbers(10'001);
  std::iota(numbers.begin(), numbers.end(), 1U);
  const Buffer x = device.allocate(numbers.size() * sizeof(unsigned));
  device.write(x, std::as_bytes(std::span(numbers)));
  device.launch(triple, elementwise(numbers.size()), x, numbers.size());
  const auto found = device.read(x).get().as<unsigned>();
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    if (found[i] != 3 * numbers[i])
      raise(Errc::dependency_failed, "WRONG BYTES from a kernel: element {} is {}, not {}", i,
            found[i], 3 * numbers[i]);
  }
}

// It goes on after wrong bytes, since a sender in another process does.
Report check_route(const RouteCheck& check) {
  std::uint64_t id = check.first_id;
  Failure wrong;
  const auto finish = [&](Trial& trial, const char* what) {
    trial.overwrite_source();
    Report report = trial.finish();
    if (!wrong) wrong = trial.compare(what);
    return report;
  };

  Trial flood(check, 64 << 10, id);
  for (std::uint64_t i = 0; i < 32; ++i) {
    const std::uint64_t bytes = 1 + i * 61;
    flood.post(id++, slice(i * 2048 + 1, bytes), slice(i * 2047, bytes));
    flood.expect({bytes, {i * 2048 + 1}}, {bytes, {i * 2047}});
  }
  finish(flood, "small transfers");

  Trial strided(check, 1 << 20, id);
  strided.post(
      id++, [](const Buffer& source) { return source.strided({4000}, {256}, 48, 16); },
      [](const Buffer& target) { return target.strided({4000}, {80}, 48, 8); });
  strided.expect(rows(4000, 48, 256, 16), rows(4000, 48, 80, 8));
  finish(strided, "rows");

  Trial blocks(check, 1 << 20, id);
  std::vector<std::uint64_t> indices(1024);
  std::iota(indices.begin(), indices.end(), 0);
  std::shuffle(indices.begin(), indices.end(), std::mt19937_64(id));
  indices.resize(512);
  blocks.post(id++, slice(0, 512 << 10),
              [&](const Buffer& target) { return target.blocks(1024, indices); });
  for (std::uint64_t& index : indices) index *= 1024;
  blocks.expect(rows(512, 1024, 1024, 0), {1024, indices});
  finish(blocks, "blocks");

  constexpr std::uint64_t large = (9 << 20) + 3;  // More than one staged chunk.
  Trial whole(check, large + 64, id);
  whole.post(id, slice(5, large), slice(32, large));
  whole.expect({large, {5}}, {large, {32}});
  Report report = finish(whole, "a large transfer");
  if (wrong) raise(wrong);
  return report;
}

RouteSpeed time_route(const RouteCheck& check) {
  constexpr std::uint64_t total = 64 << 20;
  Trial trial(check, total, check.first_id, std::chrono::minutes(1));
  trial.expect({total, {0}}, {total, {0}});
  // A receiver posts all rounds ahead, so that no send waits for its partner.
  const auto time_rounds = [&](int rounds, std::uint64_t parts, std::uint64_t bytes) {
    std::vector<double> times;
    for (int round = 0; round < rounds; ++round) {
      const Time start = Clock::now();
      for (std::uint64_t i = 0; i < parts; ++i)
        trial.post(check.first_id, slice(i * bytes, bytes), slice(i * bytes, bytes));
      if (check.from.device) trial.finish();
      times.push_back(seconds(Clock::now() - start));
    }
    trial.finish();
    std::ranges::sort(times);
    return times;
  };
  const std::vector<double> small = time_rounds(41, 1, 4096);
  const std::vector<double> large = time_rounds(3, 4, total / 4);
  if (const Failure wrong = trial.compare("the timed transfers")) raise(wrong);
  return {1e6 * small[small.size() / 2], static_cast<double>(total) / 1e9 / large.front()};
}

}  // namespace peerlane::cli
