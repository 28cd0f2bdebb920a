// The parts of DLPack 1's ABI that nanobind does not declare. Its own import cannot name a stream,
// and goes through Python, which costs more than a transfer does.
#pragma once

#include <nanobind/ndarray.h>

#include <cstdint>

namespace peerlane::python::dlpack {

using Array = nanobind::dlpack::dltensor;

inline constexpr std::int32_t cpu = 1;
inline constexpr std::int32_t cuda = 2;
inline constexpr std::int32_t cuda_host = 3;
inline constexpr std::uint8_t opaque = 3;
inline constexpr std::uint8_t complex = 5;
inline constexpr std::uint64_t read_only = 1;
inline constexpr std::uint64_t is_copied = 2;

struct Legacy {
  static constexpr const char* fresh = "dltensor";
  static constexpr const char* used = "used_dltensor";

  Array array;
  void* context = nullptr;
  void (*deleter)(Legacy*) = nullptr;
};

struct Versioned {
  static constexpr const char* fresh = "dltensor_versioned";
  static constexpr const char* used = "used_dltensor_versioned";

  std::uint32_t major = 1;
  std::uint32_t minor = 0;
  void* context = nullptr;
  void (*deleter)(Versioned*) = nullptr;
  std::uint64_t flags = 0;
  Array array;
};

template <class Managed>
void call_deleter(void* pointer) {
  auto* const managed = static_cast<Managed*>(pointer);
  if (managed->deleter != nullptr) managed->deleter(managed);
}

/// A type's `__dlpack_c_exchange_api__`. Its functions return 0, or set Python's error.
struct Exchange {
  std::uint32_t major;
  std::uint32_t minor;
  const Exchange* older;
  void* allocate;
  int (*from_object)(void* object, Versioned** result);
  void* to_object;
  void* borrow;
  int (*current_stream)(std::int32_t device_type, std::int32_t device_id, void** result);
};

}  // namespace peerlane::python::dlpack
