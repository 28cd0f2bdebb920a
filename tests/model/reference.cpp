#include "tests/model/reference.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <map>
#include <numeric>
#include <vector>

namespace model {
namespace {

using peerlane::Errc;
using peerlane::Route;
using Kind = Step::Kind;

constexpr std::size_t nobody = max_steps;

/// Where a cell's contents come from.
struct Origin {
  std::size_t writer = nobody;
  std::size_t index = 0;  ///< Within the writer's view; without one, the cell.
  bool excused = false;
};

/// Who reads from whom, pairs with whom and waits for whom, given the order of the calls.
struct Relations {
  Relations(const Program& program, const std::vector<std::size_t>& order,
            const History* history = nullptr) {
    partner.fill(nobody);
    std::vector<Origin> origins(max_places * cells_per_place);
    for (std::size_t cell = 0; cell < origins.size(); ++cell) origins[cell].index = cell;
    std::vector<Steps> readers(origins.size());
    std::vector<Steps> writers(origins.size());
    for (const std::size_t at : order) {
      const Step& step = program[at];
      // A mark on wrapped memory ends once the application knows of the failure.
      if (history != nullptr && history->steps[at].told_failure) {
        const std::size_t failed = program.find(step.target).value_or(nobody);
        for (Origin& origin : origins)
          origin.excused |=
              origin.writer == failed && program[failed].writes.form == View::Form::alias;
      }
      for (const std::size_t cell : step.reads) {
        inputs[at].push_back(origins[cell]);
        conflicts[at] |= writers[cell];
        readers[cell].set(at);
      }
      for (const std::size_t cell : step.writes) {
        if (step.kind == Kind::clear) {
          origins[cell].excused = true;
          continue;
        }
        overwritten[at].push_back(std::exchange(origins[cell], {at, overwritten[at].size()}));
        if (step.kind == Kind::renew) {
          origins[cell].excused = true;
          readers[cell] = writers[cell] = {};
        } else {
          conflicts[at] |= readers[cell] | writers[cell];
          writers[cell].set(at);
        }
      }
      // A kernel may change what it reads. A copy would wait for itself.
      if (step.kind != Kind::copy) conflicts[at].reset(at);
      if (step.is_half()) take_turn(step, at);
    }
  }

  void take_turn(const Step& half, std::size_t at) {
    std::deque<std::size_t>& others = unpaired[{half.id, half.kind != Kind::send}];
    if (others.empty()) return unpaired[{half.id, half.kind == Kind::send}].push_back(at);
    partner[at] = others.front();
    partner[others.front()] = at;
    others.pop_front();
  }

  /// What a step and its partner wait for, directly or not, by way of the steps `among` only.
  [[nodiscard]] Steps awaited(std::size_t at, const Steps& among) const {
    Steps found;
    for (std::vector<std::size_t> open{at}; !open.empty();) {
      Steps next = conflicts[open.back()];
      if (const std::size_t other = partner[open.back()]; other != nobody && among[other])
        next |= conflicts[other];
      open.pop_back();
      next &= among & ~found;
      found |= next;
      for (std::size_t i = 0; next.any(); next.reset(i++)) {
        if (next[i]) open.push_back(i);
      }
    }
    return found;
  }

  [[nodiscard]] bool waits_for_itself(std::size_t at, const Steps& among) const {
    const Steps found = awaited(at, among);
    return found[at] || (partner[at] != nobody && found[partner[at]]);
  }

  std::array<std::vector<Origin>, max_steps> inputs;
  std::array<std::vector<Origin>, max_steps> overwritten;
  std::array<Steps, max_steps> conflicts;
  std::array<std::size_t, max_steps> partner{};
  std::map<std::pair<std::size_t, bool>, std::deque<std::size_t>> unpaired;
};

/// Each way in which the races may have gone.
std::vector<std::vector<std::size_t>> orders_of(const Program& program) {
  std::vector<std::vector<std::size_t>> orders(1, std::vector<std::size_t>(program.size()));
  std::iota(orders[0].begin(), orders[0].end(), 0);
  for (std::size_t at = 0; at < program.size(); ++at) {
    if (!program.races(at)) continue;
    for (std::size_t i = 0, count = orders.size(); i < count; ++i) {
      std::vector<std::size_t> swapped = orders[i];
      std::swap(swapped[at - 1], swapped[at]);
      orders.push_back(std::move(swapped));
    }
  }
  return orders;
}

class Judge {
 public:
  Judge(const Program& program, const History& history, const std::vector<std::size_t>& order)
      : program_(program), history_(history), relations_(program, order, &history) {
    for (const std::size_t at : order) {
      errors_[at] = history.steps[at].error;
      if (program[at].drops_future && !errors_[at] && reads_from(at, failed_))
        errors_[at] = Errc::dependency_failed;
      // Within a runtime, two halves end alike.
      if (const std::size_t other = relations_.partner[at];
          program[at].drops_future && other != nobody && !errors_[at]) {
        errors_[at] = history.steps[other].error;
        if (program[other].drops_future && reads_from(other, failed_))
          errors_[at] = Errc::dependency_failed;
      }
      failed_[at] = errors_[at].has_value();
    }
  }

  std::string verdict() {
    // From first causes outwards, so that failures cannot explain each other.
    for (Steps before = ~explained_; std::exchange(before, explained_) != explained_;) {
      for (std::size_t at = 0; at < program_.size(); ++at)
        explained_[at] = explained_[at] || (failed_[at] && has_cause(at));
    }
    for (std::size_t at = 0; at < program_.size(); ++at) {
      const std::string fault =
          failed_[at] ? (explained_[at] ? "" : "failed without that cause") : fault_of_success(at);
      if (!fault.empty()) return fmt::format("#{} {}", program_[at].label, fault);
    }
    for (std::size_t at = 0; at < program_.size(); ++at) {
      if (const char* const fault = program_[at].is_access() ? fault_at_owner(at) : nullptr)
        return fmt::format("#{} {}", program_[at].label, fault);
    }
    for (std::size_t at = 0; at < program_.size(); ++at) {
      if (program_.ends_run(at) && history_.steps[at].run_failed != has_run_failed(at))
        return fmt::format("the run of #{} did not fail just if a step did", program_[at].label);
    }
    return fault_of_syncs();
  }

 private:
  [[nodiscard]] bool reads_from(std::size_t at, const Steps& writers) const {
    const std::vector<Origin>& inputs = relations_.inputs[at];
    return std::any_of(inputs.begin(), inputs.end(), [&](const Origin& input) {
      return input.writer != nobody && !input.excused && writers[input.writer];
    });
  }

  [[nodiscard]] bool has_run_failed(std::size_t last) const {
    for (std::size_t at = program_.start_of_run(last); at <= last; ++at) {
      if (failed_[at]) return true;
    }
    return false;
  }

  [[nodiscard]] bool sizes_differ(std::size_t at) const {
    const std::size_t other = relations_.partner[at];
    const auto size = [&](std::size_t i) {
      return program_[i].reads.size() + program_[i].writes.size();
    };
    return other != nobody && size(at) != size(other);
  }

  /// The closing of that step's runtime, if there was one.
  [[nodiscard]] const Outcome* closing_of(std::size_t at) const {
    const bool own = close_ != nobody && program_[close_].runtime == program_[at].runtime;
    return own ? &history_.steps[close_] : nullptr;
  }

  /// The withdrawal of that access's exposure, if there was one.
  [[nodiscard]] const Outcome* withdrawal_of(std::size_t at) const {
    const auto found =
        program_[at].is_access() ? program_.withdrawal(program_[at].owner()) : std::nullopt;
    return found ? &history_.steps[*found] : nullptr;
  }

  [[nodiscard]] bool came_too_late(std::size_t at) const {
    const Outcome* const withdrawal = withdrawal_of(at);
    return withdrawal != nullptr && withdrawal->returned < history_.steps[at].called;
  }

  [[nodiscard]] bool was_cut_short(std::size_t at) const {
    const Outcome* const closing = closing_of(at);
    if (closing == nullptr) return false;
    const auto is_late = [&](std::size_t i) {
      return i == nobody || history_.steps[i].returned >= closing->called;
    };
    return is_late(at) || program_[at].remote ||
           (program_[at].is_half() && is_late(relations_.partner[at]));
  }

  /// Within its runtime, and among the steps that may have been open when it was paired.
  [[nodiscard]] bool closed_cycle(std::size_t at) const {
    Time paired = history_.steps[at].called;
    if (const std::size_t other = relations_.partner[at]; other != nobody)
      paired = std::max(paired, history_.steps[other].called);
    Steps open;
    for (std::size_t i = 0; i < program_.size(); ++i)
      open[i] =
          program_[i].runtime == program_[at].runtime && history_.steps[i].known_settled >= paired;
    return !program_[at].remote && relations_.waits_for_itself(at, open);
  }

  [[nodiscard]] bool has_cause(std::size_t at) const {
    const Step& step = program_[at];
    const Outcome& outcome = history_.steps[at];
    if (outcome.cancelled) return errors_[at] == Errc::cancelled;
    if (const std::size_t other = relations_.partner[at];
        other != nobody && explained_[other] && errors_[other] == errors_[at])
      return true;
    switch (errors_[at].value_or(Errc{})) {
      case Errc::timeout:
        return step.timeout && outcome.known_settled >= outcome.called + *step.timeout;
      case Errc::size_mismatch: return sizes_differ(at);
      case Errc::dependency_failed: return reads_from(at, explained_);
      case Errc::invalid_argument: return closed_cycle(at);
      case Errc::shutting_down: return was_cut_short(at);
      case Errc::peer_lost: return step.remote && close_ != nobody && closing_of(at) == nullptr;
      case Errc::not_found:
        return withdrawal_of(at) != nullptr && withdrawal_of(at)->called <= outcome.known_settled;
      default: return false;
    }
  }

  /// Whether a transfer with a peer was stopped from outside, which can happen at any point.
  [[nodiscard]] bool was_stopped(std::size_t at) const {
    return program_[at].remote && failed_[at] && errors_[at] != Errc::size_mismatch &&
           errors_[at] != Errc::dependency_failed;
  }

  [[nodiscard]] bool is_truthful(const Outcome::Report& report, std::size_t at) const {
    const Step& step = program_[at];
    const bool staged = step.staged || (step.is_half() && program_[relations_.partner[at]].staged);
    const bool is_local = report.route == Route::direct || report.route == Route::staged;
    return report.bytes == std::max(step.reads.size(), step.writes.size()) * program_.grain * 4 &&
           report.has_reason && is_local != step.remote &&
           (!staged || report.route == Route::staged);
  }

  std::string fault_of_success(std::size_t at) {
    const Step& step = program_[at];
    if (!step.is_operation()) return {};
    const Outcome& outcome = history_.steps[at];
    const std::size_t other = relations_.partner[at];
    if (outcome.cancelled) return "succeeded after cancel() had returned true";
    if (const Outcome* closing = closing_of(at);
        closing != nullptr && closing->returned < outcome.called)
      return "succeeded on a closed runtime";
    if (reads_from(at, failed_)) return "succeeded on the result of a failure";
    if (came_too_late(at)) return "succeeded after its exposure had been withdrawn";
    if (step.is_half() && other == nobody) return "succeeded without a partner";
    if (sizes_differ(at)) return "succeeded with a partner of another size";
    if (step.is_half() && failed_[other] &&
        (step.kind == Kind::send || !was_stopped(other) || reads_from(other, failed_)))
      return "succeeded although its partner failed";
    if (step.kind >= Kind::copy && relations_.waits_for_itself(at, ~failed_))
      return "succeeded in a cycle";
    if (step.kind == Kind::read && outcome.cells.size() != step.reads.size())
      return "read another size";
    if ((step.is_half() || step.is_access() || step.kind == Kind::copy) && !step.drops_future &&
        !is_truthful(outcome.report, at))
      return "has a false report";
    if (outcome.wait_on_threw) return "succeeded after wait_on() had thrown";
    for (std::size_t i = 0; step.kind == Kind::read && i < step.reads.size(); ++i) {
      const std::optional<Cell> expected = contents(relations_.inputs[at][i]);
      const Cell got = outcome.cells[i];
      if (!expected || got == *expected) continue;
      return fmt::format("read {}..{}{} in cell {}, in place of {}..{}", got.first, got.last,
                         got.torn ? ", torn," : "", step.reads[i], expected->first, expected->last);
    }
    return {};
  }

  static Cell exposed_at_first(std::size_t cell) {
    const auto word = first_exposed_word + static_cast<std::uint32_t>(cell);
    return {word, word};
  }

  /// What the owner has seen of an access. A failed one may yet have landed, unless it never could.
  const char* fault_at_owner(std::size_t at) {
    const Step& step = program_[at];
    const bool has_notified = history_.notified.at(step.owner())[at];
    const bool never_could = reads_from(at, failed_) || came_too_late(at);
    if (has_notified && (never_could || !step.notifies)) return "notified without cause";
    if (step.notifies && !failed_[at] && !has_notified) return "succeeded, and did not notify";
    for (std::size_t i = 0; i < step.exposed.size(); ++i) {
      std::optional<Cell> expected;
      if (step.kind == Kind::get || never_could) {
        expected = exposed_at_first(step.exposed[i]);
      } else if (!failed_[at] || has_notified) {
        expected = contents(relations_.inputs[at][i]);
      }
      if (expected && *expected != history_.exposures.at(step.owner()).at(step.exposed[i]))
        return "left other bytes in the exposure";
    }
    return nullptr;
  }

  /// Nothing where no promise says what it holds.
  std::optional<Cell> contents(const Origin& origin) {
    const auto index = static_cast<std::uint32_t>(origin.index);
    if (origin.writer == nobody) return Cell{index, index};
    const auto [known, is_new] = contents_.try_emplace({origin.writer, origin.index});
    if (is_new) known->second = written(origin.writer, index);
    return known->second;
  }

  std::optional<Cell> written(std::size_t at, std::uint32_t index) {
    const Step& step = program_[at];
    const std::size_t reader = step.is_half() ? relations_.partner[at] : at;
    const bool could_move =
        reader != nobody && !sizes_differ(at) && !reads_from(reader, failed_) && !came_too_late(at);
    if (step.kind == Kind::renew || (was_stopped(at) && could_move)) return std::nullopt;
    if (failed_[at]) return contents(relations_.overwritten[at][index]);
    if (step.kind == Kind::get) return exposed_at_first(step.exposed[index]);
    if (step.kind == Kind::fill) return Cell{step.value, step.value};
    if (step.kind == Kind::write) {
      const std::uint32_t first = step.value + 1000 * index;
      return Cell{first, first + static_cast<std::uint32_t>(program_.grain) - 1};
    }
    if (!could_move) return std::nullopt;  // It is faulted for that.
    const std::optional<Cell> cell = contents(relations_.inputs[reader][index]);
    return cell ? std::optional(Cell{cell->first + step.value, cell->last + step.value}) : cell;
  }

  [[nodiscard]] std::string fault_of_syncs() const {
    std::array<bool, max_places> unseen{};
    for (std::size_t at = 0; at < program_.size(); ++at) {
      if (failed_[at] && program_[at].drops_future && program_[at].run == 0)
        unseen.at(program_[at].place) = true;
    }
    return unseen == history_.sync_failed ? ""
                                          : "sync() did not throw just where a failure was unseen";
  }

  const Program& program_;
  const History& history_;
  const Relations relations_;
  const std::size_t close_ = program_.closing().value_or(nobody);
  std::array<std::optional<Errc>, max_steps> errors_{};
  Steps failed_;
  Steps explained_;
  std::map<std::pair<std::size_t, std::size_t>, std::optional<Cell>> contents_;
};

}  // namespace

Outlook foresee(const Program& program) {
  const bool closes = program.closing().has_value();
  const Steps all = ~Steps();
  Outlook outlook;
  for (const std::vector<std::size_t>& order : orders_of(program)) {
    const Relations relations(program, order);
    std::array<std::size_t, max_steps> own{};
    for (std::size_t at = 0; at < program.size(); ++at) {
      const Step& step = program[at];
      own[at] = step.is_half() ? std::max(at, relations.partner[at]) : at;
      // A cycle across runtimes ends only by timeout, and so does the wait for a peer that has
      // gone.
      if (step.remote && (closes || relations.waits_for_itself(at, all))) own[at] = Outlook::never;
      if (own[at] == Outlook::never && !step.timeout) outlook.stuck.set(at);
    }
    for (std::size_t at = 0; at < program.size(); ++at) {
      const Steps awaited = relations.awaited(at, all).set(at);
      for (std::size_t i = 0; i < program.size(); ++i) {
        if (awaited[i]) outlook.needs[at] = std::max(outlook.needs[at], own[i]);
      }
    }
  }
  return outlook;
}

std::string judge(const Program& program, const History& history) {
  if (history.complaint[0] != '\0') return history.complaint.data();
  std::string faults;
  for (const std::vector<std::size_t>& order : orders_of(program)) {
    const std::string fault = Judge(program, history, order).verdict();
    if (fault.empty()) return {};
    if (faults.find(fault) == std::string::npos)
      faults += (faults.empty() ? "" : "; or if a race went the other way, ") + fault;
  }
  return faults;
}

}  // namespace model
