"""WeightSync. docs/weight-sync.md has its contracts."""
