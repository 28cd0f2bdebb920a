#include "net/ucp_context.hpp"

#include <cstdio>
#include <iterator>
#include <optional>
#include <sstream>

#include "base/environment.hpp"

namespace peerlane::net {
namespace {

/// Before this version, a read ignores the registration that it is given and makes its own, as of
/// host memory.
bool uses_given_registration() { return ucp().minor_version >= 16; }

void configure(ucp_config_t* config, const Fabric::Setup& setup) {
  const auto set = [&](const char* name, const std::string& value) {
    check_ucx(ucp().ucp_config_modify(config, name, value.c_str()), name);
  };
  // `srd` is Amazon's EFA. `cuda_copy` moves nothing here: it is how UCX knows GPU memory.
  const bool is_rdma = setup.transports.empty();
  set("TLS", (is_rdma ? "rc,srd" : setup.transports) +
                 (setup.wants_gpu_memory && uses_given_registration() ? ",cuda_copy" : ""));
  if (!setup.adapters.empty() && environment("UCX_NET_DEVICES").empty())
    set("NET_DEVICES", setup.adapters);
  set("WARN_INVALID_CONFIG", "n");
  set("PROTO_ENABLE", uses_given_registration() ? "y" : "n");
  set("RCACHE_ENABLE", "n");
  set("KEEPALIVE_INTERVAL", "inf");  // It would take a peer that is paused for dead.
  if (!is_rdma) return;
  if (ucp().minor_version >= 21) set("PROTO_EMULATION_ENABLE", "n");
  // A UCX without the module for RDMA refuses these names, and says so better when it starts.
  const auto suggest = [&](const char* name, const char* value) {
    ucp().ucp_config_modify(config, name, value);
  };
  // Each link has its own buffers for messages, of which it sends only the few that set it up.
  for (const char* name : {"IB_RX_QUEUE_LEN", "IB_RX_BUFS_GROW", "IB_TX_BUFS_GROW"})
    suggest(name, "64");
  // UCX 1.13 aborts when it gives up setting a link up, so the link's owner must give up first.
  suggest("UD_TIMEOUT", "100000m");
  // Else an adapter puts up to 64 bytes of a read in its completion, so none that small can go to a
  // GPU.
  suggest("IB_TX_INLINE_RESP", "0");
  // Else UCX registers VMM memory of several parts with the DMA-BUF of only the first.
  suggest(ucp().minor_version > 16 ? "CUDA_COPY_REG_WHOLE_ALLOC" : "REG_WHOLE_ALLOC", "off");
}

std::shared_ptr<ucp_context> make_context(const Fabric::Setup& setup) {
  const WithoutNewHooks no_hooks;
  const UcxComplaints complaints;
  ucp_config_t* config = nullptr;
  check_ucx(ucp().ucp_config_read(nullptr, nullptr, &config), "ucp_config_read");
  const std::shared_ptr<ucp_config_t> released(config, ucp().ucp_config_release);
  configure(config, setup);
  ucp_params_t params{};
  params.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED;
  params.features = UCP_FEATURE_RMA | UCP_FEATURE_WAKEUP;
  params.mt_workers_shared = 1;
  ucp_context_h context = nullptr;
  const unsigned version = std::min<unsigned>(UCP_API_MINOR, ucp().minor_version);
  check_ucx(ucp().ucp_init_version(UCP_API_MAJOR, version, &params, config, &context), "ucp_init");
  return {context, ucp().ucp_cleanup};
}

std::string description_of(ucp_context_h context) {
  char* text = nullptr;
  std::size_t size = 0;
  FILE* const stream = open_memstream(&text, &size);
  if (stream == nullptr) throw std::bad_alloc();
  ucp().ucp_context_print_info(context, stream);
  std::fclose(stream);
  const std::unique_ptr<char, decltype(&std::free)> owned(text, &std::free);
  return {text, size};
}

}  // namespace

UcpContext::UcpContext(const Fabric::Setup& setup, std::shared_ptr<Worker> registrar)
    : registrar_(std::move(registrar)), context_(make_context(setup)) {
  found_.version = fmt::format("1.{}.{}", ucp().minor_version, ucp().release);
  list_transports();
  if (adapters_ == 0) raise(Errc::unavailable, "UCX {} has found no adapter", found_.version);
  ucp_context_attr_t attributes{};
  attributes.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES;
  check_ucx(ucp().ucp_context_query(handle(), &attributes), "ucp_context_query");
  found_.takes_gpu_memory = setup.wants_gpu_memory && uses_given_registration() &&
                            (attributes.memory_types >> UCS_MEMORY_TYPE_CUDA & 1) != 0;
}

// UCX tells them only in print, as `# resource 0 : md 1 dev 0 flags -- rc_verbs/mlx5_0:1`. The flag
// `a` marks one that only sets links up.
void UcpContext::list_transports() {
  std::istringstream lines(description_of(handle()));
  for (std::string line; std::getline(lines, line);) {
    std::istringstream fields(line);
    const std::vector<std::string> words{std::istream_iterator<std::string>(fields), {}};
    if (words.size() < 11 || words[1] != "resource" || words[9].starts_with('a') ||
        words[10].starts_with("cuda"))
      continue;
    adapters_ |= std::uint64_t{1} << std::stoul(words[5]);
    found_.transports += (found_.transports.empty() ? "" : ", ") + words[10];
  }
}

RdmaRegionPtr UcpContext::register_memory(Extent extent, bool on_gpu) {
  ucp_mem_map_params_t params{};
  params.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
  params.address = pointer_to(extent.begin);
  params.length = extent.size();
  params.memory_type = on_gpu ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
  ucp_mem_h memory = nullptr;
  {
    // The first look at an address would set up UCX's cache of memory types, with hooks.
    std::optional<WithoutNewHooks> no_hooks;
    const UcxComplaints complaints;
    if (!has_registered_.test_and_set()) no_hooks.emplace();
    check_ucx(ucp().ucp_mem_map(handle(), &params, &memory), "ucp_mem_map");
  }
  const std::shared_ptr<RdmaRegion> region(
      new RdmaRegion{extent, on_gpu, {}, memory}, [self = shared_from_this()](RdmaRegion* ended) {
        const std::unique_ptr<RdmaRegion> owned(ended);
        self->registrar_->post([self, registered = static_cast<ucp_mem_h>(ended->handle)] {
          ucp().ucp_mem_unmap(self->handle(), registered);
        });
      });
  void* key = nullptr;
  std::size_t size = 0;
  check_ucx(ucp().ucp_rkey_pack(handle(), memory, &key, &size), "ucp_rkey_pack");
  region->key.assign(static_cast<const char*>(key), size);
  ucp().ucp_rkey_buffer_release(key);
  // UCX succeeds even if it has passed over every adapter. A key begins with those that it is for.
  std::uint64_t domains = 0;
  region->key.copy(reinterpret_cast<char*>(&domains), sizeof domains);
  if (on_gpu && (domains & adapters_) == 0)
    raise(Errc::unavailable,
          "no adapter takes its memory; that needs nvidia-peermem, or the open kernel modules and "
          "DMA-BUF");
  return region;
}

}  // namespace peerlane::net
