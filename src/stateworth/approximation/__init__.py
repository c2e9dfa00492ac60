"""Function approximation: the encoding of feature columns, and a small compiled neural network."""
