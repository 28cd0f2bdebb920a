// The bodies of frames. A number is 8 bytes; a text or a list is its length, and then its contents;
// a record is its fields in turn.
#pragma once

#include <string>
#include <type_traits>

#include "client/fields.hpp"
#include "client/wire.hpp"

namespace peerlane::client {

BOOST_DESCRIBE_STRUCT(Ref, (), (handle, offset, bytes))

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
    } else if constexpr (requires { value.first; }) {
      (*this)(value.first, value.second);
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
        value.insert({next<std::string>(), next<std::string>()});  // Braces keep the order.
    } else if constexpr (requires { value.begin(); }) {
      for (std::size_t left = count(); left > 0; --left) get(value.emplace_back());
    } else {
      std::apply([this](auto&... each) { (*this)(each...); }, fields_of(value));
    }
  }

  std::string_view rest_;
};

}  // namespace peerlane::client
