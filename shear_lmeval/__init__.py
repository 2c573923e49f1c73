"""Hidden-state steering and subthought voting for lm-evaluation-harness.

Python runs this file at every start (see `_autoload`), so it must import nothing.
"""
