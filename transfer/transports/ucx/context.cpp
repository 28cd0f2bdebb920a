#include "transfer/transports/ucx/context.hpp"

#include <fmt/ranges.h>

#include "backend/open.hpp"
#include "base/environment.hpp"
#include "base/log.hpp"

namespace peerlane::transfer {

UcxContext::UcxContext(const RuntimeOptions& options, std::span<const device::Site> sites,
                       Staging& memory)
    : staging(memory), obstacle_(RouteReason::no_adapter) {
  if (options.name.empty()) return;
  const std::vector<RdmaAdapter> adapters = usable_adapters(topology_);
  const std::string told = environment("PEERLANE_RDMA");
  const std::string transports = environment("PEERLANE_UCX_TLS");
  has_adapter_ = told.empty() ? !adapters.empty() : told != "0";
  if (options.tls) {
    obstacle_ = RouteReason::ucx_with_tls;
  } else if (!net::Fabric::is_built()) {
    obstacle_ = RouteReason::ucx_not_built;
  } else if (has_adapter_ || !transports.empty()) {
    cause_ = attempt([&] {
      find_gpus(sites, transports.empty() ? adapters : std::span<const RdmaAdapter>());
      start(options, transports);
    });
  }
}

void UcxContext::find_gpus(std::span<const device::Site> sites,
                           std::span<const RdmaAdapter> adapters) {
  const std::string wanted = environment("PEERLANE_UCX_STAGING");
  for (const device::Site& site : sites) {
    backend::Context& context = *site.context;
    if (context.is_host() || std::ranges::count(gpus_, site.context, &Gpu::context) > 0) continue;
    const std::string address = backend::pci_address(context.info().uuid);
    Gpu& gpu =
        gpus_.emplace_back(Gpu{site.context, nearest_adapters(topology_, adapters, address)});
    const PciDistance distance = gpu.nearest.distance;
    if (wanted == "pinned") {
      gpu.lack = "PEERLANE_UCX_STAGING is pinned";
    } else if (wanted != "device" &&
               (distance == PciDistance::node || distance == PciDistance::sys)) {
      gpu.lack = fmt::format("its nearest adapter is behind another host bridge ({})",
                             to_string(distance));
    } else if (const Failure refusal = attempt([&] {
                 if (context.rdma_writes() == backend::RdmaWrites::unsupported)
                   gpu.lack = "its driver offers none";
               })) {
      gpu.lack = refusal->what();
    }
  }
}

void UcxContext::start(const RuntimeOptions& options, const std::string& transports) {
  obstacle_ = RouteReason::ucx_not_loaded;
  net::Fabric::load();
  obstacle_ = RouteReason::ucx_not_started;
  std::set<std::string> ports;
  for (const Gpu& gpu : gpus_) ports.insert(gpu.nearest.ports.begin(), gpu.nearest.ports.end());
  fabric_ = net::Fabric::start(
      {transports, fmt::format("{}", fmt::join(ports, ",")),
       std::ranges::any_of(gpus_, [](const Gpu& gpu) { return gpu.lack.empty(); })});
  words_.resize(Probe::bytes / 8);
  for (std::uint64_t index = 0; std::uint64_t & word : words_) word = Probe::word(index++);
  const Address first = address_of(words_.data());
  probe_ = fabric_->register_host({first, first + Probe::bytes});
  log::info(fmt::format("UCX {} uses {}", fabric_->found().version, fabric_->found().transports));
  check_gpus(options.limits.staging_bytes);
  regions_.emplace(*fabric_, gpu_directs_, staging);
  obstacle_.reset();
}

void UcxContext::check_gpus(std::uint64_t stage_bytes) {
  for (Gpu& gpu : gpus_) {
    if (gpu.lack.empty() && !fabric_->found().takes_gpu_memory)
      gpu.lack = fmt::format("that needs UCX 1.16 or later, built with CUDA, and this is {}",
                             fabric_->found().version);
    const Failure refusal = gpu.lack.empty() ? attempt([&] {
      gpu_directs_.try_emplace(gpu.context.get(), gpu.context, *fabric_, stage_bytes);
    })
                                             : nullptr;
    if (refusal) gpu.lack = refusal->what();
    std::string news = gpu.context->info().name + " has ";
    news += gpu.lack.empty() ? "GPUDirect RDMA" : "no GPUDirect RDMA: " + gpu.lack;
    if (!gpu.nearest.ports.empty())
      news += fmt::format("; nearest to it: {} ({})", fmt::join(gpu.nearest.ports, ", "),
                          to_string(gpu.nearest.distance));
    log::info(news);
  }
}

std::uint64_t UcxContext::features() const noexcept {
  return obstacle_ ? 0 : Frame::ucx | (has_adapter_ ? Frame::rdma : std::uint64_t{0});
}

void UcxContext::log_obstacle() {
  if (!cause_) return;
  warn_once(obstacle_ == RouteReason::ucx_not_loaded
                ? cause_->what()
                : fmt::format("UCX cannot use RDMA: {}; check that `ucx_info -d` lists rc_verbs or "
                              "rc_mlx5, which NVIDIA's libucx wheel lacks",
                              cause_->what()));
}

const GpuDirect* UcxContext::gpu_direct(const backend::Context& device) {
  if (const auto found = gpu_directs_.find(&device); found != gpu_directs_.end())
    return &found->second;
  for (const Gpu& gpu : gpus_) {
    if (gpu.context.get() == &device && has_adapter_)
      warn_once(
          fmt::format("{} has no GPUDirect RDMA, so its transfers go through pinned memory: {}",
                      device.info().name, gpu.lack));
  }
  return nullptr;
}

void UcxContext::warn_once(const std::string& text) {
  if (const std::lock_guard lock(mutex_); !warnings_.insert(text).second) return;
  log::warning(text);
}

void UcxContext::trim() {
  if (regions_) regions_->trim();
}

void UcxContext::stop() {
  if (fabric_) fabric_->stop();
}

}  // namespace peerlane::transfer
