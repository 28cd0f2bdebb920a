#include "tests/model/player.hpp"

#include <fmt/format.h>

#include <atomic>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "tests/model/reference.hpp"
#include "tests/support/checks.hpp"
#include "tests/support/kernels.hpp"

namespace model {
namespace {

Time now() { return std::chrono::steady_clock::now(); }

bool has_target(const Step& step) {
  return step.kind == Step::Kind::cancel || step.kind == Step::Kind::wait;
}

/// The allocations, and the sides of ids, on which a step's turn matters.
std::uint64_t claims_of(const Program& program, const Step& step) {
  if (const auto target = has_target(step) ? program.find(step.target) : std::nullopt)
    return program[*target].writes.form == View::Form::alias ? claims_of(program, program[*target])
                                                             : 0;
  std::uint64_t claims = 0;
  for (const View* view : {&step.reads, &step.writes}) {
    for (const std::size_t cell : *view) claims |= std::uint64_t{1} << cell / cells_per_allocation;
  }
  if (step.is_half() && step.id >= first_plan_id) claims |= std::uint64_t{3} << (32 + 2 * step.id);
  if (step.is_half())
    claims |= std::uint64_t{1} << (32 + 2 * step.id + (step.kind == Step::Kind::send ? 1 : 0));
  return claims;
}

bool must_follow(const Program& program, const Step& later, const Step& earlier) {
  return (claims_of(program, later) & claims_of(program, earlier)) != 0 ||
         (has_target(later) &&
          later.target == (has_target(earlier) ? earlier.target : earlier.label));
}

bool throws(const std::function<void()>& action) {
  return test::mismatch(action, {}) != "no error";
}

Cell summarise(std::span<const std::uint32_t> words) {
  Cell cell{words.front(), words.back()};
  const std::uint32_t slope = cell.first != cell.last ? 1 : 0;
  for (std::uint32_t expected = cell.first; const std::uint32_t word : words)
    cell.torn |= word != std::exchange(expected, expected + slope);
  return cell;
}

}  // namespace

class Player::Performance {
 public:
  Performance(Player& player, const Program& program, std::chrono::seconds test_timeout,
              History& history)
      : player_(player), program_(program), timeout_(test_timeout), history_(history) {
    for (std::size_t i = 0; i < allocations_.size(); ++i) {
      if (!is_own(i / allocations_per_place)) continue;
      const auto words = numbered(cells_per_allocation, i * cells_per_allocation);
      allocations_[i] = allocate(i);
      allocations_[i].device().write(allocations_[i], std::as_bytes(std::span(words)));
    }
  }

  void run() {
    if (program_.has_exposures()) expose();
    std::map<std::size_t, std::vector<std::size_t>> by_thread;
    for (std::size_t at = 0; at < program_.size(); ++at) {
      if (program_[at].runtime == player_.number_) by_thread[program_[at].thread].push_back(at);
    }
    {
      std::vector<std::jthread> callers;
      callers.reserve(by_thread.size());
      for (const auto& entry : by_thread) callers.emplace_back([&] { call_all(entry.second); });
    }
    allocations_ = {};
    plans_.clear();
    for (std::size_t at = 0; at < program_.size(); ++at) {
      if (outlook_.needs[at] != Outlook::never) await(at);
    }
    for (std::size_t at = 0; at < program_.size(); ++at) {
      if (outlook_.stuck[at]) cancel(at);
    }
    for (std::size_t at = 0; at < program_.size(); ++at) {
      if (await(at)) note_errors(at, futures_[at].get);
    }
    for (const auto& [at, run] : runs_) {
      if (run.wait_for(hung_ ? 0s : timeout_)) {
        history_.steps[at].run_failed = throws([&outcome = run] { outcome.get(); });
      } else if (!hung_.exchange(true)) {
        history_.complaint =
            text_of(fmt::format("the run of #{} did not settle", program_[at].label));
      }
    }
    if (program_.has_exposures()) meet();
    if (program_.has_exposures() && !hung_) end_exposure();
    for (std::size_t place = 0; place < program_.places.size() && !hung_; ++place) {
      if (is_own(place)) history_.sync_failed[place] = throws([&] { device(place).sync(); });
    }
  }

 private:
  using Kind = Step::Kind;

  /// Of any type. Empty if it was dropped, or the step is another runtime's.
  struct Future {
    std::function<bool(std::chrono::seconds)> wait_for;
    std::function<void()> wait_on;
    std::function<void()> get;
    pl::Transfer transfer;
  };

  [[nodiscard]] bool is_own(std::size_t place) const {
    return place < program_.places.size() && program_.places[place].runtime == player_.number_;
  }
  [[nodiscard]] pl::Device device(std::size_t place) const {
    return player_.runtime_.device(program_.places[place].device);
  }
  [[nodiscard]] std::uint64_t bytes(std::size_t cells) const { return cells * program_.grain * 4; }

  [[nodiscard]] pl::Buffer allocate(std::size_t allocation) const {
    const std::size_t place = allocation / allocations_per_place;
    const bool is_last = (allocation + 1) % allocations_per_place == 0;
    return device(place).allocate(bytes(cells_per_allocation),
                                  {.pinned = is_last && program_.places[place].has_pinned});
  }

  [[nodiscard]] pl::Buffer slice(std::size_t cell, std::size_t count) const {
    return allocations_.at(cell / cells_per_allocation)
        .slice(bytes(cell % cells_per_allocation), bytes(count));
  }

  /// Of a buffer or a remote whose first cell is `first`.
  template <class Whole>
  [[nodiscard]] Whole part(const Whole& whole, std::size_t first, const View& view) const {
    std::vector<std::uint64_t> indices;
    std::vector<std::uint64_t> offsets;
    std::vector<Whole> parts;
    for (const std::size_t cell : view)
      offsets.push_back(bytes(indices.emplace_back(cell - first)));
    switch (view.form) {
      case View::Form::strided: {
        const std::int64_t stride = view.size() > view.run ? view[view.run] - view[0] : 0;
        return whole.strided({view.size() / view.run},
                             {stride * static_cast<std::int64_t>(bytes(1))}, bytes(view.run),
                             offsets[0]);
      }
      case View::Form::blocks: return whole.blocks(bytes(1), indices);
      case View::Form::ranges: return whole.ranges(offsets, std::vector(view.size(), bytes(1)));
      case View::Form::concat:
        for (const std::uint64_t offset : offsets) parts.push_back(whole.slice(offset, bytes(1)));
        return pl::concat(parts);
      default: return whole.slice(offsets.empty() ? 0 : offsets[0], bytes(view.size()));
    }
  }

  [[nodiscard]] pl::Buffer make(const View& view, std::size_t place) const {
    if (view.size() == 0) return device(place).allocate(0);
    const std::size_t allocation = view[0] / cells_per_allocation;
    const pl::Buffer& home = allocations_.at(allocation);
    if (view.form == View::Form::alias)
      return home.device().wrap(slice(view[0], 1).address(), bytes(view.size()),
                                std::make_shared<pl::Buffer>(home));
    if (view.form != View::Form::concat) return part(home, allocation * cells_per_allocation, view);
    std::vector<pl::Buffer> parts;
    for (const std::size_t cell : view) parts.push_back(slice(cell, 1));
    return pl::concat(parts);
  }

  [[nodiscard]] std::vector<std::uint32_t> numbered(std::size_t cells, std::size_t first) const {
    std::vector<std::uint32_t> words(cells * program_.grain);
    for (std::size_t j = 0; j < words.size(); ++j)
      words[j] = static_cast<std::uint32_t>(first + j / program_.grain);
    return words;
  }

  /// With the other runtime, if there is one.
  void meet() const {
    if (player_.peer_.empty()) return;
    const pl::MessageOptions options{player_.peer_, 3 * timeout_};
    player_.runtime_.send_message(player_.first_id_ + 1, {}, options);
    player_.runtime_.receive_message(player_.first_id_ + 1, options).get();
  }

  void expose() {
    std::size_t place = 0;
    while (!is_own(place)) ++place;
    const std::vector<std::uint32_t> words = numbered(exposed_cells, first_exposed_word);
    exposed_ = device(place).allocate(std::as_bytes(std::span(words)));
    if (program_.seed % 3 == 0)  // Its halves change places, so that it is scattered.
      exposed_ = exposed_.blocks(bytes(exposed_cells / 2), {1, 0});
    device(place).write(exposed_, std::as_bytes(std::span(words)));
    exposure_ = player_.runtime_.expose("cells", exposed_, {.writable = true});
    meet();
    remotes_ = {player_.runtime_.remote("", "cells").get(),
                player_.runtime_.remote(player_.peer_, "cells").get()};
    meet();
  }

  void withdraw() {
    if (exposed_.size() == 0 || std::exchange(is_withdrawn_, true)) return;
    exposure_.withdraw().get();
    const auto words = test::download<std::uint32_t>(exposed_);
    for (std::size_t i = 0; i < exposed_cells; ++i)
      history_.exposures.at(player_.number_).at(i) =
          summarise(std::span(words).subspan(i * program_.grain, program_.grain));
    exposed_.device().fill(exposed_, std::uint8_t{0x55}).get();
  }

  /// Once all accesses of both runtimes have settled.
  void end_exposure() {
    withdraw();
    if (!test::holds(exposed_, test::repeated(exposed_.size(), 0x55)))
      history_.complaint = text_of("a byte has landed after withdraw() had settled");
    while (!throws([&] {
      const pl::Message told =
          player_.runtime_.receive_message(player_.first_id_, {pl::any_peer, 0s}).get();
      history_.notified.at(player_.number_).set(told.as<std::size_t>()[0]);
    })) {
    }
  }

  void call_all(const std::vector<std::size_t>& positions) {
    for (const std::size_t at : positions) {
      for (std::size_t before = 0; before + (program_.races(at) ? 1 : 0) < at; ++before) {
        if (program_[before].runtime == player_.number_ &&
            (program_[at].run == 0 || program_[before].run != program_[at].run) &&
            must_follow(program_, program_[at], program_[before]))
          called_[before].wait(false);
      }
      if (program_.races(at) || program_.races(at + 1)) {
        std::atomic<int>& arrived = rivals_[program_.races(at) ? at : at + 1];
        for (++arrived; arrived < 2;) std::this_thread::yield();
      }
      const bool is_run = program_[at].run != 0;
      if (is_run && !program_.ends_run(at)) continue;
      const Time called = now();
      note_errors(at, [&] {
        is_run ? run_plan(at) : program_[at].is_operation() ? operate(at) : call(at);
      });
      for (std::size_t each = is_run ? program_.start_of_run(at) : at; each <= at; ++each) {
        history_.steps[each].called = called;
        history_.steps[each].returned = now();
        called_[each] = true;
        called_[each].notify_all();
      }
    }
  }

  void run_plan(std::size_t last) {
    const std::size_t first = program_.start_of_run(last);
    std::vector<std::size_t> key;
    for (std::size_t at = first; at <= last; ++at) key.push_back(program_[at].recorded_as);
    const std::lock_guard lock(plans_mutex_);
    const auto [plan, is_new] = plans_.try_emplace(key);
    if (is_new) {
      plan->second = player_.runtime_.record([&] {
        for (std::size_t at = first; at <= last; ++at) operate(at);
      });
    }
    runs_[last] = plan->second.run();
  }

  void note_errors(std::size_t at, const std::function<void()>& action) {
    try {
      action();
    } catch (const pl::Error& error) {
      history_.steps[at].error = error.code();
      history_.steps[at].message = text_of(error.what());
    }
  }

  template <class Typed>
  void keep(std::size_t at, const Typed& future) {
    if (program_[at].drops_future) return;
    Future& kept = futures_[at];
    kept.wait_for = [future](std::chrono::seconds limit) { return future.wait_for(limit); };
    kept.wait_on = [future] { future.wait_on(nullptr); };
    kept.get = [this, at, future] { take(at, future); };
    if constexpr (std::is_same_v<Typed, pl::Transfer>) kept.transfer = future;
  }

  static void take(std::size_t /*at*/, const pl::Future<void>& future) { future.get(); }
  void take(std::size_t at, const pl::Transfer& transfer) {
    const pl::Report report = transfer.get();
    history_.steps[at].report = {report.route, !report.reason.empty(), report.bytes};
  }
  void take(std::size_t at, const pl::Future<pl::Bytes>& read) {
    const pl::Bytes result = read.get();
    const auto all = result.as<std::uint32_t>();
    for (std::span words(all.begin(), all.end()); !words.empty();
         words = words.subspan(program_.grain))
      history_.steps[at].cells.add(summarise(words.first(program_.grain)));
  }

  void operate(std::size_t at) {
    const Step& step = program_[at];
    const bool reads =
        step.kind >= Kind::add && step.kind != Kind::receive && step.kind != Kind::get;
    const bool writes =
        step.kind != Kind::read && step.kind != Kind::send && step.kind != Kind::put;
    const pl::Buffer from = reads ? make(step.reads, step.place) : pl::Buffer();
    const pl::Buffer to = writes ? make(step.writes, step.place) : pl::Buffer();
    const pl::Device where = device(step.place);
    const pl::Stream stream = step.on_stream ? pl::Stream(nullptr) : pl::Stream();
    pl::TransferOptions options{.stream = stream, .peer = step.remote ? player_.peer_ : ""};
    options.timeout = step.timeout.value_or(3 * timeout_);
    if (step.staged) options.route = pl::Route::staged;
    const std::size_t count = to.size() / 4;
    const std::uint64_t id = player_.first_id_ + step.id;
    if (step.is_access()) {
      pl::AccessOptions access{stream, options.timeout, options.route};
      if (step.notifies) access.notify = {player_.first_id_, std::as_bytes(std::span(&at, 1))};
      const pl::Remote there = part(remotes_.at(step.remote ? 1 : 0), 0, step.exposed);
      return keep(at, reads ? where.put(from, there, access) : where.get(there, to, access));
    }
    switch (step.kind) {
      case Kind::write: {
        std::vector<std::uint32_t> words(count);
        for (std::size_t j = 0; j < count; ++j)
          words[j] = step.value +
                     static_cast<std::uint32_t>(j / program_.grain * 1000 + j % program_.grain);
        return keep(at, where.write(to, std::as_bytes(std::span(words)), {.stream = stream}));
      }
      case Kind::fill: return keep(at, where.fill(to, step.value, {.stream = stream}));
      case Kind::add:
        return keep(at, where.launch(player_.add_, {.stream = stream}, to, step.value, count));
      case Kind::assign:
        return keep(at, where.launch(player_.assign_, {.stream = stream}, pl::out(to), pl::in(from),
                                     count));
      case Kind::copy: return keep(at, player_.runtime_.copy(from, to, options));
      case Kind::read: return keep(at, where.read(from, {.stream = stream}));
      case Kind::send: return keep(at, where.send(id, from, options));
      default: return keep(at, where.receive(id, to, options));
    }
  }

  void call(std::size_t at) {
    const Step& step = program_[at];
    const std::optional<std::size_t> target = program_.find(step.target);
    if (step.kind == Kind::clear) make(step.writes, step.place).clear_failure();
    if (step.kind == Kind::renew) renew(step.writes[0] / cells_per_allocation);
    if (step.kind == Kind::pause)
      std::this_thread::sleep_for(std::chrono::microseconds(step.value));
    if (step.kind == Kind::close) player_.runtime_.close();
    if (step.kind == Kind::withdraw) withdraw();
    bool& told = history_.steps[at].told_failure;
    if (step.kind == Kind::cancel && target) told = cancel(*target);
    if (step.kind != Kind::wait || !target || outlook_.needs[*target] >= at) return;
    if (step.on_stream && futures_[*target].wait_on)
      history_.steps[*target].wait_on_threw |= told = throws(futures_[*target].wait_on);
    if (!step.on_stream) await(*target);
  }

  /// The old memory goes first, so that it can come back. A closed runtime leaves no new one.
  void renew(std::size_t allocation) {
    if (!closes_) allocations_.at(allocation) = {};
    allocations_.at(allocation) = allocate(allocation);
  }

  bool cancel(std::size_t at) {
    if (!futures_[at].transfer.valid() || !futures_[at].transfer.cancel()) return false;
    history_.steps[at].cancelled = true;
    await(at);
    return true;
  }

  bool await(std::size_t at) {
    if (!futures_[at].wait_for) return false;
    if (futures_[at].wait_for(hung_ ? 0s : timeout_)) {
      history_.steps[at].known_settled = std::min(history_.steps[at].known_settled, now());
      return true;
    }
    if (hung_.exchange(true)) return false;
    std::string text = fmt::format("#{} did not settle", program_[at].label);
    for (const pl::Pending& open : player_.runtime_.pending())
      text += fmt::format("; {} waits for {}", open.operation, open.waits_for);
    history_.complaint = text_of(text);
    return false;
  }

  Player& player_;
  const Program& program_;
  const std::chrono::seconds timeout_;
  History& history_;
  const Outlook outlook_ = foresee(program_);
  const bool closes_ = program_.closing().has_value();
  std::array<pl::Buffer, max_places * allocations_per_place> allocations_;
  pl::Buffer exposed_;
  pl::Exposure exposure_;
  bool is_withdrawn_ = false;
  std::array<pl::Remote, 2> remotes_;  ///< Its own, and the other's.
  std::array<Future, max_steps> futures_;
  std::mutex plans_mutex_;
  std::map<std::vector<std::size_t>, pl::Plan> plans_;
  std::map<std::size_t, pl::Run> runs_;  ///< By the position of the last step.
  std::array<std::atomic<bool>, max_steps> called_{};
  std::array<std::atomic<int>, max_steps> rivals_{};
  std::atomic<bool> hung_{false};
};

Player::Player(peerlane::Runtime runtime, std::size_t number, std::string peer)
    : runtime_(std::move(runtime)),
      number_(number),
      peer_(std::move(peer)),
      add_(test::compile(runtime_.device(0), "add")),
      assign_(test::compile(runtime_.device(0), "assign")) {}

History Player::play(const Program& program, std::chrono::seconds test_timeout) {
  History history;
  Performance(*this, program, test_timeout, history).run();
  first_id_ += ids;
  const auto is_empty = [&] {
    const pl::Stats stats = runtime_.stats();
    return stats.pending == 0 && stats.bytes_in_use == 0;
  };
  if (history.complaint[0] == '\0' && !test::eventually(is_empty))
    history.complaint = text_of("operations or memory are left after all handles have gone");
  return history;
}

}  // namespace model
