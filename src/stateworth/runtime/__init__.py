"""Infrastructure with no reinforcement learning in it: compilation, random numbers, threads, spill files."""
