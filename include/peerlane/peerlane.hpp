// The whole public API.
#pragma once

#include <peerlane/buffer.hpp>
#include <peerlane/builtins.hpp>
#include <peerlane/bytes.hpp>
#include <peerlane/connect.hpp>
#include <peerlane/data_type.hpp>
#include <peerlane/device.hpp>
#include <peerlane/device_info.hpp>
#include <peerlane/error.hpp>
#include <peerlane/future.hpp>
#include <peerlane/kernel.hpp>
#include <peerlane/launch.hpp>
#include <peerlane/limits.hpp>
#include <peerlane/memory.hpp>
#include <peerlane/one_sided.hpp>
#include <peerlane/peers.hpp>
#include <peerlane/plan.hpp>
#include <peerlane/profile.hpp>
#include <peerlane/runtime.hpp>
#include <peerlane/shapes.hpp>
#include <peerlane/status.hpp>
#include <peerlane/stream.hpp>
#include <peerlane/tensor.hpp>
#include <peerlane/tensor_map.hpp>
#include <peerlane/timeout.hpp>
#include <peerlane/transfer.hpp>
