#include "net/ucx_worker.hpp"

namespace peerlane::net {

using namespace std::chrono_literals;

UcxWorker::UcxWorker(const UcpContext& context) : may_close_early_(context.may_close_early()) {
  const UcxComplaints complaints;
  ucp_worker_params_t params{};
  params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  params.thread_mode = UCS_THREAD_MODE_SINGLE;
  check_ucx(ucp().ucp_worker_create(context.handle(), &params, &worker_), "ucp_worker_create");
  ucp().ucp_worker_get_efd(worker_, &descriptor_);
}

UcxWorker::~UcxWorker() {
  const UcxComplaints complaints;
  for (Pending& each : pending_) release(each);
  if (closing_ != nullptr) ucp().ucp_request_free(closing_);
  ucp().ucp_worker_destroy(worker_);
  kept_.clear();
  for (const Pending& each : pending_) each.done(failure_);
}

void UcxWorker::release(Pending& pending) {
  for (void* request : pending.requests) ucp().ucp_request_free(request);
  if (pending.key != nullptr) ucp().ucp_rkey_destroy(pending.key);
}

std::string UcxWorker::address() const {
  ucp_address_t* address = nullptr;
  std::size_t size = 0;
  check_ucx(ucp().ucp_worker_get_address(worker_, &address, &size), "ucp_worker_get_address");
  std::string bytes(reinterpret_cast<const char*>(address), size);
  ucp().ucp_worker_release_address(worker_, address);
  return bytes;
}

void UcxWorker::connect(const std::string& address) {
  const UcxComplaints complaints;
  ucp_ep_params_t params{};
  params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER;
  params.address = reinterpret_cast<const ucp_address_t*>(address.data());
  params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  params.err_handler = {[](void* self, ucp_ep_h, ucs_status_t status) {
                          Failure& first = static_cast<UcxWorker*>(self)->failure_;
                          if (!first) first = ucx_failure(status, "the UCX link");
                        },
                        this};
  ucp_ep_h made = nullptr;
  failure_ = ucx_failure(ucp().ucp_ep_create(worker_, &params, &made), "ucp_ep_create");
  if (!failure_) endpoint_ = made;
}

void UcxWorker::read(Fabric::Read read, Fabric::Done done) {
  assert(thread_.is_this_one());
  Pending& pending = pending_.emplace_back(Pending{this, std::move(read.into), std::move(done)});
  pending.self = std::prev(pending_.end());
  if (!failure_) failure_ = attempt([&] { issue(pending, read); });
}

void UcxWorker::issue(Pending& pending, const Fabric::Read& read) {
  // UCX takes a key's length from the key itself: up to 256 bytes for each of 64 memory domains.
  constexpr std::size_t longest_key = 20 << 10;
  padded_key_.resize(std::max(longest_key, read.key.size()));
  std::ranges::copy(read.key, padded_key_.begin());
  ucp_rkey_h key = nullptr;
  check_ucx(ucp().ucp_ep_rkey_unpack(endpoint_, padded_key_.data(), &key), "ucp_ep_rkey_unpack");
  pending.key = key;
  pending.pieces_left = read.pieces.size();
  ucp_request_param_t params{};
  params.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                        UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FIELD_MEMORY_TYPE;
  params.user_data = &pending;
  params.memh = static_cast<ucp_mem_h>(pending.into->handle);
  params.memory_type = pending.into->on_gpu ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
  params.cb.send = [](void*, ucs_status_t status, void* ended) {
    static_cast<Pending*>(ended)->worker->take_outcome(*static_cast<Pending*>(ended), status);
  };
  for (const Fabric::Read::Piece& piece : read.pieces) {
    ++pieces_under_way_;
    void* const request =
        ucp().ucp_get_nbx(endpoint_, pointer_to(piece.to), piece.bytes, piece.from, key, &params);
    UCS_PTR_IS_PTR(request) ? pending.requests.push_back(request)
                            : take_outcome(pending, UCS_PTR_STATUS(request));
    if (failure_) raise(failure_);
  }
}

void UcxWorker::take_outcome(Pending& pending, ucs_status_t status) {
  --pieces_under_way_;
  if (status != UCS_OK) {
    if (!failure_) failure_ = ucx_failure(status, "an RDMA read");
  } else if (--pending.pieces_left == 0) {
    succeeded_.splice(succeeded_.end(), pending_, pending.self);
    has_read_ = true;
  }
}

bool UcxWorker::progress() {
  assert(thread_.is_this_one());
  const bool has_moved = ucp().ucp_worker_progress(worker_) != 0 || !succeeded_.empty();
  if (has_moved) last_move_ = Clock::now();
  for (Pending& each : std::exchange(succeeded_, {})) {
    release(each);
    each.done({});
  }
  if (failure_) close(failure_);
  if (state_ == State::lingering && (has_read_ || Clock::now() >= end_)) disconnect();
  if (closing_ != nullptr && ucp().ucp_request_check_status(closing_) != UCS_INPROGRESS)
    ucp().ucp_request_free(std::exchange(closing_, nullptr));
  return has_moved;
}

bool UcxWorker::is_idle() const noexcept {
  return state_ == State::open && pending_.empty() && Clock::now() >= last_move_ + 1s;
}

bool UcxWorker::arm() const { return ucp().ucp_worker_arm(worker_) == UCS_OK; }

// The two ends take milliseconds to set a link up, and one that goes meanwhile leaves the other
// with errors. That is over once a read has succeeded.
void UcxWorker::close(const Failure& cause) {
  if (state_ != State::open) return;
  if (!failure_) failure_ = cause;
  state_ = State::lingering;
  end_ = Clock::now() + 250ms;
}

void UcxWorker::disconnect() {
  state_ = State::closing;
  end_ = Clock::now();
  if (endpoint_ == nullptr || (!has_read_ && !may_close_early_)) return;
  end_ += 250ms;
  ucp_request_param_t params{};
  params.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  params.flags = UCP_EP_CLOSE_FLAG_FORCE;
  void* const request = ucp().ucp_ep_close_nbx(endpoint_, &params);
  if (UCS_PTR_IS_PTR(request)) closing_ = request;
}

bool UcxWorker::is_over() const noexcept {
  return state_ == State::closing && succeeded_.empty() &&
         ((pieces_under_way_ == 0 && closing_ == nullptr) || Clock::now() >= end_);
}

}  // namespace peerlane::net
