// Kernels, and their launches.
#include <boost/container/small_vector.hpp>

#include "node/request.hpp"

namespace peerlane::node {
namespace {

using detail::Kind;

/// A kernel's parameters take 32 KiB at most.
constexpr std::size_t max_arguments = 32 << 10;

/// What an argument points to.
struct Given {
  Buffer passed;
  Buffer touched;
  std::unique_ptr<Tensor> tensor;
};

template <class Enum>
bool is_one_of(Enum value, std::initializer_list<int> numbers) {
  return std::ranges::count(numbers, static_cast<int>(value)) > 0;
}

void require_form(bool holds, const char* what) {
  if (!holds)
    raise(Errc::invalid_argument, "{} is of no known form; see the node's protocol", what);
}

void check_may_run(const NodeState& node, const Device& device) {
  if (!node.config.allow_host_kernels && node.config.runtime.devices[device.index()] == "host")
    raise(Errc::unauthorized,
          "a kernel on a host device is native code in the node's process, and this node refuses "
          "those; set \"allow_host_kernels\" in its configuration");
}

std::vector<Kernel> compile(const NodeState& node, std::uint64_t client, const Device& device,
                            const KernelSource& source, const std::vector<std::string>& entries) {
  const std::vector<std::string>& folders = node.config.include_paths;
  backend::Unit unit{source, entries, client, folders};
  std::ranges::copy(folders, std::back_inserter(unit.source.include_paths));
  return detail::named("compile", [&] {
    return detail::Handles::kernels(node.hosting->compile_unit(device.index(), std::move(unit)),
                                    entries.size());
  });
}

}  // namespace

void serve_build(Request& request) {
  const Device& device = request.device();
  check_may_run(request.node, device);
  const auto entries = request.in.next<std::vector<std::string>>();
  const bool compiles = request.header.type == client::Type::compile;
  KernelSource source;
  std::string code;
  compiles ? request.in(source) : request.in(code);
  if (entries.empty()) raise(Errc::invalid_argument, "the list of entries is empty; name a kernel");

  HandleTable& handles = request.handles;
  handles.reserve_kernels(entries.size());
  const std::shared_ptr<std::size_t> reserved(new std::size_t(entries.size()),
                                              [&handles](const std::size_t* left) {
                                                handles.release_kernels(*left);
                                                delete left;
                                              });
  request.side_jobs.post(
      request.header.serial, [&handles, &node = request.node, client = request.responses.number,
                              serial = request.header.serial, &device, entries, compiles,
                              source = std::move(source), code = std::move(code), reserved] {
        const std::size_t count = std::exchange(*reserved, 0);
        if (const Failure failure = attempt([&] {
              handles.add(serial, compiles ? compile(node, client, device, source, entries)
                                           : device.load({.code = std::as_bytes(std::span(code))},
                                                         entries));
            })) {
          handles.release_kernels(count);
          raise(failure);
        }
        return std::string();
      });
}

void serve_launch(Request& request) {
  const Device& device = request.device();
  check_may_run(request.node, device);
  const std::uint64_t module = request.in.next();
  const Kernel kernel = request.handles.kernel(module, request.in.next());
  const auto shape = request.in.next<Shape>();
  const auto grid_ref = request.in.next<client::Ref>();
  const Buffer grid = grid_ref.handle != 0 ? request.handles.buffer(grid_ref) : Buffer();

  const std::size_t count = request.in.count();
  require_form(count <= max_arguments, "the list of arguments");
  boost::container::small_vector<Given, 8> given(count);
  boost::container::small_vector<detail::Argument, 8> arguments(count);
  for (std::size_t i = 0; i < count; ++i) {
    detail::Argument& argument = arguments[i];
    std::uint64_t use = 0;
    request.in(argument.kind, use);
    argument.reads = (use & client::reads) != 0;
    argument.writes = (use & client::writes) != 0;
    const bool is_value = (use & client::by_value) != 0;
    const bool is_buffer = argument.reads || argument.writes;
    const bool is_tensor = (use & client::as_tensor) != 0;
    require_form(is_one_of(argument.kind, {'p', 'f', 'i', 'a', 'o', 'I', 'F'}) &&
                     (is_value || is_buffer) && is_tensor == (argument.kind == Kind::array) &&
                     !(is_tensor && is_value),
                 "an argument");
    if (is_value) {
      const auto value = request.text();
      argument.value = value.data();
      argument.size = value.size();
    }
    require_form(!is_one_of(argument.kind, {'I', 'F'}) || (!is_buffer && argument.size == 8),
                 "a number without a type");
    if (!is_buffer) continue;
    if ((use & client::with_element) != 0)
      request.in(argument.element.code, argument.element.bytes);
    argument.passed = argument.touched = &(given[i].passed = request.buffer());
    if ((use & client::with_view) != 0 || is_tensor)
      argument.touched = &(given[i].touched = request.buffer());
    if (!is_tensor) continue;
    argument.tensor = (given[i].tensor = std::make_unique<Tensor>()).get();
    request.in(given[i].tensor->shape, given[i].tensor->strides);
  }
  request.submit(Request::Result::nothing, [&](detail::Tenant* tenant) {
    return detail::Handles::launch(device, kernel, grid_ref.handle != 0 ? &grid : nullptr, shape,
                                   {arguments.data(), arguments.size()}, tenant);
  });
}

void serve_tensor_map(Request& request) {
  const Buffer buffer = request.buffer();
  auto spec = request.in.next<TensorMapSpec>();
  const std::uint64_t format = request.in.next();
  require_form(format <= 2, "the tensor map");
  if (format == 1) spec.format.emplace<Im2col>();
  if (format == 2) spec.format.emplace<WideIm2col>();
  std::visit([&](auto& fields) { request.in(fields); }, spec.format);
  request.answer(std::string(client::text_of(buffer.device().tensor_map(buffer, spec).encoded())));
}

}  // namespace peerlane::node
