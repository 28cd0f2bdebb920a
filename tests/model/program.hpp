// Random programs, and what became of them. Both are plain data, which can cross to another
// process.
#pragma once

#include <peerlane/error.hpp>
#include <peerlane/transfer.hpp>

#include <array>
#include <bitset>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>

namespace model {

// A program uses up to four devices, its *places*. Each has three allocations of 16 *cells*, and
// cells are numbered through all of them. A cell is `Program::grain` words of 32 bits.
inline constexpr std::size_t max_places = 4;
inline constexpr std::size_t allocations_per_place = 3;
inline constexpr std::size_t cells_per_allocation = 16;
inline constexpr std::size_t cells_per_place = allocations_per_place * cells_per_allocation;
// Each runtime also exposes an allocation on its first place. Gets read its first 16 cells, and
// each put has cells of its own among the others.
inline constexpr std::size_t exposed_cells = 64;
/// What all words of exposed cell 0 are at the start; those of the next are one more.
inline constexpr std::uint32_t first_exposed_word = 5000;
inline constexpr std::size_t max_steps = 128;
inline constexpr std::size_t ids = 8;
/// The last two are those of plans: for pairs within one, and for halves whose partner is outside.
inline constexpr std::size_t first_plan_id = ids - 2;
/// So many programs in a row share their runtimes, which the last of them closes early.
inline constexpr std::uint64_t programs_per_world = 16;

using Steps = std::bitset<max_steps>;
using Time = std::chrono::steady_clock::time_point;

/// The first `count` of an array.
template <class T, std::size_t Most>
struct List {
  std::array<T, Most> items{};
  std::size_t count = 0;

  T& add(const T& item) { return items.at(count++) = item; }
  [[nodiscard]] std::size_t size() const { return count; }
  [[nodiscard]] const T* begin() const { return items.data(); }
  [[nodiscard]] const T* end() const { return items.data() + count; }
  const T& operator[](std::size_t i) const { return items[i]; }
};

struct View : List<std::uint8_t, cells_per_allocation> {
  /// How it is made. An `alias` is a slice that has been wrapped anew, by its address.
  enum class Form : std::uint8_t { slice, alias, strided, blocks, concat, ranges };

  Form form = Form::slice;
  std::size_t run = 1;  ///< Of a `strided` one, the cells of an element.
};

struct Step {
  enum class Kind : std::uint8_t {
    // Operations. Word `j` of cell `i` becomes:
    write,   ///< `value + 1000 i + j`
    fill,    ///< `value`
    add,     ///< itself plus `value`
    assign,  ///< that of `reads`, by a kernel
    copy,    ///< that of `reads`
    read,
    send,
    receive,
    get,  ///< that of `exposed`
    put,  ///< It gives `exposed` the words of `reads`.
    // Other calls.
    clear,   ///< `clear_failure` of `writes`.
    renew,   ///< Drops the allocation of `writes`, and makes another.
    cancel,  ///< The step that is labelled `target`.
    wait,    ///< For the same, unless that could last.
    pause,   ///< For `value` microseconds.
    close,
    withdraw,  ///< Waits for that, and then overwrites the exposure.
  };

  [[nodiscard]] bool is_operation() const { return kind <= Kind::put; }
  [[nodiscard]] bool is_access() const { return kind == Kind::get || kind == Kind::put; }
  /// Of an access: the runtime whose exposure it is.
  [[nodiscard]] std::size_t owner() const { return remote ? 1 - runtime : runtime; }
  [[nodiscard]] bool is_half() const { return kind == Kind::send || kind == Kind::receive; }

  Kind kind = Kind::pause;
  std::size_t label = 0;  ///< It stays when the program is shortened.
  std::size_t thread = 0;
  std::size_t place = 0;
  std::size_t runtime = 0;  ///< That place's.
  View reads{};
  View writes{};
  View exposed{};  ///< Of its own runtime, or if it is `remote` of the other.
  std::uint32_t value = 0;
  std::size_t id = 0;
  std::size_t target = 0;
  std::optional<std::chrono::microseconds> timeout{};  ///< Else one that only a hang reaches.
  bool remote = false;                                 ///< Its partner is on the other runtime.
  bool staged = false;
  bool on_stream = false;  ///< After stream 0; or of a `wait`, by `wait_on`.
  bool drops_future = false;
  bool notifies = false;
  /// It is called at the same moment as the step labelled before it, in an order that nobody knows.
  bool races = false;
  /// If not 0, it is posted by a plan's run, with its neighbours that have the same. The run has
  /// the future.
  std::size_t run = 0;
  /// Runs whose steps have the same of these are of one plan.
  std::size_t recorded_as = 0;
};

/// Steps that share an allocation, or an id and a side, are called in this order, unless they race.
/// So are the cancels and waits of a step that writes an alias, which may end its mark.
/// All others are called as their threads get to them.
struct Program : List<Step, max_steps> {
  struct Place {
    std::size_t runtime = 0;
    std::size_t device = 0;
    bool has_pinned = false;  ///< Its last allocation is.
  };

  /// The position of the step with that label, if it is still there.
  [[nodiscard]] std::optional<std::size_t> find(std::size_t label) const;
  /// That of the step that closes a runtime.
  [[nodiscard]] std::optional<std::size_t> closing() const;
  /// That of the step that withdraws the exposure of that runtime.
  [[nodiscard]] std::optional<std::size_t> withdrawal(std::size_t runtime) const;
  [[nodiscard]] bool has_exposures() const;
  [[nodiscard]] bool races(std::size_t position) const;
  [[nodiscard]] bool ends_run(std::size_t at) const {
    return items[at].run != 0 && (at + 1 == count || items[at + 1].run != items[at].run);
  }
  /// Of the run that has the step at that position.
  [[nodiscard]] std::size_t start_of_run(std::size_t at) const {
    while (at > 0 && items[at - 1].run == items[at].run) --at;
    return at;
  }

  std::uint64_t seed = 0;
  std::size_t grain = 1;
  List<Place, max_places> places;
};

/// What programs may use.
struct Scope {
  std::size_t runtimes = 1;  ///< Or 2.
  std::size_t devices = 2;   ///< Of each.
  bool embedded = true;  ///< Else it is a node's client: no aliases, no streams, no early close.
};

Program generate(std::uint64_t seed, const Scope& scope);

/// Drops steps for as long as what is left still `fails`.
Program shorten(Program program, const std::function<bool(const Program&)>& fails);

/// A cell's words rise evenly from `first` to `last`. At the start, cell `n` is all `n`.
struct Cell {
  std::uint32_t first = 0;
  std::uint32_t last = 0;
  bool torn = false;  ///< They do not.

  friend bool operator==(const Cell&, const Cell&) = default;
};

/// Cut to fit, and ended by a zero.
using Text = std::array<char, 400>;
Text text_of(std::string_view words);

struct Outcome {
  struct Report {
    peerlane::Route route{};
    bool has_reason = false;
    std::uint64_t bytes = 0;
  };

  Time called{};
  Time returned{};
  Time known_settled = Time::max();
  bool cancelled = false;  ///< `cancel()` said so.
  bool wait_on_threw = false;
  bool run_failed = false;    ///< Of the last step of a run.
  bool told_failure = false;  ///< Of a `cancel` that succeeded, or a `wait` that threw.
  std::optional<peerlane::Errc> error{};
  Report report{};
  Text message{};
  List<Cell, cells_per_allocation> cells{};  ///< Of a read.
};

struct History {
  /// Takes over what concerns the steps and places of that runtime.
  void merge(const History& other, const Program& program, std::size_t runtime);

  std::array<Outcome, max_steps> steps{};
  /// Whether a last `sync()` threw.
  std::array<bool, max_places> sync_failed{};
  /// For each runtime: its exposure once that was withdrawn, and the accesses that have notified
  /// it.
  std::array<std::array<Cell, exposed_cells>, 2> exposures{};
  std::array<Steps, 2> notified{};
  /// A hang, a leak or a late byte.
  Text complaint{};
};

/// A line for each step, with its outcome.
std::string describe(const Program& program, const History& history);

}  // namespace model
