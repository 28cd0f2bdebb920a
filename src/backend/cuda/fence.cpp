#include "backend/cuda/fence.hpp"

#include "backend/cuda/context.hpp"

namespace peerlane::backend::cuda {

OwnedEvent EventPool::create(CUcontext context) {
  CUevent event = nullptr;
  PEERLANE_CU(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
  return {context, event};
}

OwnedEvent EventPool::take(CUcontext context) {
  std::unique_lock lock(mutex_);
  if (spare_.empty()) {
    lock.unlock();
    return create(context);
  }
  OwnedEvent event = std::move(spare_.back());
  spare_.pop_back();
  return event;
}

void EventPool::give_back(OwnedEvent event) {
  constexpr std::size_t max_spare = 4096;
  const std::lock_guard lock(mutex_);
  if (spare_.size() < max_spare) spare_.push_back(std::move(event));
}

EventFence::~EventFence() {
  if (home_ != nullptr) home_->give_back(std::move(event_));
}

bool EventFence::is_of(const Context& context) const noexcept {
  return event_.context() == static_cast<const CudaContext&>(context).handle();
}

void EventFence::hold_back(CUstream stream) const noexcept {
  if (event_.get() == nullptr || passed()) return;
  if (driver().cuStreamWaitEvent(stream, event_.get(), 0) != CUDA_SUCCESS) block();
}

void EventFence::block() const noexcept {
  // An error here is a lost context, where nothing runs any more.
  if (event_.get() != nullptr)
    in_scope_if_possible(nullptr, [&] { driver().cuEventSynchronize(event_.get()); });
}

bool EventFence::query(Failure& fault) {
  if (event_.get() == nullptr) {
    fault = fault_;
    return true;
  }
  CUresult result = CUDA_SUCCESS;
  in_scope_if_possible(nullptr, [&] {
    result = driver().cuEventQuery(event_.get());
    if (result != CUDA_SUCCESS && result != CUDA_ERROR_NOT_READY)
      result = driver().cuEventSynchronize(event_.get());
  });
  if (result == CUDA_ERROR_NOT_READY) return false;
  if (result != CUDA_SUCCESS) fault = lost(result, "cuEventSynchronize");
  return true;
}

Failure lost(CUresult result, const char* call) {
  return make_failure(Errc::device_lost, "{}", failure_of(result, call)->what());
}

}  // namespace peerlane::backend::cuda
