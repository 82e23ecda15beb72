from hypothesis import strategies as st

import litert_executor as lx


@st.composite
def trees(draw, max_rows=16, tokens=range(300)):
    rows = draw(st.integers(1, max_rows))
    parents = [-1] + [draw(st.integers(0, row - 1)) for row in range(1, rows)]
    return lx.DraftTree(draw(st.lists(st.sampled_from(tokens), min_size=rows, max_size=rows)), parents)


def path_to(tree, row):
    return [] if row == -1 else [*path_to(tree, tree.parents[row]), row]


def spelled(tree, row):
    return [tree.tokens[step] for step in path_to(tree, row)]
