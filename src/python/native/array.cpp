#include "python/native/array.hpp"

#include "python/native/recorder.hpp"

#include <algorithm>
#include <string_view>

#include "api/handles.hpp"

namespace peerlane::python {
namespace {

/// Its bytes in logical order. It takes the array's owner. If that is a scattered view, `storage`,
/// unless null, gets its parent.
Buffer wrap_foreign(Foreign& array, const Place& place, Use use, Buffer* storage = nullptr) {
  if (array.on_host != place.is_host) {
    raise(Errc::invalid_argument, "the array is {}, and the device is {}; {}",
          array.on_host ? "in host memory" : "on a GPU", place.device.info().name,
          array.on_host ? "use a `host` device, or write()" : "use that GPU's device");
  }
  // An array that is only passed to a call is let go once that has settled.
  const auto wrap = [&](Address start, std::uint64_t bytes) {
    return detail::Handles::wrap(place.device, pointer_to(start), bytes, std::move(array.owner),
                                 use == Use::keep || Recorder::of(place) != nullptr);
  };
  if (array.contiguous()) return wrap(array.first, array.size());

  std::uint64_t below = 0;
  std::uint64_t above = array.element_bytes;
  for (std::size_t i = 0; i < array.shape.size(); ++i) {
    const std::int64_t stride = array.strides[i];
    (stride < 0 ? below : above) +=
        (array.shape[i] - 1) * static_cast<std::uint64_t>(std::abs(stride));
  }
  const Buffer parent = wrap(array.first - below, below + above);
  if (storage != nullptr) *storage = parent;
  return parent.strided({array.shape.begin(), array.shape.end()},
                        {array.strides.begin(), array.strides.end()}, array.element_bytes, below);
}

bool is_list(nb::handle given) { return PyList_Check(given.ptr()) || PyTuple_Check(given.ptr()); }

/// Whether it is a `collections.abc.Mapping`.
bool is_dict(nb::handle given) {
  return PyType_HasFeature(Py_TYPE(given.ptr()), Py_TPFLAGS_MAPPING) != 0;
}

/// Of anything but a list or a dict.
Operand single_operand(nb::handle given, const Place& place, Use use) {
  const auto checked = [&](Operand found) {
    if (use == Use::write) check_writable(found.traits);
    return found;
  };
  if (const PyBuffer* buffer = instance<PyBuffer>(given))
    return checked({buffer->buffer, buffer->traits});
  if (const PyTensor* tensor = instance<PyTensor>(given))
    return checked({tensor->tensor.view, tensor->traits});
  Foreign array = describe(given);
  if (array.first == 0 && array.size() > 0)
    raise(Errc::invalid_argument, "this {} has no memory of its own; pass the array that it wraps",
          Py_TYPE(given.ptr())->tp_name);
  return checked({wrap_foreign(array, place, use), std::move(array.traits)});
}

/// Makes one operand of the items of a list or a dict.
class Parts {
 public:
  Parts(const Place& place, Use use, std::size_t count) : place_(place), use_(use) {
    buffers_.reserve(count);
    items_.reserve(count);
  }

  const Buffer& add(nb::handle given, std::string key = {}) {
    if (is_list(given) || is_dict(given))
      throw nb::type_error("a list or a dict of arrays cannot hold lists or dicts; flatten it");
    Operand part = single_operand(given, place_, use_);
    traits_.add(part.traits, part.buffer.size());
    items_.push_back({detail::Handles::view(part.buffer).selection(), part.traits.manifest.element,
                      std::move(key)});
    return buffers_.emplace_back(std::move(part.buffer));
  }

  Operand join(Manifest::Form form) && {
    Operand whole{buffers_.empty() ? place_.device.allocate(0) : concat(buffers_),
                  std::move(traits_).take()};
    whole.traits.manifest.list = Manifest::of(items_, form).list;
    return whole;
  }

 private:
  const Place& place_;
  Use use_;
  std::vector<Buffer> buffers_;
  std::vector<Manifest::Item> items_;
  JoinedTraits traits_;
};

Operand list_operand(nb::handle list, const Place& place, Use use) {
  Parts parts(place, use, nb::len(list));
  for (const nb::handle item : list) parts.add(item);
  return std::move(parts).join(Manifest::Form::list);
}

/// By the UTF-8 bytes of their keys.
std::vector<std::pair<std::string, nb::object>> sorted_items(nb::handle dict) {
  std::vector<std::pair<std::string, nb::object>> items;
  for (const nb::handle item : call_python(dict.attr("items"))) {
    auto& [key, value] = items.emplace_back();
    if (!nb::try_cast(nb::object(item[0]), key)) {
      throw nb::type_error(
          fmt::format("a dict has the key {}; give it keys that are str", nb::repr(item[0]).c_str())
              .c_str());
    }
    value = item[1];
  }
  std::ranges::sort(items, {}, [](const auto& item) { return std::string_view(item.first); });
  return items;
}

Operand dict_operand(nb::handle dict, const Place& place, Use use) {
  const auto items = sorted_items(dict);
  Parts parts(place, use, items.size());
  for (const auto& item : items) {
    const auto named = [&](const char* text) {
      return fmt::format("in {}: {}", quote(item.first), text);
    };
    try {
      detail::Handles::view(parts.add(item.second, item.first), place.device);
    } catch (const Error& error) {
      throw Error(error.code(), named(error.what()));
    } catch (const nb::builtin_exception& error) {
      throw nb::builtin_exception(error.type(), named(error.what()).c_str());
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
      const std::string text = named(nb::str(error.value()).c_str());
      if (error.matches(PyExc_TypeError)) throw nb::type_error(text.c_str());
      throw Error(Errc::invalid_argument, text);
    }
  }
  return std::move(parts).join(Manifest::Form::dict);
}

Operand any_operand(nb::handle given, const Place& place, Use use) {
  if (is_list(given)) return list_operand(given, place, use);
  return is_dict(given) ? dict_operand(given, place, use) : single_operand(given, place, use);
}

}  // namespace

PyTensor import_array(nb::handle array, const PlacePtr& place) {
  Foreign found = describe(array);
  PyTensor result{place, {}, std::move(found.traits)};
  Tensor& tensor = result.tensor;
  tensor.view = wrap_foreign(found, *place, Use::keep, &tensor.storage);
  if (found.contiguous()) tensor.storage = tensor.view;
  tensor.shape.assign(found.shape.begin(), found.shape.end());
  tensor.strides.assign(found.strides.begin(), found.strides.end());
  return result;
}

PyBuffer wrapped(nb::handle given, const PlacePtr& place) {
  Operand found = any_operand(given, *place, Use::keep);
  if (attempt([&] { detail::Handles::view(found.buffer, place->device); })) {
    std::ignore = place->device.index();  // After a fork, this says so.
    raise(Errc::invalid_argument,
          "wrap: the buffer belongs to another runtime or device; copy it over, or share its "
          "memory with wrap(buffer.address(), buffer.size(), buffer) and order the work of the two "
          "yourself");
  }
  return {place, std::move(found.buffer), std::move(found.traits)};
}

Operand operand(nb::handle given, const PlacePtr& place, Use use, Ordering& ordering) {
  Operand found = any_operand(given, *place, use);
  ordering.follow(found.traits, *place);
  return found;
}

}  // namespace peerlane::python
