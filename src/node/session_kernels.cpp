// Kernels, and their launches.
#include <boost/container/small_vector.hpp>

#include "node/session.hpp"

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

}  // namespace

void Session::check_may_run(const Device& device) const {
  if (!node_.config.allow_host_kernels && node_.config.runtime.devices[device.index()] == "host")
    raise(Errc::unauthorized,
          "a kernel on a host device is native code in the node's process, and this node refuses "
          "those; set \"allow_host_kernels\" in its configuration");
}

std::vector<Kernel> Session::compile(const Device& device, const KernelSource& source,
                                     const std::vector<std::string>& entries) const {
  const std::vector<std::string>& folders = node_.config.include_paths;
  backend::Unit unit{source, entries, number_, folders};
  std::ranges::copy(folders, std::back_inserter(unit.source.include_paths));
  return detail::named("compile", [&] {
    return detail::Handles::kernels(node_.hosting->compile_unit(device.index(), std::move(unit)),
                                    entries.size());
  });
}

void Session::build(Decoder& in) {
  const Device& device = device_in(in);
  check_may_run(device);
  const auto entries = in.next<std::vector<std::string>>();
  const bool compiles = request_.type == client::Type::compile;
  KernelSource source;
  std::string code;
  compiles ? in(source) : in(code);
  if (entries.empty()) raise(Errc::invalid_argument, "the list of entries is empty; name a kernel");

  handles_.reserve_kernels(entries.size());
  const std::shared_ptr<std::size_t> reserved(new std::size_t(entries.size()),
                                              [this](const std::size_t* left) {
                                                handles_.release_kernels(*left);
                                                delete left;
                                              });
  aside([this, serial = request_.serial, &device, entries, compiles, source = std::move(source),
         code = std::move(code), reserved] {
    const std::size_t count = std::exchange(*reserved, 0);
    if (const Failure failure = attempt([&] {
          handles_.add(serial,
                       compiles ? compile(device, source, entries)
                                : device.load({.code = std::as_bytes(std::span(code))}, entries));
        })) {
      handles_.release_kernels(count);
      raise(failure);
    }
    return std::string();
  });
}

void Session::launch(Decoder& in) {
  const Device& device = device_in(in);
  check_may_run(device);
  const std::uint64_t module = in.next();
  const Kernel kernel = handles_.kernel(module, in.next());
  const auto shape = in.next<Shape>();
  const auto grid_ref = in.next<client::Ref>();
  const Buffer grid = grid_ref.handle != 0 ? handles_.buffer(grid_ref) : Buffer();

  const std::size_t count = in.count();
  require_form(count <= max_arguments, "the list of arguments");
  boost::container::small_vector<Given, 8> given(count);
  boost::container::small_vector<detail::Argument, 8> arguments(count);
  for (std::size_t i = 0; i < count; ++i) {
    detail::Argument& argument = arguments[i];
    std::uint64_t use = 0;
    in(argument.kind, use);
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
      const auto value = in.next<std::string_view>();
      argument.value = value.data();
      argument.size = value.size();
    }
    require_form(!is_one_of(argument.kind, {'I', 'F'}) || (!is_buffer && argument.size == 8),
                 "a number without a type");
    if (!is_buffer) continue;
    if ((use & client::with_element) != 0) in(argument.element.code, argument.element.bytes);
    argument.passed = argument.touched = &(given[i].passed = buffer_in(in));
    if ((use & client::with_view) != 0 || is_tensor)
      argument.touched = &(given[i].touched = buffer_in(in));
    if (!is_tensor) continue;
    argument.tensor = (given[i].tensor = std::make_unique<Tensor>()).get();
    in(given[i].tensor->shape, given[i].tensor->strides);
  }
  submit(Result::nothing, [&] {
    return detail::Handles::launch(device, kernel, grid_ref.handle != 0 ? &grid : nullptr, shape,
                                   {arguments.data(), arguments.size()});
  });
}

void Session::make_tensor_map(Decoder& in) {
  const Buffer buffer = buffer_in(in);
  auto spec = in.next<TensorMapSpec>();
  const std::uint64_t format = in.next();
  require_form(format <= 2, "the tensor map");
  if (format == 1) spec.format.emplace<Im2col>();
  if (format == 2) spec.format.emplace<WideIm2col>();
  std::visit([&](auto& fields) { in(fields); }, spec.format);
  answer(std::string(client::text_of(buffer.device().tensor_map(buffer, spec).encoded())));
}

}  // namespace peerlane::node
