#include "client/remote_memory.hpp"

#include "views/views.hpp"

namespace peerlane::client {
namespace {

struct RemoteView {
  Handle handle;
  std::uint64_t offset;  ///< Of the layout's bytes, in what the node has made.
};

std::string describe_lattice(const RemoteMemory& memory, const Pattern& lattice) {
  std::vector<std::uint64_t> shape;
  std::vector<std::int64_t> strides;
  for (const auto& dimension : lattice.dimensions) {
    shape.insert(shape.begin(), dimension.count);
    strides.insert(strides.begin(), dimension.stride);
  }
  const Extent bounds = bounds_of(lattice);
  return encoded(memory.ref_of(bounds), shape, strides, lattice.run_bytes,
                 lattice.origin - bounds.begin);
}

std::string describe_runs(detail::View view) {
  std::vector<Ref> runs;
  const detail::Layout::Memories* const others = view.layout->others.get();
  view.layout->selection.for_each_run([&](Extent run) {
    const detail::Memory* holder = view.memory;
    if (!holder->extent.contains(run)) holder = detail::find_holder(run, others)->get();
    runs.push_back(static_cast<const RemoteMemory*>(holder)->ref_of(run));
  });
  return encoded(runs);
}

std::shared_ptr<void> make_on_node(Link& link, detail::View view) {
  const RemoteMemory& memory = remote_memory(view);
  const Selection& bytes = view.layout->selection;
  const Pattern& pattern = *bytes.pattern;
  RequestPtr made;
  if (!pattern.is_table()) {
    made = link.call(Type::strided, describe_lattice(memory, pattern));
  } else if (pattern.of_blocks && bytes.size() == pattern.size &&
             pattern.origin >= memory.extent.begin) {
    made = link.call(Type::blocks, encoded(memory.ref_of({pattern.origin, memory.extent.end}),
                                           pattern.run_bytes, pattern.places));
  } else {
    made = link.call(Type::concat, describe_runs(view));
  }
  return std::shared_ptr<RemoteView>(new RemoteView{{memory.service, link, made->serial},
                                                    pattern.is_table() ? 0 : bytes.range.begin});
}

}  // namespace

Ref ref_of(Link& link, detail::View view) {
  if (view.layout == nullptr) return remote_memory(view).ref_of(view.extent);
  if (!link.is_open()) return {};  // The request fails as any other does.
  const auto& known =
      *static_cast<const RemoteView*>(view.layout->twin([&] { return make_on_node(link, view); }));
  return {known.handle.number, known.offset, view.extent.size()};
}

}  // namespace peerlane::client
