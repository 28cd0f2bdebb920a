#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "tests/model/program.hpp"

namespace model {
namespace {

/// Each program has habits of its own, so that some fail often and some never.
class Generator {
 public:
  Generator(std::uint64_t seed, const Scope& scope)
      : scope_(scope),
        random_(seed),
        closes_(scope.embedded && seed % programs_per_world == programs_per_world - 1) {
    program_.seed = seed;
    // The largest makes views of more than 64 KiB, which take another way to a peer.
    constexpr std::array<std::size_t, 8> grains{1, 1, 3, 4, 16, 64, 257, 5000};
    program_.grain = grains.at(pick(grains.size()));
    choose_places();
    for (Line& line : lines_) {
      line.sender = pick(program_.places.size());
      line.runtime = pick(scope.runtimes);
      line.size = one_in(20) ? 0 : 1 + pick(6);
    }
  }

  Program run() {
    const std::size_t length = 10 + pick(80);
    const std::size_t closing = closes_ ? length / 2 + pick(length / 2) : max_steps;
    while (program_.size() < closing && program_.size() < length) act();
    if (closes_) begin(Kind::close, pick(program_.places.size()));
    while (program_.size() < length) act();
    for (std::size_t place = 0; place < program_.places.size(); ++place) {
      for (std::size_t i = 0; i < allocations_per_place; ++i) {
        const View all = whole(place * allocations_per_place + i);
        begin(Kind::clear, place).writes = all;
        begin(Kind::read, place).reads = all;
      }
    }
    return program_;
  }

 private:
  using Kind = Step::Kind;
  using Form = View::Form;

  /// The transfers of an id. They have one sending device, or they would be ambiguous.
  struct Line {
    std::size_t sender = 0;
    std::size_t runtime = 0;  ///< That receives.
    std::size_t size = 0;
    int sends_ahead = 0;
  };

  std::size_t pick(std::size_t count) { return random_() % count; }
  bool one_in(std::size_t count) { return pick(count) == 0; }
  /// The odds of a habit: about one in `often`, or never.
  std::size_t habit(std::size_t often) { return one_in(2) ? often : ~std::size_t{0}; }

  std::vector<std::size_t> shuffled(std::size_t count) {
    std::vector<std::size_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    for (std::size_t i = count; i > 1; --i) std::swap(order[i - 1], order[pick(i)]);
    return order;
  }

  void choose_places() {
    for (std::size_t runtime = 0; runtime < scope_.runtimes; ++runtime) {
      const std::vector<std::size_t> devices = shuffled(scope_.devices);
      const std::size_t wanted = scope_.runtimes == 1 ? 2 + pick(3) : 1 + pick(2);
      for (std::size_t i = 0; i < std::min(wanted, scope_.devices); ++i)
        program_.places.add({runtime, devices[i], one_in(3)});
    }
  }

  std::size_t place_on(std::size_t runtime) {
    while (true) {
      const std::size_t place = pick(program_.places.size());
      if (program_.places[place].runtime == runtime) return place;
    }
  }

  static View span(std::size_t first, std::size_t count) {
    View view;
    for (std::size_t i = 0; i < count; ++i) view.add(static_cast<std::uint8_t>(first + i));
    return view;
  }
  static View whole(std::size_t allocation) {
    return span(allocation * cells_per_allocation, cells_per_allocation);
  }
  std::size_t some_allocation(std::size_t place) {
    return place * allocations_per_place + pick(allocations_per_place);
  }

  View contiguous(std::size_t place, std::size_t count) {
    const std::size_t base = some_allocation(place) * cells_per_allocation;
    View view = span(base + pick(cells_per_allocation - count + 1), count);
    const bool pinned =
        program_.places[place].has_pinned && (base + cells_per_allocation) % cells_per_place == 0;
    if (scope_.embedded && count > 0 && !pinned && one_in(aliases_)) view.form = Form::alias;
    return view;
  }

  View strided(std::size_t base, std::size_t count, bool written) {
    View view;
    view.form = Form::strided;
    view.run = count % 2 == 0 && one_in(2) ? 2 : 1;
    const std::size_t elements = count / view.run;
    const std::size_t least = written ? view.run : 0;
    const std::size_t most =
        (cells_per_allocation - view.run) / std::max<std::size_t>(elements - 1, 1);
    const std::size_t stride = least + pick(most - least + 1);
    base += pick(cells_per_allocation - view.run - stride * (elements - 1) + 1);
    const bool backwards = one_in(3);
    for (std::size_t i = 0; i < count; ++i) {
      const std::size_t element = backwards ? elements - 1 - i / view.run : i / view.run;
      view.add(static_cast<std::uint8_t>(base + element * stride + i % view.run));
    }
    return view;
  }

  Form listed_form() { return std::array{Form::blocks, Form::concat, Form::ranges}.at(pick(3)); }

  /// Of an exposure, among so many cells from `first`.
  View exposed_view(std::size_t first, std::size_t among, std::size_t count) {
    if (count == 0 || !one_in(scattered_)) return span(first + pick(among - count + 1), count);
    if (among == cells_per_allocation && one_in(3)) return strided(first, count, false);
    View view;
    view.form = listed_form();
    for (const std::size_t cell : shuffled(among)) {
      if (view.size() < count) view.add(static_cast<std::uint8_t>(first + cell));
    }
    return view;
  }

  View any_view(std::size_t place, std::size_t count, bool written) {
    if (count == 0 || !one_in(scattered_)) return contiguous(place, count);
    const std::size_t base = some_allocation(place) * cells_per_allocation;
    if (one_in(3)) return strided(base, count, written);
    View view;
    view.form = listed_form();
    const bool joins = view.form == Form::concat;  // The two allocations that are never pinned.
    const std::vector<std::size_t> order = shuffled((joins ? 2 : 1) * cells_per_allocation);
    for (std::size_t i = 0; i < count; ++i) {
      const std::size_t cell = order[written ? i : pick(order.size())];
      view.add(static_cast<std::uint8_t>((joins ? place * cells_per_place : base) + cell));
    }
    return view;
  }

  Step& begin(Kind kind, std::size_t place) {
    return program_.add({.kind = kind,
                         .label = program_.size(),
                         .thread = pick(threads_),
                         .place = place,
                         .runtime = program_.places[place].runtime});
  }

  void act() {
    const std::size_t place = pick(program_.places.size());
    const std::size_t choice = pick(20);
    if (!closes_ && one_in(accesses_)) return access(place);
    if (has_plans_ && program_.size() < 60 && one_in(5))
      return plan(program_.places[place].runtime);
    if (choice < 8) return post_half();
    if (choice < 16) return operate(place);
    if (choice == 16) {
      begin(Kind::clear, place).writes = any_view(place, 1 + pick(8), true);
    } else if (choice == 17 && one_in(2)) {
      renew(place);
    } else if (choice == 17) {
      begin(Kind::pause, place).value = static_cast<std::uint32_t>(pick(300));
    } else {
      follow_up(one_in(cancels_) ? Kind::cancel : Kind::wait);
    }
  }

  void operate(std::size_t place) {
    const std::size_t count = one_in(30) ? 0 : 1 + pick(6);
    Step& step = begin(static_cast<Kind>(pick(static_cast<std::size_t>(Kind::send))), place);
    step.on_stream = scope_.embedded && one_in(streams_);
    if (step.kind <= Kind::add) step.value = static_cast<std::uint32_t>(random_());
    if (step.kind <= Kind::fill) step.writes = any_view(place, count, true);
    if (step.kind == Kind::add) step.reads = step.writes = contiguous(place, 1 + count);
    if (step.kind == Kind::assign) {
      do {
        step.reads = contiguous(place, 1 + count);
        step.writes = contiguous(place, 1 + count);
      } while (step.reads[0] <= step.writes[count] && step.writes[0] <= step.reads[count]);
    }
    if (step.kind == Kind::read || step.kind == Kind::copy)
      step.reads = any_view(place, count, false);
    if (step.kind == Kind::copy) {
      step.writes = any_view(place_on(step.runtime), count, true);
      choose_options(step);
    }
    // The reference can tell how these end from what they read, unless the runtime closes.
    step.drops_future = step.kind <= Kind::assign && !closes_ && one_in(drops_);
    if (step.kind <= Kind::add && may_race()) race(step).value += 1;
  }

  void post_half() {
    const std::size_t id = pick(first_plan_id);
    Line& line = lines_.at(id);
    const bool sends = line.sends_ahead == 0 || one_in(5) ? one_in(2) : line.sends_ahead < 0;
    const std::size_t place = sends ? line.sender : place_on(line.runtime);
    Step& step = begin(sends ? Kind::send : Kind::receive, place);
    step.id = id;
    step.remote = program_.places[line.sender].runtime != line.runtime;
    step.on_stream = scope_.embedded && one_in(streams_);
    const std::size_t size = line.size + (one_in(mismatches_) ? 1 : 0);
    (sends ? step.reads : step.writes) = any_view(place, size, !sends);
    choose_options(step);
    line.sends_ahead += sends ? 1 : -1;
    if (!may_race()) return;
    Step& rival = race(step);
    (sends ? rival.reads : rival.writes) = any_view(place, size, !sends);
    line.sends_ahead += sends ? 1 : -1;
  }

  /// Two views of one size that share no cell.
  std::pair<View, View> ends(std::size_t from, std::size_t to) {
    for (const std::size_t count = 1 + pick(4);;) {
      const std::pair views{any_view(from, count, false), any_view(to, count, true)};
      if (std::ranges::find_first_of(views.first, views.second) == views.first.end()) return views;
    }
  }

  /// One call of a plan, or a pair. Returns the partner of a half that needs one outside.
  std::optional<Step> add_call(std::vector<Step>& calls, std::size_t runtime, bool may_be_open) {
    const std::size_t from = place_on(runtime);
    const std::size_t to = place_on(runtime);
    const auto [reads, writes] = ends(from, to);
    Step send{.kind = Kind::send, .place = from, .runtime = runtime, .reads = reads};
    Step receive{.kind = Kind::receive, .place = to, .runtime = runtime, .writes = writes};
    const std::size_t choice = pick(8);
    if (choice < 4) {
      Step& step = calls.emplace_back(receive);
      step.kind = choice == 0 ? Kind::fill : Kind::add;
      step.value = static_cast<std::uint32_t>(random_());
      if (step.kind == Kind::add) step.reads = step.writes = contiguous(to, 1 + pick(4));
    } else if (choice == 4) {
      calls.emplace_back(send).kind = Kind::copy;
      calls.back().writes = writes;
    } else {
      const bool is_open = may_be_open && choice == 5;
      send.id = receive.id = first_plan_id + (is_open ? 1 : 0);
      if (one_in(2)) std::swap(send, receive);
      calls.push_back(send);
      if (is_open) return receive;
      calls.push_back(receive);
    }
    return {};
  }

  void plan(std::size_t runtime) {
    std::vector<Step> calls;
    std::optional<Step> partner;
    for (const std::size_t length = 2 + pick(9); calls.size() < length;) {
      if (const std::optional<Step> outside = add_call(calls, runtime, !partner)) partner = outside;
    }
    for (std::size_t i = 0; Step & call : calls) {
      call.recorded_as = program_.size() + i++;
      call.on_stream = scope_.embedded && one_in(streams_);
      call.drops_future = true;
    }
    const auto add = [&](Step step, std::size_t thread, std::size_t run) {
      step.label = program_.size();
      step.thread = thread;
      step.run = run;
      program_.add(step);
    };
    for (std::size_t runs = 1 + pick(3); runs > 0; --runs) {
      const std::size_t thread = pick(threads_);
      for (const std::size_t run = program_.size() + 1; const Step& call : calls)
        add(call, thread, run);
      if (one_in(2)) one_in(2) ? post_half() : operate(place_on(runtime));
      if (one_in(2)) follow_up(Kind::wait);
      if (partner) add(*partner, pick(threads_), 0);
    }
  }

  void access(std::size_t place) {
    const std::size_t runtime = program_.places[place].runtime;
    if (one_in(10) && !program_.withdrawal(runtime)) return void(begin(Kind::withdraw, place));
    const std::size_t count = one_in(30) ? 0 : 1 + pick(6);
    Step& step = begin(Kind::get, place);
    step.remote = scope_.runtimes > 1 && !one_in(4);
    step.on_stream = scope_.embedded && one_in(streams_);
    step.notifies = one_in(3);
    choose_options(step);
    if (std::size_t& used = used_cells_.at(step.owner());
        used + count <= exposed_cells && one_in(2)) {
      step.kind = Kind::put;
      step.reads = any_view(place, count, false);
      step.exposed = exposed_view(std::exchange(used, used + count), count, count);
    } else {
      step.writes = any_view(place, count, true);
      step.exposed = exposed_view(0, cells_per_allocation, count);
    }
  }

  void choose_options(Step& step) {
    step.staged = !step.remote && one_in(5);
    if (one_in(timeouts_)) step.timeout = std::chrono::microseconds(one_in(4) ? 0 : pick(1500));
  }

  /// Few, since the reference tries each order.
  bool may_race() { return threads_ > 1 && races_ < 3 && one_in(12); }

  Step& race(const Step& step) {
    ++races_;
    Step& rival = program_.add(step);
    rival.label = step.label + 1;
    rival.thread = (step.thread + 1) % threads_;
    rival.races = true;
    return rival;
  }

  void renew(std::size_t place) {
    const View all = whole(some_allocation(place));
    begin(Kind::renew, place).writes = all;
    if (one_in(4)) return;
    Step& fill = begin(Kind::fill, place);
    fill.writes = all;
    fill.value = static_cast<std::uint32_t>(random_());
  }

  void follow_up(Kind kind) {
    if (program_.size() == 0) return;
    const Step& target =
        program_[program_.size() - 1 - pick(std::min<std::size_t>(program_.size(), 8))];
    const bool suits = kind == Kind::cancel
                           ? target.is_half() || target.is_access() || target.kind == Kind::copy
                           : target.is_operation() && !target.drops_future;
    if (!suits) return;
    Step& step = begin(kind, place_on(target.runtime));
    step.target = target.label;
    step.on_stream = kind == Kind::wait && scope_.embedded && one_in(3);
  }

  const Scope scope_;
  std::mt19937_64 random_;
  const bool closes_;
  const std::size_t threads_ = 1 + pick(3);
  const std::size_t scattered_ = habit(2);
  const std::size_t aliases_ = habit(4);
  const std::size_t streams_ = habit(6);
  const std::size_t drops_ = habit(2);
  const std::size_t cancels_ = habit(2);
  const std::size_t timeouts_ = habit(6);
  const std::size_t mismatches_ = habit(12);
  const std::size_t accesses_ = habit(4);
  const bool has_plans_ = !closes_ && one_in(3);
  std::array<std::size_t, 2> used_cells_{cells_per_allocation, cells_per_allocation};
  std::size_t races_ = 0;
  std::array<Line, first_plan_id> lines_;
  Program program_;
};

}  // namespace

Program generate(std::uint64_t seed, const Scope& scope) { return Generator(seed, scope).run(); }

}  // namespace model
