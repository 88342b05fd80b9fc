"""Triton kernels for layers whose lanes each have their own weights. Imported only on a GPU.

vmap would turn such a convolution into a grouped one, with a transposed copy on either side. Here images are
`[lanes, rows, channels, height, width]` with the channels last in memory, from one layer to the next.
"""

OPTIONS = frozendict(enable_fp_fusion=True)
"""For every launch. Triton warns of a change to its default unless this is given."""
