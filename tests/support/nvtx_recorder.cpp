// Stands in for a profiler: named in NVTX_INJECTION64_PATH, it prints each range.
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

#include <cstdio>

namespace {

nvtxDomainHandle_t create(const char* name) {
  return reinterpret_cast<nvtxDomainHandle_t>(const_cast<char*>(name));
}

template <class Result>
Result begin(nvtxDomainHandle_t domain, const nvtxEventAttributes_t* range) {
  std::fprintf(stderr, "range in %s: %s\n", reinterpret_cast<const char*>(domain),
               range->message.ascii);
  return 1;
}

int pop(nvtxDomainHandle_t /*domain*/) { return std::fputs("range ended\n", stderr); }
void end(nvtxDomainHandle_t domain, nvtxRangeId_t /*range*/) { pop(domain); }

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): NVTX's name
extern "C" int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get_table) {
  NvtxFunctionTable table = nullptr;
  unsigned size = 0;
  static_cast<const NvtxExportTableCallbacks*>(get_table(NVTX_ETID_CALLBACKS))
      ->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &table, &size);
  const auto set = [&](int id, auto* function) {
    *table[id] = reinterpret_cast<NvtxFunctionPointer>(function);
  };
  set(NVTX_CBID_CORE2_DomainCreateA, create);
  set(NVTX_CBID_CORE2_DomainRangePushEx, begin<int>);
  set(NVTX_CBID_CORE2_DomainRangePop, pop);
  set(NVTX_CBID_CORE2_DomainRangeStartEx, begin<nvtxRangeId_t>);
  set(NVTX_CBID_CORE2_DomainRangeEnd, end);
  return 1;
}
