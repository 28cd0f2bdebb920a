#include "base/shared_library.hpp"

#include <dlfcn.h>

#include "base/failure.hpp"

namespace peerlane {

SharedLibrary::SharedLibrary(const std::string& path)
    : path_(path), handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (handle_ == nullptr) raise(Errc::unavailable, "{}", dlerror());
}

SharedLibrary::~SharedLibrary() {
  if (!pinned_) dlclose(handle_);
}

void* SharedLibrary::find(const char* name) const {
  void* const address = dlsym(handle_, name);
  if (address == nullptr) raise(Errc::unavailable, "{} has no symbol {}", path_, name);
  return address;
}

}  // namespace peerlane
