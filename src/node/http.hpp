#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "net/address.hpp"

namespace peerlane::node {

/// Answers GET and HEAD on a thread of its own, one request to a connection.
class HttpServer {
 public:
  struct Page {
    unsigned status = 200;
    std::string text;
  };
  using Pages = std::function<Page(std::string_view path)>;

  /// Throws `unavailable`.
  static std::unique_ptr<HttpServer> start(const net::Url& url, Pages pages);

  HttpServer() = default;
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;
  virtual ~HttpServer() = default;

  /// `HOST:PORT`, with its real port.
  [[nodiscard]] virtual std::string address() const = 0;
};

}  // namespace peerlane::node
