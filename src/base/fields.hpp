// The fields of the public structs that are nothing but numbers, for code that treats all alike.
#pragma once

#include <peerlane/limits.hpp>
#include <peerlane/memory.hpp>
#include <peerlane/status.hpp>

#include <boost/describe.hpp>
#include <boost/mp11/algorithm.hpp>
#include <string_view>
#include <tuple>

namespace peerlane {

BOOST_DESCRIBE_STRUCT(Stats, (),
                      (pending, succeeded, failed, failed_turns, direct_bytes, staged_bytes,
                       bytes_in_use, bytes_reserved, compiles, cache_hits, view_uploads, tcp_bytes,
                       connected_peers, ipc_bytes, ucx_bytes, ipc_mappings))
BOOST_DESCRIBE_STRUCT(Limits, (),
                      (pending_operations, pending_write_bytes, failed_turns, device_pool_bytes,
                       pinned_pool_bytes, staging_bytes, pending_conflicts, kernel_cache_bytes,
                       view_pieces, copy_sms, view_table_bytes, peers, message_bytes,
                       peer_connections, ipc_mappings, kept_buffers))
BOOST_DESCRIBE_STRUCT(Alignment, (), (device, pinned))

template <class Struct>
constexpr bool lists_all_numbers =
    sizeof(Struct) ==
    sizeof(std::uint64_t) *
        boost::mp11::mp_size<
            boost::describe::describe_members<Struct, boost::describe::mod_public>>::value;
static_assert(lists_all_numbers<Stats> && lists_all_numbers<Limits> && lists_all_numbers<Alignment>,
              "a field is missing above");

/// Calls `take` with a descriptor of each field, in their order. That has its `name` and `pointer`.
template <class Struct, class Take>
decltype(auto) with_fields(Take take) {
  using Fields = boost::describe::describe_members<Struct, boost::describe::mod_public>;
  return std::apply(take, boost::mp11::mp_rename<Fields, std::tuple>());
}

/// Calls `visit(name, field)` for each.
template <class Struct, class Visit>
void for_each_field(Struct& numbers, Visit visit) {
  with_fields<Struct>(
      [&](auto... field) { (visit(std::string_view(field.name), numbers.*field.pointer), ...); });
}

}  // namespace peerlane
