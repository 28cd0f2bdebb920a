#include "transfer/view_tables.hpp"

#include <algorithm>

#include "base/thread.hpp"
#include "memory/host_block.hpp"

namespace peerlane::transfer {

ViewTables::ViewTables(const std::shared_ptr<backend::Context>& context, std::uint64_t limit_bytes)
    : context_(*context),
      device_(std::make_shared<memory::Pool>(context, backend::Space::device, limit_bytes, 256)),
      pinned_(std::make_shared<memory::Pool>(context, backend::Space::pinned, limit_bytes, 256)) {}

std::shared_ptr<void> ViewTables::take(const std::shared_ptr<memory::Pool>& pool,
                                       std::uint64_t bytes) {
  const Address block = pool->allocate(bytes);
  return memory::hold(pool, block != 0 ? block : pool->squeeze_in(bytes));
}

Address ViewTables::provide(backend::Stream& stream, const Selection& view) {
  if (!view.pattern || !view.pattern->is_table()) return 0;
  const Pattern& pattern = *view.pattern;
  const std::lock_guard lock(pattern.kept_mutex);
  auto kept = std::find_if(pattern.kept.begin(), pattern.kept.end(),
                           [&](const auto& entry) { return entry.first == this; });
  const bool is_new = kept == pattern.kept.end();
  if (is_new) {
    const auto drop = [birthplace = Birthplace()](Table* table) {
      if (!birthplace.forked()) delete table;
    };
    kept =
        pattern.kept.emplace(kept, this, std::shared_ptr<Table>(new Table(upload(pattern)), drop));
  }
  auto& table = *static_cast<Table*>(kept->second.get());
  if (Failure fault; table.arrived && !is_new && table.arrived->poll(fault)) table.arrived.reset();
  if (table.arrived) stream.wait(table.arrived);
  return address_of(table.memory.get());
}

ViewTables::Table ViewTables::upload(const Pattern& pattern) {
  for (Failure fault; !sources_.empty() && sources_.front().arrived->poll(fault);)
    sources_.pop_front();
  const std::uint64_t bytes =
      (pattern.places.size() + pattern.starts.size()) * sizeof(std::uint64_t);
  std::shared_ptr<void> source = take(pinned_, bytes);
  if (!source) {
    raise(Errc::out_of_memory,
          "there is no room for a view's table of {} bytes; drop views, or raise "
          "limits.view_table_bytes from {}",
          bytes, pinned_->limit());
  }
  std::copy(pattern.starts.begin(), pattern.starts.end(),
            std::copy(pattern.places.begin(), pattern.places.end(),
                      static_cast<std::uint64_t*>(source.get())));
  ++uploads_;
  Table table{take(device_, bytes), {}};
  if (!table.memory)
    return {std::move(source), {}};  // Slower to read, but a full GPU can still copy.

  if (!stream_) stream_ = context_.make_stream([] {});
  const Address start = address_of(source.get());
  stream_->copy(address_of(table.memory.get()), {start, start + bytes}, {&context_, nullptr});
  table.arrived = stream_->record();
  sources_.push_back({std::move(source), table.arrived});
  return table;
}

void ViewTables::trim() noexcept {
  device_->trim();
  pinned_->trim();
}

void ViewTables::close() noexcept {
  sources_.clear();
  stream_.reset();
}

}  // namespace peerlane::transfer
