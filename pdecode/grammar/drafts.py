"""A constraint's part in a draft tree: it prunes the drafts, adds the text that it forces, and masks every node."""

from collections.abc import Iterator

import numpy as np

from pdecode.grammar.cursor import Cursor, Phase

_PRUNED = -1


def _walk(cursor: Cursor, tokens: np.ndarray, parents: np.ndarray, drafts: list[int], node: int = 0) -> Iterator[int]:
    """Yields each node that the constraint allows, with the cursor standing at it."""
    start, stack = len(cursor.tokens), [(node, 0)]
    children: dict[int, list[int]] = {}
    for draft in drafts:
        children.setdefault(int(parents[draft]), []).append(draft)
    while stack:
        node, depth = stack.pop()
        cursor.back_to(start + max(depth - 1, 0))
        if depth == 0 or (cursor.push(int(tokens[node])) and cursor.phase is not Phase.ENDED):
            yield node
            stack += [(child, depth + 1) for child in reversed(children.get(node, []))]
    cursor.back_to(start)


def prune(cursor: Cursor, tokens: np.ndarray, parents: np.ndarray, drafts: list[int], anchors: set[int]) -> None:
    """Rewrites one row's tree in place: the nodes that cannot be accepted are given to forced text.

    `anchors` are the nodes that blocks of masks hang from. They keep their place in the tree.
    """
    forced = {node: cursor.forced() for node in _walk(cursor, tokens, parents, drafts)}
    spare = [node for node in reversed(drafts) if node not in forced]
    tokens[spare] = _PRUNED
    spare = [node for node in spare if node not in anchors]
    child_of = {(int(parents[node]), int(tokens[node])): node for node in forced if node}
    for node, text in forced.items():
        for token in text:
            if (node, token) not in child_of:
                if not spare:
                    return
                child_of[node, token] = new = spare.pop()
                tokens[new], parents[new] = token, node
            node = child_of[node, token]


def fill_masks(cursor: Cursor, tokens: np.ndarray, parents: np.ndarray, drafts: list[int], masks: np.ndarray) -> None:
    for node in _walk(cursor, tokens, parents, drafts):
        masks[node] = cursor.mask()
