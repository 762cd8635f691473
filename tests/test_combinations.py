"""Every pair of choices works together, or is refused for the reason that the manual gives."""

import functools
import itertools
import re

import pytest
from marks import long, slow

import pdecode
from pdecode.skeleton.outline import Heading

DRAFTS = "eagle3", "dflash", "draft model"
CHOICES = {
    "method": ["autoregressive", "jacobi", "lookahead", "recycling", "verified", "unverified", "diffusion", *DRAFTS],
    "head": ["dense", "certified"],
    "constraint": ["free", "regex"],
    "skeleton": ["plain", "skeleton"],
    "sampling": ["greedy", "sampled"],
    "mesh": ["alone", "mesh"],
}
METHODS = {
    "autoregressive": pdecode.Autoregressive(),
    "jacobi": pdecode.Jacobi(3),
    "lookahead": pdecode.Lookahead(3, 3, 2),
    "recycling": pdecode.Recycling(6),
    "verified": pdecode.SetBlock(),
    "unverified": pdecode.SetBlock(gamma=0.5, verify=False),
    "diffusion": pdecode.MaskedDiffusion(4, gamma=6.0),
    **dict.fromkeys(DRAFTS, pdecode.Speculative(6)),
}
REFUSED = {
    ("unverified", "certified"): "probability of every token",
    ("diffusion", "certified"): "probability of every token",
    ("diffusion", "skeleton"): "cannot share a prefix",
    ("regex", "skeleton"): "written independently",
}
IN_CI = [  # `make test-long` has the other pairs
    ("lookahead", "dense", "regex", "plain", "sampled", "mesh"),
    ("recycling", "certified", "regex", "plain", "greedy", "alone"),
    ("unverified", "dense", "free", "skeleton", "sampled", "alone"),
    ("diffusion", "dense", "regex", "plain", "greedy", "mesh"),
]
PATTERN = r"[A-M]{3,9}\d"
SKELETON = pdecode.Skeleton(
    "always", max_points=3, point_tokens=6, outline_prompt="{question}", point_prompt="{question} {number}"
)


def pairs(case):
    return set(itertools.combinations(case, 2))


def covering():
    """Greedily, few cases that between them hold every pair that is allowed."""
    allowed = [case for case in itertools.product(*CHOICES.values()) if not pairs(case) & REFUSED.keys()]
    missing = set().union(*map(pairs, allowed))
    every = {pair for a, b in itertools.combinations(CHOICES.values(), 2) for pair in itertools.product(a, b)}
    assert missing | REFUSED.keys() == every
    while missing:
        yield (best := max(allowed, key=lambda case: len(pairs(case) & missing)))
        missing -= pairs(best)


@pytest.fixture(scope="module")
def run(block_folder, diffusion_folder, trained_drafter):
    load = functools.cache(pdecode.load)

    @functools.cache
    def results(method, head, constraint, skeleton, sampling, mesh):
        lm = load(
            diffusion_folder if method == "diffusion" else block_folder,
            mesh="data=2,model=2" if mesh == "mesh" else None,
            draft=trained_drafter(method) if method in DRAFTS[:2] else block_folder if method in DRAFTS else None,
        )
        return pdecode.generate_batch(
            lm,
            ["go C", "from K"],
            method=METHODS[method],
            head=pdecode.certified_head(lm, measure=False) if head == "certified" else None,
            constraint=pdecode.Regex(PATTERN) if constraint == "regex" else None,
            skeleton=SKELETON if skeleton == "skeleton" else None,
            sampling=pdecode.Sampling(1.5, top_k=20) if sampling == "sampled" else None,
            max_new_tokens=110 if skeleton == "skeleton" else 16,
            close_in_time=True,
            seed=0,
        )

    return results


@pytest.mark.parametrize("case", [*slow(*IN_CI), *long(*(x for x in covering() if x not in IN_CI))], ids="-".join)
def test_it_works(run, case, monkeypatch):
    """The head, the mesh and the choice among lossless methods change nothing."""
    # The tiny model's outline is one long line, so two points are cut from it.
    monkeypatch.setattr(
        "pdecode.skeleton.answer.parse_outline", lambda text, _: [Heading(text[3:6]), Heading(text[6:9])]
    )
    method, _, constraint, skeleton, sampling, _ = case
    plainest = method if method in ("unverified", "diffusion") else "autoregressive"
    for result, reference in zip(run(*case), run(plainest, "dense", constraint, skeleton, sampling, "alone")):
        assert result.tokens == reference.tokens and result.text
        assert constraint == "free" or re.fullmatch(PATTERN, result.text)
        assert bool(result.points) == (skeleton == "skeleton")


@pytest.mark.parametrize("pair", REFUSED, ids="-".join)
def test_it_is_refused(run, pair):
    case = [next((value for value in values if value in pair), values[0]) for values in CHOICES.values()]
    with pytest.raises(pdecode.SettingError, match=REFUSED[pair]):
        run(*case)
