"""The public functions. Each validates its arguments, calls the packages below, and builds a result."""
