# The node service.
