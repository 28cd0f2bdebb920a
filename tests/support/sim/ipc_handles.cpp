// CUDA's IPC handles. Plain memory is a file, which other processes open through /proc. Each
// of them holds a lock on that for as long as it has the memory open.
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>

#include <cstring>

#include "tests/support/sim/machine.hpp"

namespace sim {
namespace {

struct Handle {
  pid_t process;
  int file;
  int card;
  std::uint64_t bytes;
  std::uint64_t id;
};

void get_handle(Call& call, CUipcMemHandle* handle, CUdeviceptr start) {
  const auto found = call.m.allocations.find(start);
  if (found == call.m.allocations.end() || found->second.kind != Allocation::Kind::plain ||
      found->second.imported)
    call.violate("not the start of a plain allocation");
  const Allocation& memory = found->second;
  const Handle own{getpid(), memory.physical->file.get(), card_of(memory.gpu), memory.extent.size(),
                   memory.id};
  *handle = {};
  std::memcpy(handle, &own, sizeof own);
}

void open_handle(Call& call, CUdeviceptr* start, CUipcMemHandle handle, unsigned /*flags*/) {
  Handle other{};
  std::memcpy(&other, &handle, sizeof other);
  if (other.process == getpid()) call.violate("a handle of this process");
  const std::string name(handle.reserved, sizeof handle.reserved);
  for (auto& [address, each] : call.m.allocations) {
    if (!each.physical || each.physical->ipc_handle != name || each.context != call.context())
      continue;
    ++each.opens;
    return void(*start = address);
  }
  int gpu = 0;
  while (gpu < call.m.config.gpus && card_of(gpu) != other.card) ++gpu;
  peerlane::Descriptor file(
      open(fmt::format("/proc/{}/fd/{}", other.process, other.file).c_str(), O_RDWR | O_CLOEXEC));
  void* const memory =
      mmap(nullptr, other.bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (gpu == call.m.config.gpus || memory == MAP_FAILED || flock(file.get(), LOCK_SH) != 0)
    throw Refusal{CUDA_ERROR_INVALID_VALUE};
  *start = peerlane::address_of(memory);
  call.m.allocations[*start] = {
      .extent = {*start, *start + other.bytes},
      .context = call.context(),
      .gpu = gpu,
      .imported = true,
      .id = call.m.next_number++,
      .physical = std::make_shared<Physical>(Physical{.file = std::move(file), .ipc_handle = name}),
      .opens = 1};
}

void close_handle(Call& call, CUdeviceptr start) {
  const Allocation* const found = allocation_at(start);
  if (found == nullptr || found->opens == 0) call.violate("memory that no handle has opened");
  call.synchronise(found->context);
  if (--call.m.allocations.at(start).opens > 0) return;
  munmap(peerlane::pointer_to(start), found->extent.size());
  call.m.allocations.erase(start);
}

}  // namespace

void check_not_borrowed(const Call& call, const Allocation& memory) {
  if (flock(memory.physical->file.get(), LOCK_EX | LOCK_NB) != 0)
    call.violate("memory that another process has open");
}

EntryPoints ipc_entry_points() {
  return {SIM_EXPORT(cuIpcGetMemHandle, 4010, get_handle),
          SIM_EXPORT(cuIpcOpenMemHandle, 11000, open_handle),
          SIM_EXPORT(cuIpcCloseMemHandle, 4010, close_handle)};
}

}  // namespace sim
