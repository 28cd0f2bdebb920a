#pragma once

#include <map>

#include "transfer/transports/ipc/claims.hpp"
#include "transfer/transports/ipc/exporter.hpp"

namespace peerlane::transfer {

/// The exposures that a neighbour may map, and then access with no work of this side's. Guarded by
/// its peer's lock.
class Grants {
 public:
  Grants(Link& link, Exporter& exporter, Claims& claims)
      : link_(link), exporter_(exporter), claims_(claims) {}

  [[nodiscard]] bool has(std::uint64_t id) const { return grants_.contains(id); }
  /// For one that the neighbour can map. Without a free claim it does nothing.
  void add(const ExposurePtr& exposure);
  void withdraw(std::uint64_t id);
  /// For an ask in its name.
  [[nodiscard]] std::optional<Exporter::Source> source_of(std::uint64_t id) const;
  void close();

 private:
  struct Grant {
    ExposurePtr exposure;
    Place place;
    std::uint64_t claim = 0;
    Exporter::Holds segments;
  };

  Link& link_;
  Exporter& exporter_;
  Claims& claims_;
  std::map<std::uint64_t, Grant> grants_;  ///< By exposure.
};

}  // namespace peerlane::transfer
