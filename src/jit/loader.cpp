#include "jit/loader.hpp"

#include <utility>

#include "base/log.hpp"

namespace peerlane::jit {

std::shared_ptr<const backend::Module> Loader::keep(std::unique_ptr<backend::Module> module,
                                                    const ModuleHooks& hooks,
                                                    std::shared_ptr<const void> owner) {
  if (hooks.after_load) module->call(hooks.after_load);
  const backend::Module* const loaded = module.get();
  auto kept =
      std::make_shared<Kept>(Kept{std::move(owner), hooks.before_unload, std::move(module)});
  return {loaded, [this, kept = std::move(kept)](const backend::Module*) mutable {
            const std::lock_guard lock(mutex_);
            dropped_.push_back(std::move(kept));
          }};
}

void Loader::unload_dropped() noexcept {
  std::unique_lock lock(mutex_);
  const auto modules = std::exchange(dropped_, {});
  lock.unlock();
  for (const auto& kept : modules) {
    if (!kept->before_unload) continue;
    attempt([&] {  // Without a context to enter, there is nothing left for the hook to undo.
      kept->module->call([&](void* handle) {
        if (const Failure failure = attempt([&] { kept->before_unload(handle); })) {
          log::error(fmt::format("a before_unload hook threw: {}", failure->what()));
        }
      });
    });
  }
}

}  // namespace peerlane::jit
