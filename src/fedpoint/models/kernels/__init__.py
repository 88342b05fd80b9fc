"""Triton kernels for layers whose lanes each have their own weights. Imported only on a GPU.

vmap would turn such a convolution into a grouped one, with a transposed copy on either side. Here images are
`[lanes, rows, channels, height, width]` with the channels last in memory, from one layer to the next.
"""
