#include "base/failure.hpp"

#include <new>

namespace peerlane {

std::string_view to_string(Errc code) noexcept {
  switch (code) {
    case Errc::invalid_argument: return "invalid_argument";
    case Errc::not_found: return "not_found";
    case Errc::out_of_memory: return "out_of_memory";
    case Errc::resource_limit: return "resource_limit";
    case Errc::compile_failed: return "compile_failed";
    case Errc::size_mismatch: return "size_mismatch";
    case Errc::timeout: return "timeout";
    case Errc::cancelled: return "cancelled";
    case Errc::dependency_failed: return "dependency_failed";
    case Errc::device_lost: return "device_lost";
    case Errc::peer_lost: return "peer_lost";
    case Errc::unauthorized: return "unauthorized";
    case Errc::unavailable: return "unavailable";
    case Errc::shutting_down: return "shutting_down";
  }
  return "unknown";
}

Failure current_failure() {
  try {
    throw;
  } catch (const Error& error) {
    return std::make_shared<const Error>(error);
  } catch (const std::bad_alloc&) {
    return make_failure(Errc::out_of_memory, "the host is out of memory; free some, or use less");
  } catch (const std::exception& error) {
    return make_failure(Errc::unavailable, "{}", error.what());
  } catch (...) {
    return make_failure(Errc::unavailable, "an exception of unknown type");
  }
}

std::string printable(std::string_view text) {
  std::string result;
  unsigned char before = 0;
  for (const char letter : text) {
    const auto byte = static_cast<unsigned char>(letter);
    const bool is_c1 = std::exchange(before, byte) == 0xc2 && byte >= 0x80 && byte < 0xa0;
    if (is_c1) result.pop_back();
    if (byte < 0x20 || byte == 0x7f || is_c1) {
      result += fmt::format("\\x{:02x}", byte);
    } else {
      result += letter;
    }
  }
  return result;
}

std::string quote(std::string_view text, std::size_t longest) {
  return fmt::format("'{}{}'", printable(text.substr(0, longest)),
                     text.size() > longest ? "..." : "");
}

}  // namespace peerlane
