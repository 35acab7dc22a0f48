"""How many keys a query sees under the masks that fused attention kernels skip."""

from collections.abc import Sequence

import numpy as np

NO_WINDOW = (-1, -1)


def keys_per_query(
    queries: Sequence[int], keys: Sequence[int], causal: bool, window: Sequence[int] = NO_WINDOW
) -> float:
    """The mean over sequences of these lengths, whose last query lines up with their last key.

    `window` is how far a query looks back and ahead. Negative means without limit.
    """
    query_counts, key_counts = np.asarray(queries), np.asarray(keys)
    lengths = np.repeat(key_counts, query_counts)
    places = np.arange(len(lengths)) + np.repeat(key_counts - np.cumsum(query_counts), query_counts)
    back, ahead = window[0], 0 if causal else window[1]
    first = np.maximum(places - back, 0) if back >= 0 else 0
    stop = np.minimum(places + ahead + 1, lengths) if ahead >= 0 else lengths
    return round(float(np.maximum(stop - first, 0).sum()) / max(len(lengths), 1), 2)
