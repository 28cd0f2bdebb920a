// Names in `peerlane::detail` are not part of the API.
#pragma once

namespace peerlane::detail {

class Completion;
class Layout;
class Memory;
class Planned;
class Program;
class Service;
class Stopwatch;
struct Exposed;
struct Handles;

}  // namespace peerlane::detail
