"""Rewrites of Dynamo's and ATen's graphs, ahead of lowering."""
