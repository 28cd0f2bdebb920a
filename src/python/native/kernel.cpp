// Compiling, loading and adopting kernels.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/variant.h>

#include "base/extent.hpp"
#include "python/native/foreign.hpp"
#include "python/native/future.hpp"

namespace peerlane::python {
namespace {

using Entries = std::variant<std::string, std::vector<std::string>>;
using Texts = std::map<std::string, std::string>;
using Hook = std::optional<nb::callable>;

std::function<void(void*)> hook_from(const Hook& hook) {
  if (!hook) return {};
  return [function = owner_of(*hook)](void* module) {
    with_gil([&] {
      try {
        call_python(object_of(function), nb::make_tuple(address_of(module)));
      } catch (const nb::python_error& error) {
        if (defer_interruption(error)) raise(Errc::cancelled, "a module's hook was interrupted");
        raise(Errc::compile_failed, "a module's hook raised:\n{}", error.what());
      }
    });
  };
}

/// One kernel for a name, and a list for a list. `make(names)` runs without the GIL.
template <class Make>
nb::object kernels_for(const Place& place, const Entries& entries, const ModuleHooks& hooks,
                       Make make) {
  begin_call(place);
  const auto* const one = std::get_if<std::string>(&entries);
  const auto names = one != nullptr ? std::vector{*one} : std::get<1>(entries);
  const auto module = std::make_shared<Module>(unlocked([&] { return make(names); }));
  if (hooks.before_unload) {
    std::erase_if(place.hooked_modules, [](const auto& other) { return other.expired(); });
    place.hooked_modules.push_back(module);
  }
  nb::list kernels;
  for (std::size_t i = 0; i < names.size(); ++i) kernels.append(PyKernel{module, i, names[i]});
  return one != nullptr ? nb::object(kernels[0]) : nb::object(kernels);
}

nb::object compile_source(const PyDevice& self, std::string text, const Entries& entries,
                          std::string name, const std::optional<Texts>& defines,
                          const std::optional<Texts>& headers,
                          const std::vector<std::filesystem::path>& include_paths, bool fast_math,
                          bool line_info, std::string target, const Hook& after_load,
                          const Hook& before_unload, bool checked) {
  const KernelSource source{.source = std::move(text),
                            .name = std::move(name),
                            .defines = defines.value_or(Texts{}),
                            .headers = headers.value_or(Texts{}),
                            .include_paths = {include_paths.begin(), include_paths.end()},
                            .fast_math = fast_math,
                            .line_info = line_info,
                            .target = std::move(target),
                            .hooks = {hook_from(after_load), hook_from(before_unload)},
                            .checked = checked};
  return kernels_for(*self.place, entries, source.hooks,
                     [&](const auto& names) { return self.place->device.compile(source, names); });
}

nb::object load_image(const PyDevice& self, nb::handle path_or_code, const Entries& entries,
                      const Hook& after_load, const Hook& before_unload) {
  KernelImage image{.hooks = {hook_from(after_load), hook_from(before_unload)}};
  std::optional<HostBytes> code;
  if (nb::isinstance<nb::str>(path_or_code) || nb::hasattr(path_or_code, "__fspath__")) {
    image.path = nb::cast<std::filesystem::path>(path_or_code);
  } else {
    image.code = code.emplace(path_or_code, Use::read).bytes;
  }
  return kernels_for(*self.place, entries, image.hooks,
                     [&](const auto& names) { return self.place->device.load(image, names); });
}

nb::object adopt_kernel(const PyDevice& self, Address kernel, Address function, nb::handle owner) {
  if ((kernel == 0) == (function == 0))
    raise(Errc::invalid_argument, "adopt: give either `kernel` or `function`, as a handle");
  const Device& device = self.place->device;
  const auto kept = owner_of(owner);
  return kernels_for(*self.place, fmt::format("{:#x}", kernel | function), {}, [&](const auto&) {
    return Module{kernel != 0 ? device.adopt(static_cast<CUkern_st*>(pointer_to(kernel)), kept)
                              : device.adopt(static_cast<CUfunc_st*>(pointer_to(function)), kept)};
  });
}

}  // namespace

void bind_kernel(nb::module_& module, nb::class_<PyDevice>& device) {
  nb::class_<PyKernel>(module, "Kernel", nb::is_final()).def("__repr__", [](const PyKernel& self) {
    return fmt::format("<peerlane.Kernel {}>", self.entry);
  });
  const auto after_load = "after_load"_a = nb::none();
  const auto before_unload = "before_unload"_a = nb::none();
  device
      .def("compile", compile_source, "source"_a, "entry"_a, nb::kw_only(),
           "name"_a = KernelSource{}.name, "defines"_a = nb::none(), "headers"_a = nb::none(),
           "include_paths"_a = nb::tuple(), "fast_math"_a = false, "line_info"_a = false,
           "target"_a = "", after_load, before_unload, "checked"_a = false)
      .def("load", load_image, "path_or_code"_a, "entry"_a, nb::kw_only(), after_load,
           before_unload)
      .def("adopt", adopt_kernel, nb::kw_only(), "kernel"_a = 0, "function"_a = 0,
           "owner"_a = nb::none());
}

}  // namespace peerlane::python
