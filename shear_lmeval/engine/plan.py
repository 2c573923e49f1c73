"""One pass's attention as a list of work, in one array of integers. Made once, used by every layer.

A sequence's blocks are cut into *chunks*. A *pair* is a token and a chunk that it reads, and gives one *part*
of that token's output. A *tile* is some pairs that read the same blocks, which then come from memory once:
the tokens of a prompt or a draft, or the forks and repeats that share a prefix.
"""

import numpy as np

from shear_lmeval.engine.request import Span
from shear_lmeval.engine.store import BLOCK

# The array begins with the offset of each of these sections, and then its own length.
(
    POSITIONS,  # by token
    STARTS,  # by token, and one more: its first part
    WRITES,  # (source, target) cells, as block * BLOCK + offset. A source of ~i is this pass's token i
    TILES,  # (first pair, pairs, offset among the tables, first block, last block)
    READERS,  # by pair: its token
    PARTS,  # by pair: its part
    TABLES,  # each sequence's block ids
) = range(7)
SHORTEST_CHUNK = 4  # blocks


def make_plan(spans: list[Span], copies: dict[int, int], tile_tokens: int, splits: int) -> np.ndarray:
    """The plan has at most `splits` more pairs than tokens."""
    tables = [span.job.blocks for span in spans]
    lengths = np.array([len(span.tokens) for span in spans])
    sizes = np.array([len(table) for table in tables])
    blocks, ends = np.concatenate(tables), np.cumsum(lengths)
    tokens = np.arange(ends[-1])
    positions = tokens + np.repeat(np.array([span.start for span in spans]) + lengths - ends, lengths)
    begins = np.cumsum(sizes) - sizes
    table = np.repeat(begins, lengths)
    newest = positions // BLOCK

    cells = blocks[table + newest] * BLOCK + positions % BLOCK
    writes = np.stack([~tokens, cells], 1)
    if copies:  # their sources may be computed in this very pass
        fresh = dict(zip(cells.tolist(), writes[:, 0].tolist(), strict=True))
        writes = np.concatenate([writes, [(fresh.get(old, old), new) for new, old in copies.items()]])

    # Half the splits share out the work. The rest, if they suffice, cut wherever sequences part.
    length = max(SHORTEST_CHUNK, -(-2 * int(newest.sum()) // splits))
    even = (np.arange(len(blocks)) - np.repeat(begins, sizes)) % length == 0
    parting = np.diff(np.bincount(blocks)[blocks], prepend=0) != 0
    for cut in (even | parting, even):
        bounds = np.append(np.flatnonzero(cut), len(blocks))
        oldest = np.searchsorted(bounds, table)
        counts = np.searchsorted(bounds, table + newest, "right") - oldest
        if counts.sum() <= len(tokens) + splits:
            break
    starts = np.concatenate([[0], np.cumsum(counts)])
    reader = np.repeat(tokens, counts)
    pairs = np.arange(len(reader))
    chunk = oldest[reader] + pairs - starts[reader]
    first = bounds[chunk] - table[reader]
    last = np.minimum(bounds[chunk + 1] - 1 - table[reader], newest[reader])

    # Sequences share only prefixes, so two pairs that end in the same block read the same blocks.
    end = blocks[table[reader] + last]
    parts = np.argsort(end, kind="stable")
    end = end[parts]
    heads = np.flatnonzero((pairs - np.searchsorted(end, end)) % tile_tokens == 0)
    lead = parts[heads]
    tiles = np.stack(
        [heads, np.diff(heads, append=len(pairs)), table[reader[lead]], first[lead], last[lead]], 1
    )

    sections = [positions, starts, writes.ravel(), tiles.ravel(), reader[parts], parts, blocks]
    offsets = np.cumsum([len(sections) + 1, *map(len, sections)])
    return np.concatenate([offsets, *sections], dtype=np.int32)


def section(plan: np.ndarray, name: int) -> np.ndarray:
    return plan[plan[name] : plan[name + 1]]
