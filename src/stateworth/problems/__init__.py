"""Finite Markov decision processes and Gymnasium environments, and the loaders that build them."""
