// The ways to a `Kernel`.
#include <peerlane/device.hpp>

#include "api/handles.hpp"

namespace peerlane {
namespace {

using detail::Handles;
using detail::named;
using detail::usable;

void check_entries(const std::string& entry, const std::vector<std::string>& entries) {
  if (!entry.empty() || entries.empty())
    raise(Errc::invalid_argument, "name the kernels in `.entry` or in the list, and in only one");
}

void check_image(const KernelImage& image) {
  if (image.path.empty() == image.code.empty())
    raise(Errc::invalid_argument, "give exactly one of `.path` and `.code`");
}

}  // namespace

Kernel Device::compile(const KernelSource& source) const {
  return named("compile", [&] {
    return Handles::kernels(usable(service_, "Device").compile(index_, source, {source.entry}),
                            1)[0];
  });
}

std::vector<Kernel> Device::compile(const KernelSource& source,
                                    const std::vector<std::string>& entries) const {
  return named("compile", [&] {
    check_entries(source.entry, entries);
    return Handles::kernels(usable(service_, "Device").compile(index_, source, entries),
                            entries.size());
  });
}

Kernel Device::load(const KernelImage& image) const {
  return named("load", [&] {
    check_image(image);
    return Handles::kernels(usable(service_, "Device").load(index_, image, {image.entry}), 1)[0];
  });
}

std::vector<Kernel> Device::load(const KernelImage& image,
                                 const std::vector<std::string>& entries) const {
  return named("load", [&] {
    check_entries(image.entry, entries);
    check_image(image);
    return Handles::kernels(usable(service_, "Device").load(index_, image, entries),
                            entries.size());
  });
}

Kernel Device::adopt(CUkern_st* kernel, std::shared_ptr<const void> owner) const {
  return named("adopt", [&] {
    return Handles::kernels(
        usable(service_, "Device").adopt(index_, nullptr, kernel, std::move(owner)), 1)[0];
  });
}

Kernel Device::adopt(CUfunc_st* function, std::shared_ptr<const void> owner) const {
  return named("adopt", [&] {
    return Handles::kernels(
        usable(service_, "Device").adopt(index_, function, nullptr, std::move(owner)), 1)[0];
  });
}

}  // namespace peerlane
