#include "jit/program.hpp"

#include <embedded/arguments.hpp>
#include <filesystem>
#include <utility>

#include "base/files.hpp"

namespace peerlane::jit {

namespace {

/// The images of one unit, all from the same files.
class SourceImages {
 public:
  SourceImages(backend::Unit unit, Includes includes, std::vector<std::string> system,
               Compiler& compiler, std::function<void()> on_changed)
      : unit_(std::move(unit)),
        includes_(std::move(includes)),
        system_(std::move(system)),
        compiler_(&compiler),
        on_changed_(std::move(on_changed)) {}

  std::unique_ptr<backend::Module> operator()(backend::Context& context) {
    const std::string& architecture = context.info().architecture;
    if (failures_.contains(architecture)) raise(failures_[architecture]);
    if (!images_.contains(architecture)) {
      const Failure failure = attempt([&] { images_.emplace(architecture, compile(context)); });
      // Another try might read another version of a file.
      if (failure && !includes_.is_complete) failures_[architecture] = failure;
      if (failure) raise(failure);
    }
    return context.load(images_[architecture]);
  }

 private:
  [[nodiscard]] bool has_changed() const {
    return find_includes(unit_, system_).fingerprint != includes_.fingerprint;
  }

  backend::Image compile(backend::Context& context) {
    if (images_.empty() || !has_changed()) {
      backend::Image image = compiler_->compile(unit_, context);
      if (!has_changed()) return image;
      on_changed_();
      if (images_.empty()) return image;
    }
    raise(Errc::compile_failed,
          "a file that {} includes has changed since it was compiled for another device; compile "
          "it again",
          quote(unit_.source.name));
  }

  backend::Unit unit_;
  Includes includes_;
  std::vector<std::string> system_;
  Compiler* compiler_;
  std::function<void()> on_changed_;
  std::map<std::string, backend::Image> images_;  ///< By architecture.
  std::map<std::string, Failure> failures_;
};

}  // namespace

void add_device_header(KernelSource& source) {
  source.headers.try_emplace("peerlane/arguments.cuh", embedded::arguments);
}

Origin Origin::source(backend::Unit unit, Includes includes, std::vector<std::string> system,
                      Compiler& compiler, std::function<void()> on_changed) {
  Origin origin{.entries = unit.entries,
                .load = {},
                .hooks = std::exchange(unit.source.hooks, {}),
                .loads_eagerly = !includes.is_complete};
  origin.load = SourceImages(std::move(unit), std::move(includes), std::move(system), compiler,
                             std::move(on_changed));
  return origin;
}

Origin Origin::image(const KernelImage& image, const std::vector<std::string>& entries) {
  backend::Image ready;
  ready.code = image.code.empty() ? read_file(image.path)
                                  : std::string(reinterpret_cast<const char*>(image.code.data()),
                                                image.code.size());
  for (const std::string& entry : entries) ready.entries.push_back({entry});
  const auto load = [ready = std::move(ready)](backend::Context& context) {
    if (context.is_host())
      raise(Errc::invalid_argument, "a host device cannot run GPU code; compile the source for it");
    return context.load(ready);
  };
  return {entries, load, image.hooks};
}

Origin Origin::native(backend::NativeKernel native, const backend::Context& home,
                      std::shared_ptr<const void> owner) {
  if (native.function == nullptr && native.kernel == nullptr)
    raise(Errc::invalid_argument, "the kernel's handle is null");
  const auto load = [native, &home](backend::Context& context) {
    if (native.function != nullptr && &context != &home) {
      raise(Errc::invalid_argument,
            "a CUfunction runs only in its own context, that of {}; pass a CUkernel",
            home.info().name);
    }
    return context.adopt(native);
  };
  return {{"the application's kernel"}, load, {}, std::move(owner)};
}

const std::shared_ptr<const Loaded>& Program::on(std::size_t device, Loader& loader,
                                                 std::size_t entry) {
  Slot& slot = slots_[device];
  if (slot.ready.load(std::memory_order_acquire)) return slot.kernels[entry];

  const std::lock_guard lock(mutex_);
  if (slot.kernels.empty()) {
    loader.unload_dropped();  // The load waits for running kernels anyway.
    const auto module = loader.keep(origin_.load(loader.context()), origin_.hooks, origin_.owner);
    for (std::size_t i = 0; i < origin_.entries.size(); ++i) {
      slot.kernels.push_back(std::make_shared<const Loaded>(
          Loaded{origin_.entries[i], {module, module->functions[i].get()}}));
    }
    slot.ready.store(true, std::memory_order_release);
  }
  return slot.kernels[entry];
}

std::shared_ptr<Program> Programs::find_or_add(backend::Unit unit, backend::Context& context) {
  check_unit(unit);
  add_device_header(unit.source);
  for (std::string& path : unit.source.include_paths) {
    if (!path.empty()) path = std::filesystem::absolute(path);
  }
  std::vector<std::string> system = context.system_includes();
  // First, so that a client does not learn which forbidden folders exist.
  Includes includes = find_includes(unit, system);
  check_include_paths(unit.source);

  const bool hooked = unit.source.hooks.after_load || unit.source.hooks.before_unload;
  std::optional<Key> key;
  if (auto text = hooked ? std::nullopt : key_of(unit, includes, context))
    key.emplace(unit.client, unit.readable_folders, std::move(*text));
  const auto stop_sharing = [this, key] {
    const std::lock_guard lock(mutex_);
    if (key) live_.erase(*key);
  };
  auto program =
      std::make_shared<Program>(Origin::source(std::move(unit), std::move(includes),
                                               std::move(system), compiler_, stop_sharing),
                                device_count_);
  if (!key) return program;

  const std::lock_guard lock(mutex_);
  if (live_.size() >= sweep_at_) {
    std::erase_if(live_, [](const auto& entry) { return entry.second.expired(); });
    sweep_at_ = 2 * live_.size() + 16;
  }
  std::weak_ptr<Program>& known = live_[*key];
  if (auto shared = known.lock()) return shared;
  known = program;
  return program;
}

}  // namespace peerlane::jit
