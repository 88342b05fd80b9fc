"""What a run leaves behind: the result and its folder."""
