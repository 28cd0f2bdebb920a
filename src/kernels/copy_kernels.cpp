#include "kernels/copy_kernels.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include "embedded/copy.hpp"

namespace peerlane::kernels {
namespace {

enum Entry : std::size_t {
  signalled,
  vectors,
  few,
  many,
  any_order,
  short_order,
  replayed,
  by_pieces,
  gather_bytes
};

constexpr std::size_t few_copies = 16;
constexpr std::uint64_t words_per_thread = 4;

std::uint32_t blocks_for(std::uint64_t words, std::uint64_t threads, std::uint64_t max) {
  return static_cast<std::uint32_t>(std::min((words - 1) / (threads * words_per_thread) + 1, max));
}

template <class Arguments>
std::span<const std::byte> bytes_of(const Arguments& arguments) {
  return std::as_bytes(std::span(&arguments, 1));
}

}  // namespace

backend::Unit CopyKernels::unit() {
  return {
      {.source = std::string(embedded::copy).append(embedded::step).append(embedded::replay),
       .name = "copy.cu"},
      {"copy_and_signal", "copy_aligned", fmt::format("copy_each<{}>", few_copies),
       fmt::format("copy_each<{}>", max_copies), "step", "short_step", "replay", "gather_by_pieces",
       "gather<char>", "gather<short>", "gather<unsigned>", "gather<U64>", "gather<uint4>"}};
}

CopyKernels::CopyKernels(backend::Context& context, const backend::Image& image,
                         std::uint64_t max_blocks)
    : module_(context.load(image)),
      rationed_(max_blocks < context.info().multiprocessors),
      max_blocks_(rationed_ ? max_blocks : context.info().max_grid.x),
      max_step_blocks_(static_cast<std::uint32_t>(
          rationed_ ? max_blocks : 2 * std::uint64_t{context.info().multiprocessors})) {}

void CopyKernels::step(backend::Stream& stream, const StepArguments& arguments,
                       std::uint32_t blocks) const {
  stream.launch({module_->functions[any_order].get(),
                 {{blocks, 1, 1}, {StepOrder::threads, 1, 1}},
                 bytes_of(arguments)});
}

void CopyKernels::short_step(backend::Stream& stream, const StepOrder::Short& copy) const {
  const std::uint32_t block = copy.bytes <= 16 << 10 ? 256 : StepOrder::threads;
  stream.launch({module_->functions[short_order].get(),
                 {{1, 1, 1}, {block, 1, 1}},
                 bytes_of(copy.arguments)});
}

// Reads of one word across the bus take turns, at a microsecond each. So a copy of many blocks gets
// what it needs from a launch before it.
void CopyKernels::replay(backend::Stream& stream, ReplayArguments arguments) const {
  using Part = ReplayArguments;
  const auto launch = [&](std::uint32_t parts, std::uint32_t blocks, std::uint32_t block) {
    arguments.parts = parts;
    stream.launch(
        {module_->functions[replayed].get(), {{blocks, 1, 1}, {block, 1, 1}}, bytes_of(arguments)});
  };
  const std::uint64_t words = arguments.bytes / arguments.word;
  if (words <= 2 * words_per_thread * Part::threads)
    return launch(Part::begins | Part::copies | Part::ends, 1, Part::threads);
  launch(Part::begins, 1, 3 * 32);
  launch(Part::copies, blocks_for(words, Part::threads, max_blocks_), Part::threads);
  launch(Part::ends, 1, 1);
}

void CopyKernels::copy_and_signal(backend::Stream& stream, Copy copy, Signal signal) const {
  const struct {
    Copy copy;
    Signal signal;
  } arguments{copy, signal};
  const std::uint32_t block = copy.bytes <= 16 << 10 ? 256 : 1024;
  stream.launch(
      {module_->functions[signalled].get(), {{1, 1, 1}, {block, 1, 1}}, bytes_of(arguments)});
}

void CopyKernels::copy_each(backend::Stream& stream, std::span<const Copy> copies) const {
  constexpr std::uint64_t max_by_vectors = 64 << 10;
  if (const Copy& one = copies.front(); copies.size() == 1 && !rationed_ &&
                                        one.bytes <= max_by_vectors &&
                                        (one.to | one.from | one.bytes) % 16 == 0) {
    const Copy counted{one.to, one.from, one.bytes / 16};
    const auto blocks = static_cast<std::uint32_t>((counted.bytes - 1) / threads() + 1);
    return stream.launch({module_->functions[vectors].get(),
                          {{blocks, 1, 1}, {threads(), 1, 1}},
                          bytes_of(counted)});
  }
  struct {
    std::uint64_t count;
    std::array<Copy, max_copies> items;
  } arguments{copies.size(), {}};
  std::copy(copies.begin(), copies.end(), arguments.items.begin());
  std::uint64_t longest = 0;
  for (const Copy& copy : copies) longest = std::max(longest, copy.bytes);

  const auto across =
      static_cast<std::uint32_t>(std::min<std::uint64_t>(copies.size(), max_blocks_));
  const std::uint32_t along = blocks_for((longest + 15) / 16, threads(),
                                         std::min<std::uint64_t>(max_blocks_ / across, 256));
  const bool is_few = copies.size() <= few_copies;
  stream.launch({module_->functions[is_few ? few : many].get(),
                 {{across, along, 1}, {threads(), 1, 1}},
                 bytes_of(arguments).first(sizeof arguments.count +
                                           (is_few ? few_copies : max_copies) * sizeof(Copy))});
}

void CopyKernels::gather(backend::Stream& stream, Operand to, Operand from) const {
  const unsigned word = std::min(word_of(to.bytes), word_of(from.bytes));
  const GatherArguments arguments{Side(to), Side(from), to.bytes.size()};
  if (word < 16 || rationed_ || !(to.is_across_bus || from.is_across_bus))
    return gather(stream, arguments, word);
  const std::uint32_t blocks = blocks_for(arguments.bytes / word, StepOrder::threads, max_blocks_);
  stream.launch({module_->functions[by_pieces].get(),
                 {{blocks, 1, 1}, {StepOrder::threads, 1, 1}},
                 bytes_of(arguments)});
}

void CopyKernels::fill(backend::Stream& stream, Operand to, std::uint64_t pattern) const {
  gather(stream, {Side(to), Side(pattern), to.bytes.size()}, word_of(to.bytes));
}

void CopyKernels::gather(backend::Stream& stream, const GatherArguments& arguments,
                         unsigned word) const {
  stream.launch(
      {module_->functions[gather_bytes + static_cast<unsigned>(std::countr_zero(word))].get(),
       {{blocks_for(arguments.bytes / word, threads(), max_blocks_), 1, 1}, {threads(), 1, 1}},
       bytes_of(arguments)});
}

}  // namespace peerlane::kernels
