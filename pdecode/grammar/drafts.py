"""A constraint's part in a draft tree, on the host: it prunes the drafts, adds forced text, and masks every node.

`decoding/device_masks.py` does the same on the device, from tables.
"""

from collections import defaultdict

import numpy as np

from pdecode.grammar.cursor import Cursor, has_bit, only_token

_PRUNED = -1


def constrain_tree(
    cursor: Cursor, tokens: np.ndarray, parents: np.ndarray, slots: np.ndarray, masks: np.ndarray, room: int
) -> None:
    """Rewrites one row's tree in place. `slots` marks blocks of masks. No forced token stands deeper than `room`."""
    start, children = len(cursor.tokens), defaultdict[int, list[int]](list)
    for node in np.flatnonzero(~slots & (tokens >= 0)).tolist()[1:]:
        children[int(parents[node])].append(node)

    live, stack = np.zeros(len(tokens), bool), [(0, 0)]
    while stack:
        node, depth = stack.pop()
        cursor.back_to(start + max(depth - 1, 0))
        if depth:
            cursor.push(int(tokens[node]))
        live[node], masks[node] = True, cursor.mask()
        children[node] = [
            x for x in children[node] if has_bit(masks[node], int(tokens[x])) and tokens[x] not in cursor.stops
        ]
        stack += [(child, depth + 1) for child in children[node]]
    cursor.back_to(start)
    tokens[~live & ~slots] = _PRUNED

    # Along the drafter's favourite path, forced text takes the nodes that are free.
    live[parents[slots]] = True
    free, node = np.flatnonzero(~live & ~slots).tolist()[::-1], 0
    for _ in range(room - 1):
        if children[node]:
            node = children[node][0]
            cursor.push(int(tokens[node]))
        elif free and (token := only_token(masks[node])) is not None and token not in cursor.stops:
            parents[slots & (parents == node)] = new = free.pop()
            tokens[new], parents[new], children[new], node = token, node, [], new
            cursor.push(token)
            masks[node] = cursor.mask()
        else:
            break
    cursor.back_to(start)
