// The bodies of frames. A number is 8 bytes; a text or a list is its length, and then its contents;
// a record is its fields in turn.
#pragma once

#include <peerlane/peerlane.hpp>

#include <map>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

#include "base/fields.hpp"
#include "client/wire.hpp"

namespace peerlane::client {

/// The fields of each record, in the order of the wire.
template <class Record>
auto fields_of(Record& r) {
  using T = std::remove_const_t<Record>;
  if constexpr (std::is_same_v<T, Ref>) {
    return std::tie(r.handle, r.offset, r.bytes);
  } else if constexpr (std::is_same_v<T, Dim3>) {
    return std::tie(r.x, r.y, r.z);
  } else if constexpr (std::is_same_v<T, Shape>) {
    return std::tie(r.grid, r.block, r.shared_bytes, r.cluster, r.cooperative, r.programmatic);
  } else if constexpr (std::is_same_v<T, MatrixProduct>) {
    return std::tie(r.input, r.accumulator, r.m, r.n, r.k);
  } else if constexpr (std::is_same_v<T, Features>) {
    return std::tie(r.warp_size, r.warp_match, r.warp_reduce, r.cooperative_launch, r.clusters,
                    r.programmatic_launch, r.tensor_maps, r.wide_tensor_maps, r.wmma);
  } else if constexpr (std::is_same_v<T, DeviceInfo>) {
    return std::tie(r.name, r.model, r.uuid, r.architecture, r.memory_bytes, r.multiprocessors,
                    r.max_grid, r.max_block, r.max_block_threads, r.max_shared_bytes, r.features);
  } else if constexpr (std::is_same_v<T, KernelSource>) {
    return std::tie(r.source, r.name, r.defines, r.headers, r.include_paths, r.fast_math,
                    r.line_info, r.target, r.checked);
  } else if constexpr (std::is_same_v<T, Report>) {
    return std::tie(r.route, r.reason, r.bytes, r.time, r.mover, r.incarnation);
  } else if constexpr (std::is_same_v<T, PoolUsage>) {
    return std::tie(r.allocations, r.bytes_in_use, r.padding_bytes, r.reserved_bytes);
  } else if constexpr (std::is_same_v<T, Pending>) {
    return std::tie(r.operation, r.device, r.side, r.id, r.peer, r.age, r.waits_for, r.bytes,
                    r.client);
  } else if constexpr (std::is_same_v<T, PeerInfo>) {
    return std::tie(r.name, r.state, r.route, r.incarnation, r.address, r.reason);
  } else if constexpr (std::is_same_v<T, Stats>) {
    return with_fields<T>([&](auto... field) { return std::tie(r.*field.pointer...); });
  } else if constexpr (std::is_same_v<T, Tiled>) {
    return std::tie(r.box);
  } else if constexpr (std::is_same_v<T, Im2col>) {
    return std::tie(r.lower_corner, r.upper_corner, r.channels, r.pixels);
  } else if constexpr (std::is_same_v<T, WideIm2col>) {
    return std::tie(r.lower_corner, r.upper_corner, r.channels, r.pixels, r.w128);
  } else if constexpr (std::is_same_v<T, TensorMapSpec>) {
    return std::tie(r.type, r.shape, r.strides, r.element_strides, r.interleave, r.swizzle,
                    r.l2_promotion, r.fill);
  } else {
    return std::tie(r.first, r.second);
  }
}

/// Appends to a string.
class Encoder {
 public:
  explicit Encoder(std::string& bytes) : bytes_(bytes) {}

  template <class... Values>
  Encoder& operator()(const Values&... values) {
    (put(values), ...);
    return *this;
  }

 private:
  template <class T>
  void put(const T& value) {
    if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
      const auto number = static_cast<std::uint64_t>(value);
      bytes_.append(reinterpret_cast<const char*>(&number), sizeof number);
    } else if constexpr (std::is_same_v<T, std::optional<Route>>) {
      put(value ? static_cast<std::uint64_t>(*value) + 1 : 0);
    } else if constexpr (std::is_same_v<T, Timeout>) {
      (*this)(value.count(), value.awaits_lost_peer());
    } else if constexpr (requires { value.count(); }) {
      put(value.count());
    } else if constexpr (std::is_convertible_v<T, std::string_view>) {
      put(std::string_view(value).size());
      bytes_.append(value);
    } else if constexpr (requires { value.begin(); }) {
      put(value.size());
      for (const auto& item : value) put(item);
    } else {
      std::apply(*this, fields_of(value));
    }
  }

  std::string& bytes_;
};

template <class... Values>
std::string encoded(const Values&... values) {
  std::string bytes;
  Encoder{bytes}(values...);
  return bytes;
}

inline std::string_view text_of(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

/// Reads bytes that anyone may have written, and throws `invalid_argument` where they end early or
/// a number does not fit. What follows the last field is left for later versions.
class Decoder {
 public:
  explicit Decoder(std::string_view bytes) : rest_(bytes) {}

  template <class... Values>
  void operator()(Values&... values) {
    (get(values), ...);
  }

  template <class T = std::uint64_t>
  T next() {
    T value{};
    get(value);
    return value;
  }

  /// Of a list. Each item takes 8 bytes or more.
  std::size_t count() {
    const std::uint64_t items = next();
    require(items <= rest_.size() / 8);
    return items;
  }

 private:
  static void require(bool holds) {
    if (!holds)
      raise(Errc::invalid_argument,
            "the frame's body is cut short, or has a number out of range; see the node's protocol");
  }

  std::string_view take(std::uint64_t bytes) {
    require(bytes <= rest_.size());
    return std::exchange(rest_, rest_.substr(bytes)).substr(0, bytes);
  }

  template <class T>
  void get(T& value) {
    if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
      std::uint64_t number = 0;
      std::memcpy(&number, take(sizeof number).data(), sizeof number);
      value = static_cast<T>(number);
      require(static_cast<std::uint64_t>(value) == number);
    } else if constexpr (std::is_same_v<T, std::optional<Route>>) {
      const std::uint64_t number = next();
      require(number <= static_cast<std::uint64_t>(Route::ucx) + 1);
      value = number != 0 ? T(static_cast<Route>(number - 1)) : std::nullopt;
    } else if constexpr (std::is_same_v<T, Timeout>) {
      value = next<std::chrono::nanoseconds>();
      if (!next<bool>()) value = Timeout::unless_lost(value);
    } else if constexpr (std::is_same_v<T, std::chrono::nanoseconds>) {
      value = T(next<std::int64_t>());
    } else if constexpr (std::is_convertible_v<T, std::string_view>) {
      value = take(next());
    } else if constexpr (requires { typename T::mapped_type; }) {
      for (std::size_t left = count(); left > 0; --left)
        value.insert(next<std::pair<std::string, std::string>>());
    } else if constexpr (requires { value.begin(); }) {
      for (std::size_t left = count(); left > 0; --left) get(value.emplace_back());
    } else {
      std::apply([this](auto&... each) { (*this)(each...); }, fields_of(value));
    }
  }

  std::string_view rest_;
};

}  // namespace peerlane::client
