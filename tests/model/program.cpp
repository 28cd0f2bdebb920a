#include "tests/model/program.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace model {
namespace {

std::string describe(const View& view) {
  constexpr std::array forms{"slice", "alias", "strided", "blocks", "concat", "ranges"};
  return fmt::format("{}[{}]", forms.at(static_cast<std::size_t>(view.form)), fmt::join(view, " "));
}

std::string describe(const Step& step) {
  constexpr std::array kinds{"write",  "fill",    "add",   "assign", "copy",    "read",
                             "send",   "receive", "get",   "put",    "clear",   "renew",
                             "cancel", "wait",    "pause", "close",  "withdraw"};
  std::string text = fmt::format("#{} runtime {} thread {}: {}", step.label, step.runtime,
                                 step.thread, kinds.at(static_cast<std::size_t>(step.kind)));
  if (step.is_half()) text += fmt::format(" id {}", step.id);
  if (step.kind == Step::Kind::cancel || step.kind == Step::Kind::wait)
    text += fmt::format(" #{}", step.target);
  if (step.reads.size() > 0) text += " from " + describe(step.reads);
  if (step.writes.size() > 0) text += " to " + describe(step.writes);
  if (step.exposed.size() > 0) text += ", exposed " + describe(step.exposed);
  if (step.value != 0) text += fmt::format(" value {}", step.value);
  if (step.timeout) text += fmt::format(" within {} us", step.timeout->count());
  for (const auto& [is_set, word] :
       {std::pair{step.remote, ", remote"}, std::pair{step.staged, ", staged"},
        std::pair{step.on_stream, ", on a stream"}, std::pair{step.drops_future, ", dropped"},
        std::pair{step.notifies, ", notifying"}, std::pair{step.races, ", racing"},
        std::pair{step.run != 0, ", in a run"}}) {
    if (is_set) text += word;
  }
  return text;
}

std::optional<std::size_t> position_in(const Program& program, auto is_it) {
  const Step* const found = std::find_if(program.begin(), program.end(), is_it);
  return found != program.end() ? std::optional<std::size_t>(found - program.begin())
                                : std::nullopt;
}

}  // namespace

std::optional<std::size_t> Program::find(std::size_t label) const {
  return position_in(*this, [&](const Step& step) { return step.label == label; });
}

std::optional<std::size_t> Program::closing() const {
  return position_in(*this, [](const Step& step) { return step.kind == Step::Kind::close; });
}

std::optional<std::size_t> Program::withdrawal(std::size_t runtime) const {
  return position_in(*this, [&](const Step& step) {
    return step.kind == Step::Kind::withdraw && step.runtime == runtime;
  });
}

bool Program::has_exposures() const {
  return std::any_of(begin(), end(), [](const Step& step) { return step.is_access(); });
}

bool Program::races(std::size_t position) const {
  return position > 0 && position < size() && items[position].races &&
         items[position - 1].label + 1 == items[position].label;
}

namespace {

// A half in a run has no future of its own, by which to cancel it.
bool has_partners_of_runs(const Program& program) {
  std::array<int, ids> leads{};
  for (const Step& step : program) {
    if (step.is_half() && step.id >= first_plan_id)
      leads.at(step.id) += step.kind == Step::Kind::send ? 1 : -1;
  }
  return leads == std::array<int, ids>{};
}

}  // namespace

Program shorten(Program program, const std::function<bool(const Program&)>& fails) {
  for (std::size_t cut = program.size() / 2; cut > 0;) {
    const std::size_t before = program.size();
    for (std::size_t first = 0; first < program.size();) {
      Program shorter = program;
      shorter.count = first;
      for (std::size_t i = first + cut; i < program.size(); ++i) shorter.add(program[i]);
      if (has_partners_of_runs(shorter) && fails(shorter)) {
        program = shorter;
      } else {
        first += cut;
      }
    }
    if (cut > 1 || program.size() == before) cut /= 2;
  }
  return program;
}

Text text_of(std::string_view words) {
  Text text{};
  words.copy(text.data(), text.size() - 1);
  return text;
}

void History::merge(const History& other, const Program& program, std::size_t runtime) {
  for (std::size_t i = 0; i < program.size(); ++i) {
    if (program[i].runtime == runtime) steps[i] = other.steps[i];
  }
  for (std::size_t i = 0; i < program.places.size(); ++i) {
    if (program.places[i].runtime == runtime) sync_failed[i] = other.sync_failed[i];
  }
  exposures.at(runtime) = other.exposures.at(runtime);
  notified.at(runtime) = other.notified.at(runtime);
  if (complaint[0] == '\0') complaint = other.complaint;
}

std::string describe(const Program& program, const History& history) {
  std::string text = fmt::format("seed {}, cells of {} words\n", program.seed, program.grain);
  for (std::size_t first = 0; const Program::Place& place : program.places) {
    text += fmt::format("cells from {} are on device {} of runtime {}{}\n", first, place.device,
                        place.runtime, place.has_pinned ? "; the last 16 are pinned" : "");
    first += cells_per_place;
  }
  for (std::size_t i = 0; i < program.size(); ++i) {
    const Outcome& outcome = history.steps[i];
    text += describe(program[i]) + (outcome.cancelled ? " -> cancelled in time" : "");
    if (outcome.error)
      text += fmt::format(" -> {}: {}", to_string(*outcome.error), outcome.message.data());
    text += '\n';
  }
  return text;
}

}  // namespace model
