#include <fcntl.h>

#include <charconv>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "base/descriptor.hpp"
#include "base/failure.hpp"
#include "base/log.hpp"
#include "runtime/perfetto.hpp"
#include "tools/cli/clock_shifts.hpp"
#include "tools/cli/commands.hpp"
#include "tools/cli/output.hpp"
#include "tools/cli/trace_reader.hpp"

namespace peerlane::cli {
namespace {

/// What one runtime has recorded. The packets of an operation follow each other.
struct Recorded {
  std::string file;
  std::string title{};
  std::uint64_t operations = 0;
  std::uint64_t finished = 0;
  std::uint64_t left_out = 0;
  std::array<double, 1 + perfetto::phase_names.size()> nanoseconds{};  ///< By phase.

  // Of the operation that is being read.
  std::int64_t posted = 0;
  std::uint64_t flow_from = 0;
  std::uint64_t phase = 0;
  std::int64_t phase_began = 0;
};

class Survey {
 public:
  void read(const std::string& path) {
    TraceReader reader(path);
    for (TracePacket packet; reader.next(packet);) {
      if (packet.begins_sequence) add(packet.sequence, path);
      take(index_of(packet, path), packet);
    }
    if (reader.is_cut_off())
      log::plain(fmt::format("peerlane: {} is cut off; all before that is used", quote(path)));
  }

  [[nodiscard]] std::size_t index_of(const TracePacket& packet, const std::string& path) const {
    const auto found = indices_.find(packet.sequence);
    if (found == indices_.end())
      raise(Errc::invalid_argument, "{} is damaged: a packet is of no timeline", quote(path));
    return found->second;
  }

  std::vector<Recorded> timelines;
  ClockShifts clocks;

 private:
  void add(std::uint64_t sequence, const std::string& path) {
    if (const auto [first, is_new] = indices_.try_emplace(sequence, timelines.size()); !is_new)
      raise(Errc::invalid_argument, "{} and {} hold the same timeline; give only one of them",
            quote(timelines[first->second].file), quote(path));
    timelines.push_back({path});
  }

  void take(std::size_t index, const TracePacket& packet) {
    using perfetto::Event;
    Recorded& own = timelines[index];
    const auto time = static_cast<std::int64_t>(packet.time);
    const auto note_half = [&](std::uint64_t flow) {
      if ((flow & perfetto::flow_between_peers) != 0) clocks.add(flow, {index, own.posted, time});
    };
    if (packet.is_top_track) {
      own.title = packet.name;
    } else if (packet.type == Event::instant) {
      std::uint64_t count = 0;  // Only the name of a gap begins with a number.
      std::from_chars(packet.name.begin(), packet.name.end(), count);
      own.left_out += count;
    } else if (packet.type == Event::begin && packet.phase == 0) {
      ++own.operations;
      own.posted = time;
      own.flow_from = packet.flow_from;
      own.phase = 0;
    } else if (packet.type == Event::begin) {
      own.phase = packet.phase;
      own.phase_began = time;
      note_half(packet.flow_to);
    } else if (packet.type == Event::end && own.phase != 0) {
      own.nanoseconds[std::exchange(own.phase, 0)] += static_cast<double>(time - own.phase_began);
    } else if (packet.type == Event::end) {
      ++own.finished;
      note_half(own.flow_from);
    }
  }

  boost::unordered_flat_map<std::uint64_t, std::size_t> indices_;  ///< By sequence.
};

void merge(const TraceOptions& options, const Survey& survey,
           const std::vector<std::int64_t>& shifts) {
  const std::string& path = *options.output;
  // A pattern of the shell's after -o would else cost the first of its files.
  if (!Descriptor(::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666))) {
    const std::string reason = std::generic_category().message(errno);
    raise(Errc::invalid_argument, "cannot create {}: {}; name a new file", quote(path), reason);
  }
  const Failure failure = attempt([&] {
    std::ofstream output(path, std::ios::binary);
    for (const std::string& file : options.files) {
      TraceReader reader(file);
      for (TracePacket packet; output && reader.next(packet);) {
        if (packet.time != 0)
          packet.time += static_cast<std::uint64_t>(shifts[survey.index_of(packet, file)]);
        write_packet(output, packet);
      }
    }
    output.close();
    if (!output) raise(Errc::unavailable, "cannot write {}; check the disk's room", quote(path));
  });
  if (!failure) return;
  std::filesystem::remove(path);
  raise(failure);
}

Json summary_of(const Recorded& each, std::int64_t shift) {
  Json phases;
  for (std::size_t phase = 1; const std::string_view name : perfetto::phase_names)
    phases[std::string(name)] = each.nanoseconds[phase++] / 1e9;
  return {{"file", each.file},
          {"runtime", each.title},
          {"operations", each.operations},
          {"unfinished", each.operations - each.finished},
          {"left_out", each.left_out},
          {"clock_shift_s", static_cast<double>(shift) / 1e9},
          {"seconds", phases}};
}

void print_summary(const Json& each) {
  const auto count = [&](const char* key) { return each.at(key).get<std::uint64_t>(); };
  fmt::print("{} in {}: {} operations, {} unfinished{}\n",
             printable(each.at("runtime").get<std::string>()),
             printable(each.at("file").get<std::string>()), count("operations"),
             count("unfinished"),
             count("left_out") > 0 ? fmt::format(", and {} left out", count("left_out")) : "");
  for (const auto& [phase, total] : each.at("seconds").items())
    fmt::print("  {:<36}{:>12.3f} ms\n", phase, total.get<double>() * 1e3);
  if (const double shift = each.at("clock_shift_s"); shift != 0)
    fmt::print("  its clock is shifted by {:+.3f} ms\n", shift * 1e3);
}

}  // namespace

int run_trace(const CommonOptions& common, const TraceOptions& options) {
  Survey survey;
  for (const std::string& file : options.files) survey.read(file);
  const auto [shifts, is_consistent] = survey.clocks.solve(survey.timelines.size());
  if (!is_consistent)
    log::plain("peerlane: the clocks have drifted apart, so some arrows may be missing");
  if (options.output) merge(options, survey, shifts);

  Json all = Json::array();
  for (std::size_t i = 0; i < shifts.size(); ++i)
    all.push_back(summary_of(survey.timelines[i], shifts[i]));
  common.json ? print_json(all) : void(std::ranges::for_each(all, print_summary));
  return 0;
}

}  // namespace peerlane::cli
