"""Graphs whose nodes are numbered already: arrays in memory or in files, and PyG's `Data`."""
