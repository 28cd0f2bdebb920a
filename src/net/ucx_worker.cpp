#include "net/ucx_worker.hpp"

namespace peerlane::net {

namespace {

/// A link begins with one in each direction.
constexpr std::uint64_t probes = 2;

/// Left to register a request's memory itself, UCX gives it to its cache when the endpoint fails,
/// even where it has none, and crashes.
Failure register_memory(ucp_context_h context, const Fabric::Bytes& bytes,
                        std::shared_ptr<ucp_mem>& registration) {
  if (bytes.size == 0) return {};
  ucp_mem_map_params_t params{};
  params.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH;
  params.address = bytes.memory.get();
  params.length = bytes.size;
  ucp_mem_h handle = nullptr;
  Failure failure = ucx_failure(ucp().ucp_mem_map(context, &params, &handle), "ucp_mem_map");
  if (!failure)
    registration = {handle, [context](ucp_mem_h ended) { ucp().ucp_mem_unmap(context, ended); }};
  return failure;
}

}  // namespace

UcxWorker::UcxWorker(ucp_context_h context) : context_(context) {
  ucp_worker_params_t params{};
  params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  params.thread_mode = UCS_THREAD_MODE_SINGLE;
  if (const Failure failure =
          ucx_failure(ucp().ucp_worker_create(context, &params, &worker_), "ucp_worker_create"))
    raise(failure);
}

// The requests' memory goes after this, when nothing can touch it.
UcxWorker::~UcxWorker() {
  for (const Request& request : requests_) ucp().ucp_request_free(request.handle);
  if (closing_ != nullptr) ucp().ucp_request_free(closing_);
  ucp().ucp_worker_destroy(worker_);
}

std::string UcxWorker::address() const {
  ucp_address_t* address = nullptr;
  std::size_t size = 0;
  if (const Failure failure = ucx_failure(ucp().ucp_worker_get_address(worker_, &address, &size),
                                          "ucp_worker_get_address"))
    raise(failure);
  std::string bytes(reinterpret_cast<const char*>(address), size);
  ucp().ucp_worker_release_address(worker_, address);
  return bytes;
}

void UcxWorker::connect(const std::string& address) {
  ucp_ep_params_t params{};
  params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER;
  params.address = reinterpret_cast<const ucp_address_t*>(address.data());
  params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  params.err_handler = {[](void* self, ucp_ep_h, ucs_status_t status) {
                          static_cast<UcxWorker*>(self)->broken_ = ucx_failure(status, "a link");
                        },
                        this};
  broken_ = ucx_failure(ucp().ucp_ep_create(worker_, &params, &endpoint_), "ucp_ep_create");
  if (broken_) endpoint_ = nullptr;
}

template <class Post>
void UcxWorker::start(Fabric::Bytes bytes, Done done, Post post) {
  assert(thread_.is_this_one());
  std::shared_ptr<ucp_mem> registration;
  if (const Failure failure = register_memory(context_, bytes, registration)) return done(failure);
  Request& request = requests_.emplace_front(
      Request{this, std::move(bytes), std::move(done), std::move(registration)});
  request.self = requests_.begin();
  ucp_request_param_t params{};
  params.op_attr_mask =
      UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
  params.user_data = &request;
  params.memh = request.registration.get();
  if (params.memh != nullptr) params.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
  posting_ = &request;
  void* const handle = post(request.bytes.memory.get(), request.bytes.size, params);
  // It may have finished inside the call.
  if (std::exchange(posting_, nullptr) == nullptr) {
    if (UCS_PTR_IS_PTR(handle)) ucp().ucp_request_free(handle);
  } else if (UCS_PTR_IS_PTR(handle)) {
    request.handle = handle;
  } else {
    finish(&request, UCS_PTR_STATUS(handle));
  }
}

void UcxWorker::finish(void* request, ucs_status_t status) {
  Request& ended = *static_cast<Request*>(request);
  UcxWorker& worker = *ended.worker;
  worker.spent_.splice(worker.spent_.end(), worker.requests_, ended.self);
  if (worker.posting_ == request) worker.posting_ = nullptr;
  if (ended.handle != nullptr) ucp().ucp_request_free(ended.handle);
  if (status == UCS_OK) ++worker.successes_;
  if (worker.end_ == never) ended.done(ucx_failure(status, "a UCX transfer"));
}

void UcxWorker::send(std::uint64_t tag, Fabric::Bytes bytes, Done done) {
  if (broken_) return done(broken_);
  start(std::move(bytes), std::move(done),
        [&](void* memory, std::size_t size, ucp_request_param_t& params) {
          params.cb.send = [](void*, ucs_status_t status, void* request) {
            finish(request, status);
          };
          return ucp().ucp_tag_send_sync_nbx(endpoint_, memory, size, tag, &params);
        });
}

void UcxWorker::receive(std::uint64_t tag, Fabric::Bytes bytes, Done done) {
  start(std::move(bytes), std::move(done),
        [&](void* memory, std::size_t size, ucp_request_param_t& params) {
          params.cb.recv = [](void*, ucs_status_t status, const ucp_tag_recv_info_t* got,
                              void* request) {
            const bool is_short =
                status == UCS_OK && got->length != static_cast<Request*>(request)->bytes.size;
            finish(request, is_short ? UCS_ERR_MESSAGE_TRUNCATED : status);
          };
          return ucp().ucp_tag_recv_nbx(worker_, memory, size, tag, ~ucp_tag_t{0}, &params);
        });
}

bool UcxWorker::progress() {
  assert(thread_.is_this_one());
  const bool moved = ucp().ucp_worker_progress(worker_) != 0;
  spent_.clear();
  if (lingers_ && (successes_ >= probes || Clock::now() >= end_)) disconnect();
  if (closing_ != nullptr && ucp().ucp_request_check_status(closing_) != UCS_INPROGRESS)
    ucp().ucp_request_free(std::exchange(closing_, nullptr));
  return moved;
}

int UcxWorker::arm() const {
  int descriptor = -1;
  if (ucp().ucp_worker_arm(worker_) == UCS_OK) ucp().ucp_worker_get_efd(worker_, &descriptor);
  return descriptor;
}

// UCX 1.13 aborts if either end goes while the two are still introducing themselves, which takes
// milliseconds. That is over once the probes have crossed.
void UcxWorker::close() {
  end_ = Clock::now() + std::chrono::milliseconds(250);
  lingers_ = successes_ < probes;
  if (!lingers_) disconnect();
}

void UcxWorker::disconnect() {
  lingers_ = false;
  end_ = Clock::now() + std::chrono::milliseconds(100);
  // Cancelling one ends only that one.
  for (auto next = requests_.begin(); next != requests_.end();)
    ucp().ucp_request_cancel(worker_, (next++)->handle);
  if (endpoint_ == nullptr) return;
  ucp_request_param_t params{};
  params.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  params.flags = UCP_EP_CLOSE_FLAG_FORCE;
  void* const handle = ucp().ucp_ep_close_nbx(endpoint_, &params);
  if (UCS_PTR_IS_PTR(handle)) closing_ = handle;
}

}  // namespace peerlane::net
