peerlane_library(peerlane_views
  SOURCES area.cpp footprint.cpp manifest.cpp selection.cpp views.cpp
  USES peerlane_base)
