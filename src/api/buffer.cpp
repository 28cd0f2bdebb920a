#include <peerlane/buffer.hpp>

#include "api/handles.hpp"
#include "views/views.hpp"

namespace peerlane {

using detail::Handles;
using detail::named;

namespace {

using Memories = detail::Layout::Memories;

/// The addresses of `bytes`, if they lie in order without a gap.
std::optional<Extent> one_run(const Selection& bytes) {
  Extent run{bytes.rows_at(0).begin, bytes.rows_at(0).begin};
  while (run.size() < bytes.size()) {
    const Rows next = bytes.rows_at(run.size());
    if (next.begin != run.end) return {};
    run.end += next.width;
  }
  return run;
}

/// The one of `own` and `others` that holds all of `run`, or null.
std::shared_ptr<detail::Memory> holder_of(Extent run, const std::shared_ptr<detail::Memory>& own,
                                          const Memories* others) {
  if (own->extent.contains(run)) return own;
  const auto* const other = detail::find_holder(run, others);
  return other != nullptr ? *other : nullptr;
}

/// Takes one of `all` for the buffer's own, and returns the others.
std::shared_ptr<const Memories> split_off(Memories all, std::shared_ptr<detail::Memory>& own) {
  std::sort(all.begin(), all.end(), [](const auto& a, const auto& b) {
    return std::tie(a->extent.begin, a) < std::tie(b->extent.begin, b);
  });
  all.erase(std::unique(all.begin(), all.end()), all.end());
  own = std::move(all.back());
  all.pop_back();
  return all.empty() ? nullptr : std::make_shared<const Memories>(std::move(all));
}

}  // namespace

Buffer Handles::buffer(std::shared_ptr<Memory> memory,
                       std::shared_ptr<const Layout::Memories> others, Selection bytes) {
  Buffer view = buffer(std::move(memory), bytes.size());
  if (bytes.size() == 0) return view;
  if (const std::optional<Extent> run = one_run(bytes)) {
    if (auto holder = holder_of(*run, view.memory_, others.get())) {
      view.offset_ = run->begin - holder->extent.begin;
      view.memory_ = std::move(holder);
      return view;
    }
  }
  // An operation holds each allocation, so a small part of a long list keeps only its own.
  if (others && bytes.runs() < others->size() / 2) {
    Memories holders;
    bytes.for_each_run(
        [&](Extent run) { holders.push_back(holder_of(run, view.memory_, others.get())); });
    others = split_off(std::move(holders), view.memory_);
    // No pattern reaches outside the allocations of a view that has it.
    ViewBuilder own_runs(~std::uint64_t{0});
    own_runs.add(bytes, false);
    bytes = std::move(own_runs).finish();
  }
  view.layout_ = std::make_shared<const Layout>(std::move(bytes), std::move(others));
  return view;
}

Device Buffer::device() const {
  return named("device", [&] {
    const detail::Memory& memory = *Handles::view(*this).memory;
    return Handles::device(memory.service, memory.device);
  });
}

void* Buffer::address() const noexcept {
  if (layout_) return pointer_to(layout_->selection.part(0, 1).rows_at(0).begin);
  return memory_ ? pointer_to(memory_->extent.begin + offset_) : nullptr;
}

Buffer Buffer::slice(std::uint64_t offset, std::uint64_t bytes) const {
  detail::check_slice(offset, bytes, size());
  if (layout_)
    return Handles::buffer(memory_, layout_->others, layout_->selection.part(offset, bytes));
  Buffer part = *this;
  part.offset_ += offset;
  part.size_ = bytes;
  return part;
}

Buffer Buffer::strided(const std::vector<std::uint64_t>& shape,
                       const std::vector<std::int64_t>& byte_strides, std::uint64_t element_bytes,
                       std::uint64_t origin) const {
  return named("strided", [&] {
    const Selection parent = Handles::view(*this).selection();
    return Handles::buffer(memory_, layout_ ? layout_->others : nullptr,
                           strided_view(parent, shape, byte_strides, element_bytes, origin,
                                        memory_->service->piece_limit()));
  });
}

Buffer Buffer::blocks(std::uint64_t block_bytes, std::vector<std::uint64_t> indices) const {
  return named("blocks", [&] {
    const Selection parent = Handles::view(*this).selection();
    return Handles::buffer(
        memory_, layout_ ? layout_->others : nullptr,
        blocks_view(parent, block_bytes, std::move(indices), memory_->service->piece_limit()));
  });
}

Buffer Buffer::ranges(const std::vector<std::uint64_t>& offsets,
                      const std::vector<std::uint64_t>& sizes) const {
  return named("ranges", [&] {
    const Selection parent = Handles::view(*this).selection();
    return Handles::buffer(memory_, layout_ ? layout_->others : nullptr,
                           ranges_view(parent, offsets, sizes, memory_->service->piece_limit()));
  });
}

Buffer concat(std::span<const Buffer> views) {
  return named("concat", [&] {
    if (views.empty())
      raise(Errc::invalid_argument,
            "there are no views, and so no device; give one, which may be empty");
    const Device device = views[0].device();
    const detail::Memory& first = *Handles::memory(views[0]);
    if (views.size() == 1) return views[0];

    ViewBuilder builder(first.service->piece_limit());
    detail::Layout::Memories memories;
    const detail::Memory* previous = nullptr;
    for (const Buffer& each : views) {
      const detail::View view = Handles::view(each, device);
      if (view.memory->in_place != first.in_place)
        raise(Errc::invalid_argument, "of views 0 and {}, only one is pinned; move them separately",
              &each - views.data());
      if (view.extent.empty()) continue;
      const auto* const others = view.layout != nullptr ? view.layout->others.get() : nullptr;
      builder.add(view.selection(), others == nullptr && view.memory == previous);
      if (view.memory != previous) memories.push_back(Handles::memory(each));
      if (others != nullptr) memories.insert(memories.end(), others->begin(), others->end());
      previous = others == nullptr ? view.memory : nullptr;
    }
    if (memories.empty()) return views[0];
    std::shared_ptr<detail::Memory> own;
    auto others = split_off(std::move(memories), own);
    return Handles::buffer(std::move(own), std::move(others), std::move(builder).finish());
  });
}

std::span<std::byte> Buffer::in_place() const {
  return named("in_place", [&] {
    if (!Handles::view(*this).memory->is_here())
      raise(Errc::invalid_argument, "the buffer is on a node, which is another process; read it");
    if (!Handles::view(*this).memory->in_place || !contiguous()) {
      raise(
          Errc::invalid_argument,
          "the buffer is scattered, or in a GPU's memory; read it, or allocate it with `.pinned = "
          "true`");
    }
    return std::span(static_cast<std::byte*>(address()), size_);
  });
}

void Buffer::clear_failure() const {
  named("clear_failure", [&] {
    const detail::View view = Handles::view(*this);
    detail::Recording::refused_by(*view.memory->service).clear_failure(view);
  });
}

}  // namespace peerlane
