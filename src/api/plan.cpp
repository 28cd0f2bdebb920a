#include <peerlane/plan.hpp>

#include <boost/unordered/unordered_flat_map.hpp>
#include <tuple>

#include "api/handles.hpp"

namespace peerlane {
namespace {

using detail::Call;
using detail::Handles;
using detail::HeldView;
using detail::Recording;

/// The views that a run takes in place of recorded ones. `Now` is how a call holds one.
template <class Now>
class Replacements {
 public:
  /// `holder` is the memory or the exposure.
  void add(std::uint64_t holder, const Selection& recorded, Now now) {
    if (!entries_.try_emplace(key_of(holder, recorded), Entry{std::move(now)}).second)
      raise(Errc::invalid_argument,
            "two of the recorded views to replace are the same; record each with bytes of its own");
  }

  /// Null unless the view is replaced.
  const Now* find(std::uint64_t holder, const Selection& recorded) {
    const auto found = entries_.find(key_of(holder, recorded));
    if (found == entries_.end()) return nullptr;
    found->second.is_used = true;
    return &found->second.now;
  }

  void check_all_used() const {
    for (const auto& [key, entry] : entries_) {
      if (!entry.is_used)
        raise(Errc::invalid_argument,
              "no call of the plan has a view to replace; give the very view that was recorded");
    }
  }

 private:
  using Key = std::tuple<std::uint64_t, const Pattern*, Address, Address>;
  struct Entry {
    Now now;
    bool is_used = false;
  };

  static Key key_of(std::uint64_t holder, const Selection& view) {
    return {holder, view.pattern.get(), view.range.begin, view.range.end};
  }

  boost::unordered_flat_map<Key, Entry> entries_;
};

void check_same_size(std::uint64_t recorded, std::uint64_t now) {
  if (recorded != now)
    raise(Errc::invalid_argument,
          "a view of {} bytes cannot replace one of {}; record a plan for each size", now,
          recorded);
}

/// Its `index`-th view becomes `now`.
void replace_view(Call& call, std::size_t index, const HeldView& now) {
  HeldView& view = call.views[index];
  const auto* const launch = std::get_if<Call::Launch>(&call.kind);
  if (launch != nullptr && index < launch->arguments->operands.size()) {
    const detail::Operand& operand = launch->arguments->operands[index];
    if (operand.tensor != nullptr || (!view.layout && view.extent == operand.passed))
      raise(Errc::invalid_argument,
            "a kernel gets the address of a view to replace; pass its parent, as in(parent, view)");
    detail::check_within(now.view(), operand.passed);
  } else {
    view.memory = now.memory;
  }
  // Else the run would throw only when it comes to this call, with some turns taken.
  if (call.writes(index) && now.layout && view.manifest.tied_bytes() == 0 &&
      now.layout->footprint(now.memory->service->piece_limit()).named_twice)
    raise(Errc::invalid_argument, "the new destination names a byte twice; give distinct indices");
  view.extent = now.extent;
  view.layout = now.layout;
}

std::vector<std::pair<std::size_t, Call>> changes_of(const detail::Planned& plan,
                                                     const RunOptions& options) {
  if (options.views.empty() && options.remotes.empty()) return {};
  Replacements<HeldView> views;
  for (const auto& [recorded, now] : options.views) {
    const detail::View old = Handles::view(recorded, *plan.service);
    check_same_size(recorded.size(), Handles::view(now, recorded.device()).extent.size());
    views.add(old.memory->device, old.selection(), Handles::held(now));
  }
  Replacements<Remote> remotes;
  for (const auto& [recorded, now] : options.remotes) {
    const detail::RemoteView old = Handles::view(recorded);
    if (Handles::view(now).exposed->id != old.exposed->id)
      raise(Errc::invalid_argument,
            "a Remote cannot replace one of another exposure; record the plan again");
    check_same_size(recorded.size(), now.size());
    remotes.add(old.exposed->id, old.bytes, now);
  }

  std::vector<std::pair<std::size_t, Call>> changes;
  for (std::size_t index = 0; index < plan.calls.size(); ++index) {
    const Call& call = plan.calls[index];
    const auto changed = [&]() -> Call& {
      if (changes.empty() || changes.back().first != index) changes.emplace_back(index, call);
      return changes.back().second;
    };
    detail::for_call(index, call, [&] {
      for (std::size_t i = 0; i < call.views.size(); ++i) {
        const HeldView& view = call.views[i];
        if (const HeldView* const now =
                view.memory ? views.find(view.memory->device, view.view().selection()) : nullptr)
          replace_view(changed(), i, *now);
      }
      const auto* const access = std::get_if<Call::Access>(&call.kind);
      if (const Remote* const now =
              access != nullptr ? remotes.find(access->remote.exposed->id, access->remote.bytes)
                                : nullptr) {
        if (access->side == Side::send) Handles::check_destination(*now);
        std::get<Call::Access>(changed().kind).remote = Handles::view(*now);
      }
    });
  }
  views.check_all_used();
  remotes.check_all_used();
  return changes;
}

void record_run(Recording& recording, const detail::Planned& plan,
                const detail::RunRequest& request) {
  const std::size_t first = recording.calls.size();
  recording.calls.insert(recording.calls.end(), plan.calls.begin(), plan.calls.end());
  const auto added = std::span(recording.calls).subspan(first);
  for (const auto& [index, call] : request.changes) added[index] = call;
  for (Call& call : added) call.options.stream = request.stream_for(call.options.stream);
}

}  // namespace

Plan Runtime::record(const std::function<void()>& post) const {
  return Handles::plan(*this, Handles::record(*this, post));
}

std::vector<Call> Handles::record(const Runtime& runtime, const std::function<void()>& post) {
  std::optional<Recording> recording;
  named("record", [&] {
    if (!post) raise(Errc::invalid_argument, "the function is empty; give one");
    recording.emplace(service(runtime));
  });
  post();
  return std::move(recording->calls);
}

Plan Handles::plan(const Runtime& runtime, std::vector<Call> calls) {
  return named("record", [&] {
    Plan plan;
    plan.planned_ = service(runtime).plan(std::move(calls));
    return plan;
  });
}

Run Plan::run(const RunOptions& options) const { return Handles::run(*this, options, {}, nullptr); }

Run Handles::run(const Plan& plan, const RunOptions& options, RunRequest request, Tenant* tenant) {
  return named("run", [&] {
    const Service& service = usable(plan.planned_ ? plan.planned_->service : no_service, "Plan");
    Planned& planned = *plan.planned_;
    request.stream = options.stream;
    if (request.changes.empty()) request.changes = changes_of(planned, options);
    if (Recording* const recording = Recording::of(service))
      return record_run(*recording, planned, request), Run();
    return future<Run>(planned.service, planned.run(request, tenant));
  });
}

}  // namespace peerlane
