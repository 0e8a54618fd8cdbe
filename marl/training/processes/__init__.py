"""Worker processes on this machine, for sweeps and for populations that cannot be vectorised."""
