#pragma once

namespace peerlane {

/// A floating-point type to compute with. May gain members.
enum class DataType { f32, f16, bf16 };

}  // namespace peerlane
