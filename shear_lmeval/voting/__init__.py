"""Subthought voting and its control, self-consistency."""
