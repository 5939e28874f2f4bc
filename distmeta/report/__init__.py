"""One HTML page about runs. It reads their files, and needs no JAX."""
