#include "runtime/timeline.hpp"

#include <typeinfo>

#include "base/environment.hpp"
#include "base/futex.hpp"
#include "base/log.hpp"
#include "net/crypto.hpp"
#include "runtime/launch_operations.hpp"
#include "runtime/memory_operations.hpp"
#include "runtime/pending.hpp"
#include "runtime/perfetto.hpp"
#include "runtime/timeline_file.hpp"

namespace peerlane::runtime {
namespace {

/// What waits for the file, at most, beside as much that is being written.
constexpr std::size_t max_slices = 1 << 16;
constexpr std::size_t max_text_bytes = 4 << 20;
/// Of each device.
constexpr std::size_t max_unfinished = 256;
constexpr std::chrono::milliseconds write_period{100};

/// May say no wrongly, and is far cheaper than a cast.
template <class Kind>
const Kind* exactly(const Operation& operation) {
  return &typeid(operation) == &typeid(Kind) ? static_cast<const Kind*>(&operation) : nullptr;
}

/// The kinds that come in floods get their names later, from the thread that writes.
[[gnu::noinline]] Slice::Verb label_of(Operation& operation, std::string& label) {
  using Verb = Slice::Verb;
  const auto take = [&](std::string_view text) {
    if (label != text) label.assign(text.substr(0, Slice::longest_text));
  };
  if (const auto* const launch = exactly<LaunchOperation>(operation);
      launch != nullptr && launch->prepared.kernel) {
    take(launch->prepared.kernel->entry);
    return Verb::launch;
  }
  if (const PeerOperation* const remote = PeerOperation::of(operation);
      remote != nullptr && !remote->is_message) {
    remote->peer_transfer->is_timed.store(true, std::memory_order_relaxed);
    if (!remote->peer_transfer->access && !remote->peer_transfer->batch) {
      take(remote->peer_transfer->peer);
      return remote->side == Side::send ? Verb::send : Verb::receive;
    }
  }
  if (const auto* const copy = exactly<HostCopyOperation>(operation)) {
    take(copy->name);
  } else {
    exactly<FillOperation>(operation) != nullptr ? take("fill") : take(operation.describe());
  }
  return Verb::other;
}

}  // namespace

/// One trace. The journals' calls add to a batch in memory, which a thread takes to the file.
class Timeline::Recording final : private scheduler::Journal::Observer {
 public:
  Recording(Scheduler& scheduler, std::string name, std::size_t devices,
            std::unique_ptr<TimelineFile> file)
      : scheduler_(scheduler),
        name_(std::move(name)),
        devices_(devices),
        file_(std::move(file)),
        free_rows_((devices + 1) * Slice::groups, no_row) {
    const Scheduler::Section section(scheduler_);
    writer_ = start_thread("pl-timeline", [this] { keep_writing(); });
    for (scheduler::Journal* journal : section.journals()) journal->observe(this);
  }
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;
  ~Recording() { finish(); }

  Failure finish() {
    is_ending_ = true;
    bell_ = 1;
    futex_wake_all(bell_);
    if (writer_.joinable()) writer_.join();
    return failure_;
  }

 private:
  static constexpr std::uint32_t no_row = ~std::uint32_t{0};

  /// An operation has one to itself from its call to its end.
  struct alignas(cache_line) Row {
    Time freed;
    Time posted{};
    Time ready{};  ///< When the last operation before this one has retired.
    std::string label{};
    std::uint32_t next_free = no_row;
    std::uint16_t group;  ///< Over all devices.
    Slice::Verb verb{};
  };

  [[gnu::noinline]] void add_row(std::uint16_t group) {
    rows_.push_back({.freed = began_, .group = group});
    free_rows_[group] = static_cast<std::uint32_t>(rows_.size() - 1);
  }

  void on_admitted(Operation& operation) override {
    using Verb = Slice::Verb;
    const TransferOperation* const half = TransferOperation::of(operation);
    const auto group = static_cast<std::uint16_t>(
        Slice::groups * (operation.is_message ? devices_ : operation.device.index) +
        static_cast<std::size_t>(half != nullptr ? half->side : Side::none));
    std::uint32_t& free = free_rows_[group];
    if (free == no_row) add_row(group);
    Row& row = rows_[free];
    operation.trace_row = std::exchange(free, row.next_free);
    if (free != no_row) prefetch(rows_[free].freed);  // Another core may have freed it.
    // Only a half has read the precise clock at its call.
    row.ready = row.posted = std::max(row.freed, half != nullptr ? half->posted : Clock::now());
    if (const auto* const local = exactly<TransferOperation>(operation)) {
      row.label.clear();
      row.verb = local->side == Side::send ? (local->of_copy ? Verb::copy_from : Verb::send)
                                           : (local->of_copy ? Verb::copy_to : Verb::receive);
    } else {
      row.verb = label_of(operation, row.label);
    }
  }

  void on_cleared(Operation& operation, const Operation& last) override {
    Row& row = rows_[operation.trace_row];
    row.ready = std::max(row.posted, last.sequence == last_settled_ ? last_end_ : Clock::now());
  }

  void on_settled(Operation& operation, Time now) override {
    if (!operation.journal_hook.is_linked()) on_admitted(operation);  // It was refused.
    Row& row = rows_[operation.trace_row];
    row.freed = last_end_ = std::max(now, row.ready);
    last_settled_ = operation.sequence;
    row.next_free = std::exchange(free_rows_[row.group], operation.trace_row);
    if (batch_.count >= max_slices / 16 || batch_.texts.size() >= max_text_bytes / 4) {
      ring();
      if (batch_.count == max_slices || batch_.texts.size() >= max_text_bytes)
        return void(++batch_.left_out);
    }
    // The thread that writes has read it last.
    prefetch(batch_.room[(batch_.count + 4) % max_slices]);
    Slice& slice = add(batch_, operation, row, row.freed);
    if (operation.failure) add_note(batch_, slice, operation.failure->what());
  }

  static Time ready_time(const Operation& operation, const Row& row) {
    return operation.live_edges == 0 ? row.ready : never;
  }

  [[gnu::always_inline]] Slice& add(Slices& slices, Operation& operation, const Row& row,
                                    Time end) const {
    Slice& slice = slices.room[slices.count++];
    const Time ready = ready_time(operation, row);
    slice.posted = row.posted;
    slice.passed = {row.posted, ready, ready};
    slice.ended = end;
    slice.flow = 0;
    slice.row = operation.trace_row;
    slice.group = row.group;
    slice.label_bytes = static_cast<std::uint16_t>(row.label.size());
    slice.note_bytes = 0;
    slice.verb = row.verb;
    if (!row.label.empty()) slices.texts.append(row.label);
    if (const TransferOperation* const half = TransferOperation::of(operation)) {
      slice.id = half->id;
      slice.bytes = half->view.size();
      slice.route = static_cast<std::uint8_t>(half->choice.route);
      half->is_external ? add_pairing(slice, *PeerOperation::of(operation))
                        : add_pairing(slice, *half);
    } else {
      slice.bytes = operation.size();
      slice.route = Slice::no_route;
      if (operation.is_tombstone()) slice.passed[1] = never;
    }
    return slice;
  }

  [[gnu::noinline]] static void add_note(Slices& slices, Slice& slice, std::string_view note) {
    note = note.substr(0, Slice::longest_text);
    slices.texts.append(note);
    slice.note_bytes = static_cast<std::uint16_t>(note.size());
    slice.route = Slice::no_route;
  }

  void add_pairing(Slice& slice, const TransferOperation& half) const {
    if (half.partner == nullptr) {
      slice.passed[0] = half.paired != Time{} ? half.paired : never;
      slice.passed[2] = never;
      return;
    }
    const Row& partners = rows_[half.partner->trace_row];
    slice.passed[0] = partners.posted;
    slice.passed[2] = ready_time(*half.partner, partners);
    slice.flow = first_flow_ + std::min(half.sequence, half.partner->sequence);
  }

  [[gnu::noinline]] void add_pairing(Slice& slice, const PeerOperation& operation) const {
    const transfer::PeerTransfer& half = *operation.peer_transfer;
    if (operation.is_message) {
      slice.bytes = operation.size();
      slice.route = Slice::no_route;
      if (half.side == Side::receive && !half.access) slice.passed[0] = never;
      return;
    }
    std::optional<transfer::Peer::Lock> lock;
    if (operation.peer) lock.emplace(*operation.peer);
    // What came before the trace has no time, and so takes none.
    const bool has_succeeded = slice.ended != never && !operation.failure;
    const auto time_of = [&](bool has_happened, Time time) {
      return has_happened || has_succeeded ? time : never;
    };
    slice.passed[1] = time_of(half.is_ready, std::max(slice.passed[1], half.ready_at));
    if (half.access) return;
    slice.passed[0] = time_of(half.is_paired, half.paired_at);
    slice.passed[2] = time_of(half.is_cleared || half.begun_at != Time{}, half.begun_at);
    // Clocks are compared by the ends of arrows, so those need their true times.
    if (!half.is_paired || operation.posted < began_) return;
    // Each of the two counts its own sends.
    const bool first_sends = (name_ < half.peer) == (half.side == Side::send);
    slice.flow = perfetto::flow_between_peers |
                 (half.session_id + 2 * half.serial + (first_sends ? 1 : 0)) * 0x9e3779b97f4a7c15;
  }

  void ring() noexcept {
    if (bell_.load(std::memory_order_relaxed) == 0 && bell_.exchange(1) == 0) futex_wake_all(bell_);
  }

  void keep_writing() {
    for (bool is_last = false; !is_last && !failure_;) {
      futex_wait(bell_, 0, Clock::now() + write_period);
      bell_ = 0;
      is_last = is_ending_;
      failure_ = attempt([&] { write_batch(is_last); });
    }
    if (!failure_) return;
    log::warning(failure_->what());
    leave(Scheduler::Section(scheduler_));
  }

  void write_batch(bool is_last) {
    Time now;
    taken_.clear();
    unfinished_.clear();
    {
      const Scheduler::Section section(scheduler_);
      now = Clock::now();
      std::swap(batch_, taken_);
      // Most of the younger ones will have finished by the next time.
      add_unfinished(section, is_last ? never : now - write_period);
      if (is_last) leave(section);
    }
    file_->write(taken_, unfinished_, now);
    if (taken_.left_out > 0 && !std::exchange(has_left_out_, true))
      log::warning(
          fmt::format("{} cannot be written as fast as operations end, so some are left "
                      "out; put it on a faster disk",
                      quote(file_->path())));
  }

  void add_unfinished(const Scheduler::Section& section, Time up_to) {
    for (scheduler::Journal* journal : section.journals()) {
      for (std::size_t count = 0; Operation & operation : journal->unsettled()) {
        const Row& row = rows_[operation.trace_row];
        if (++count > max_unfinished || row.posted > up_to) break;
        add_note(unfinished_, add(unfinished_, operation, row, never), waits_for(operation));
      }
    }
  }

  static void leave(const Scheduler::Section& section) {
    for (scheduler::Journal* journal : section.journals()) journal->observe(nullptr);
  }

  Scheduler& scheduler_;
  const std::string name_;
  const std::size_t devices_;  ///< Messages have the rows of one more.
  const Time began_ = Clock::now();
  const std::uint64_t first_flow_ = net::random_token() >> 2;

  // The writer's.
  const std::unique_ptr<TimelineFile> file_;
  Slices taken_{max_slices};
  Slices unfinished_{(devices_ + 1) * max_unfinished};
  Failure failure_;
  bool has_left_out_ = false;

  // Guarded by the scheduler's lock.
  alignas(cache_line) std::vector<Row> rows_;
  std::vector<std::uint32_t> free_rows_;  ///< The last that was freed, by group.
  Slices batch_{max_slices};
  std::uint64_t last_settled_ = ~std::uint64_t{0};  ///< Its sequence.
  Time last_end_;

  std::atomic<std::uint32_t> bell_{0};
  std::atomic<bool> is_ending_{false};
  std::thread writer_;
};

Timeline::Timeline(Scheduler& scheduler, const Devices& devices, std::string name)
    : scheduler_(scheduler), devices_(devices), name_(std::move(name)) {}

Timeline::~Timeline() = default;

std::string Timeline::start(std::string_view path) {
  const std::lock_guard lock(mutex_);
  if (const Scheduler::Section section(scheduler_); section.admission().is_closed())
    raise(section.admission().closure());
  std::vector<std::string> tracks;
  for (const auto& device : devices_) tracks.push_back(device->label);
  tracks.emplace_back("messages");
  auto file = std::make_unique<TimelineFile>(
      path, fmt::format("{} ({})", name_.empty() ? "runtime" : printable(name_), this_process()),
      tracks);
  std::string taken = file->path();
  recording_.reset();
  recording_ = std::make_unique<Recording>(scheduler_, name_, devices_.size(), std::move(file));
  return taken;
}

void Timeline::start_if_asked() {
  const std::string path = environment("PEERLANE_TRACE");
  if (path.empty()) return;
  const Failure failure =
      attempt([&] { log::requested(fmt::format("the timeline goes to {}", quote(start(path)))); });
  if (failure) raise(failure->code(), "PEERLANE_TRACE: {}", failure->what());
}

Failure Timeline::stop() {
  const std::lock_guard lock(mutex_);
  return recording_ ? std::exchange(recording_, {})->finish() : nullptr;
}

}  // namespace peerlane::runtime
