#include "node/http.hpp"

#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/flat_static_buffer.hpp>
#include <boost/beast/core/tcp_stream.hpp>
#include <boost/beast/http/empty_body.hpp>
#include <boost/beast/http/read.hpp>
#include <list>

#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/thread.hpp"

namespace peerlane::node {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using boost::system::error_code;
using Tcp = asio::ip::tcp;

constexpr std::size_t max_callers = 64;
constexpr auto callers_timeout = std::chrono::seconds(10);

class Caller : public std::enable_shared_from_this<Caller> {
 public:
  Caller(Tcp::socket socket, const HttpServer::Pages& pages)
      : stream_(std::move(socket)), pages_(pages) {}

  void begin() {
    stream_.expires_after(callers_timeout);
    http::async_read_header(
        stream_, input_, parser_,
        [self = shared_from_this()](error_code error, std::size_t) { self->answer(error); });
  }

  void hang_up() { stream_.close(); }

 private:
  void answer(error_code error) {
    if (error == http::error::end_of_stream || error == http::error::partial_message) return;
    if (error) return reply({400, "That is no HTTP request of up to 8 KiB.\n"}, true);
    const http::verb method = parser_.get().method();
    if (method != http::verb::get && method != http::verb::head)
      return reply({405, "Use GET.\n"}, true);
    const std::string_view target = parser_.get().target();
    reply(pages_(target.substr(0, target.find('?'))), method == http::verb::get);
  }

  void reply(const HttpServer::Page& page, bool with_body) {
    const std::string_view reason = http::obsolete_reason(http::int_to_status(page.status));
    reply_ = fmt::format(
        "HTTP/1.1 {} {}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nAllow: GET, "
        "HEAD\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{}",
        page.status, reason, page.text.size(), with_body ? page.text : "");
    asio::async_write(stream_, asio::buffer(reply_),
                      [self = shared_from_this()](error_code, std::size_t) {});
  }

  boost::beast::tcp_stream stream_;
  const HttpServer::Pages& pages_;
  boost::beast::flat_static_buffer<8 << 10> input_;
  http::request_parser<http::empty_body> parser_;
  std::string reply_;
};

class AsioHttpServer final : public HttpServer {
 public:
  AsioHttpServer(const net::Url& url, Pages pages) : pages_(std::move(pages)), url_(url) {
    try {
      acceptor_ = {io_, *Tcp::resolver(io_)
                             .resolve(url.host, std::to_string(url.port), Tcp::resolver::passive)
                             .begin()};
      url_.port = acceptor_.local_endpoint().port();
    } catch (const boost::system::system_error& error) {
      raise(Errc::unavailable,
            "metrics cannot listen on {}: {}; name an address of this machine, and a free port",
            quote(AsioHttpServer::address()), error.code().message());
    }
    fcntl(acceptor_.native_handle(), F_SETFD, FD_CLOEXEC);
    accept();
    thread_ = start_thread("pl-metrics", [this] {
      while (const Failure failure = attempt([&] { io_.run(); }))
        log::error(fmt::format("while serving metrics: {}", failure->what()));
    });
  }

  ~AsioHttpServer() override {
    io_.stop();
    thread_.join();
  }

  [[nodiscard]] std::string address() const override { return url_.text().substr(6); }

 private:
  // Past the limit the oldest goes, so that idle callers cannot keep a scrape out.
  void accept() {
    acceptor_.async_accept([this](error_code error, Tcp::socket socket) {
      pause_.expires_after(std::chrono::milliseconds(error ? 100 : 0));
      pause_.async_wait([this](error_code) { accept(); });
      if (error) return;
      fcntl(socket.native_handle(), F_SETFD, FD_CLOEXEC);
      callers_.remove_if([](const auto& each) { return each.expired(); });
      if (callers_.size() == max_callers) {
        callers_.front().lock()->hang_up();
        callers_.pop_front();
      }
      const auto caller = std::make_shared<Caller>(std::move(socket), pages_);
      callers_.emplace_back(caller);
      caller->begin();
    });
  }

  const Pages pages_;
  net::Url url_;
  asio::io_context io_;
  Tcp::acceptor acceptor_{io_};
  asio::steady_timer pause_{io_};
  std::list<std::weak_ptr<Caller>> callers_;
  std::thread thread_;
};

}  // namespace

std::unique_ptr<HttpServer> HttpServer::start(const net::Url& url, Pages pages) {
  return std::make_unique<AsioHttpServer>(url, std::move(pages));
}

}  // namespace peerlane::node
