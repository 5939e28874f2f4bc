"""Divides labelled examples into splits, and draws episodes from them."""
