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

std::string quote(std::string_view text, std::size_t longest) {
  std::string result = "'";
  for (const char letter : text.substr(0, longest)) {
    const auto byte = static_cast<unsigned char>(letter);
    if (byte < 0x20 || byte == 0x7f) {
      result += fmt::format("\\x{:02x}", byte);
    } else {
      result += letter;
    }
  }
  return result + (text.size() > longest ? "...'" : "'");
}

}  // namespace peerlane
