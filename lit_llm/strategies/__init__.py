"""Lightning strategy plugins, and the ways in which their processes are started."""
