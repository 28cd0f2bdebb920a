#include "transfer/peer/peer_context.hpp"

#include "transfer/peer/data_sockets.hpp"

namespace peerlane::transfer {
namespace {

using namespace std::chrono_literals;

Introduction introduction_of(const RuntimeOptions& options) {
  if (!options.name.empty() || !options.listen.empty()) check_name(options.name);
  if (options.peer_timeout < 10ms)
    raise(Errc::invalid_argument, "peer_timeout is {} ns; give 10 ms or more",
          options.peer_timeout.count());
  if (const std::uint64_t sockets = options.limits.peer_connections;
      sockets == 0 || sockets > DataSockets::max_count)
    raise(Errc::invalid_argument, "limits.peer_connections is {}; give 1 to {}", sockets,
          DataSockets::max_count);
  const auto timeout = std::chrono::floor<std::chrono::milliseconds>(
      std::min<std::chrono::nanoseconds>(options.peer_timeout, 1000h));
  return {options.name, ChunkPipeline::chunk_bytes(options.limits), timeout};
}

}  // namespace

void check_name(std::string_view name) {
  if (name.empty() || name.size() > Frame::longest_name)
    raise(
        Errc::invalid_argument,
        "a name has {} bytes; a runtime with peers, and each of those, needs a `.name` of 1 to {}",
        name.size(), Frame::longest_name);
}

PeerContext::PeerContext(const RuntimeOptions& options, std::span<const device::Site> sites,
                         Worker& callback_thread)
    : own(introduction_of(options)),
      credentials(options.secret, options.tls.has_value()),
      limits(options.limits),
      transports(options, sites, callback_thread),
      poller(sites),
      watchers(callback_thread) {}

void PeerContext::trust(const std::string& name, const std::string& secret) {
  const std::lock_guard lock(secrets_mutex_);
  secrets_[name] = secret;
}

net::Credentials PeerContext::credentials_for(std::string_view name) {
  const std::lock_guard lock(secrets_mutex_);
  const auto found = secrets_.find(name);
  return {found != secrets_.end() ? found->second : credentials.secret, credentials.tls};
}

net::Credentials PeerContext::credentials_for_callers() {
  const std::lock_guard lock(secrets_mutex_);
  net::Credentials all = credentials;
  for (const auto& [name, secret] : secrets_) all.other_secrets.insert(secret);
  return all;
}

void PeerContext::expect_channel() {
  poller.start();
  transports.expect_channel();
}

void PeerContext::report(std::span<const PeerTransferPtr> ended) {
  on_ended(ended);
  unreported -= ended.size();
}

void PeerContext::report_later(std::vector<PeerTransferPtr> ended) {
  const std::lock_guard lock(mutex_);
  if (due_.empty()) network->post([this] { report_due(); });
  std::ranges::move(ended, std::back_inserter(due_));
}

void PeerContext::report_due() {
  std::unique_lock lock(mutex_);
  const std::vector<PeerTransferPtr> due = std::exchange(due_, {});
  lock.unlock();
  if (!due.empty()) report(due);
}

// In this order, what each has kept goes to those after it.
void PeerContext::stop() {
  if (network) network->stop();
  poller.stop();
  transports.stop();
  report_due();
  watchers.clear();
  network.reset();
  transports.trim();
}

}  // namespace peerlane::transfer
