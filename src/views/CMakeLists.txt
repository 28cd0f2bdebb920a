peerlane_library(peerlane_views
  SOURCES area.cpp footprint.cpp held_view.cpp layout.cpp manifest.cpp selection.cpp views.cpp
  USES peerlane_base)
