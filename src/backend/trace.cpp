#include "backend/trace.hpp"

#if !defined(PEERLANE_HAS_CUDA) || !__has_include(<nvtx3/nvToolsExt.h>)

namespace peerlane::backend {

Trace::Trace() = default;
void Trace::push(const std::string& /*name*/) const noexcept {}
void Trace::pop() const noexcept {}
std::uint64_t Trace::start(const std::string& /*name*/) const noexcept { return 0; }
void Trace::end(std::uint64_t /*range*/) const noexcept {}

}  // namespace peerlane::backend

#else

#include <nvtx3/nvToolsExt.h>

namespace peerlane::backend {
namespace {

nvtxDomainHandle_t handle(void* domain) { return static_cast<nvtxDomainHandle_t>(domain); }

nvtxEventAttributes_t named(const std::string& name) {
  nvtxEventAttributes_t attributes{};
  attributes.version = NVTX_VERSION;
  attributes.size = sizeof attributes;
  attributes.messageType = NVTX_MESSAGE_TYPE_ASCII;
  attributes.message.ascii = name.c_str();
  return attributes;
}

}  // namespace

Trace::Trace() {
  static void* const domain = nvtxDomainCreateA("peerlane");
  domain_ = domain;
}

void Trace::push(const std::string& name) const noexcept {
  const nvtxEventAttributes_t attributes = named(name);
  nvtxDomainRangePushEx(handle(domain_), &attributes);
}

void Trace::pop() const noexcept { nvtxDomainRangePop(handle(domain_)); }

std::uint64_t Trace::start(const std::string& name) const noexcept {
  const nvtxEventAttributes_t attributes = named(name);
  return nvtxDomainRangeStartEx(handle(domain_), &attributes);
}

void Trace::end(std::uint64_t range) const noexcept { nvtxDomainRangeEnd(handle(domain_), range); }

}  // namespace peerlane::backend

#endif
