"""Matrices whose principal subspace is to be learned."""
