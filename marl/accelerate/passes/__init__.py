"""Graph rewrites that shorten compilation or speed up the compiled code. `pipeline` runs them in order."""
