#include "jit/program.hpp"

#include <algorithm>
#include <cctype>
#include <utility>

namespace peerlane::jit {
namespace {

/// The entry is pasted into generated code, so it may hold only what a template's name needs.
bool is_name(std::string_view entry) {
  const auto allowed = [](char letter) {
    return std::isalnum(static_cast<unsigned char>(letter)) != 0 ||
           std::string_view("_:<>, *-").find(letter) != std::string_view::npos;
  };
  return entry.find_first_not_of(' ') != std::string_view::npos &&
         std::all_of(entry.begin(), entry.end(), allowed);
}

}  // namespace

Program::Program(KernelSource source, std::size_t device_count)
    : source_(std::move(source)), slots_(device_count) {
  if (!is_name(source_.entry)) {
    raise(Errc::invalid_argument,
          "the entry {} is not a function's name; give one like `scale` or `ops::scale<float>`",
          quote(source_.entry));
  }
  if (const auto at = source_.source.find('\0'); at != std::string::npos) {
    raise(Errc::invalid_argument, "{} has a zero byte at offset {}; pass the source as UTF-8 text",
          quote(source_.name), at);
  }
}

const std::shared_ptr<const Loaded>& Program::on(std::size_t device, Loader& loader) {
  Slot& slot = slots_[device];
  if (slot.ready.load(std::memory_order_acquire)) return slot.loaded;

  const std::lock_guard lock(mutex_);
  if (!slot.loaded) {
    const std::string& architecture = loader.context().info().architecture;
    auto image = images_.find(architecture);
    if (image == images_.end()) {
      image = images_.emplace(architecture, loader.context().compile(source_)).first;
    }
    slot.loaded = std::make_shared<const Loaded>(Loaded{source_.entry, loader.load(image->second)});
    slot.ready.store(true, std::memory_order_release);
  }
  return slot.loaded;
}

}  // namespace peerlane::jit
