"""The certified head (CSV-Decode, arXiv 2511.21702).

Bound every logit from both sides, score exactly the few tokens that the bounds cannot rule out, and check that no
other token could have changed the outcome. Where the check fails, run the dense head.

A token's score is its logit, plus its sampling noise times the temperature where no cut-off comes first. The token with
the best score is the one that the dense head picks.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pallas_kernels.launch import pad_to
from pdecode.head.bounds import Bound, Sketch
from pdecode.head.dense import Tally, Used
from pdecode.head.index import fingerprint
from pdecode.models import PagedModel
from pdecode.ops.sparse_head import CONTENDERS, exact_logits
from pdecode.sampling import Draw, Logprobs, Pick, Sampler, ranking
from pdecode.sampling.noise import salts
from pdecode.sampling.scores import no_scores, tempered

_CAP_ROUNDING = 2.0**-19  # tanh is computed by a fit that is monotone only to a few units in the last place
_MASS_ROUNDING = 1 + 2.0**-12
_LARGEST_GROUP = 16
_LARGEST_RANK = 64  # A larger top-k is treated as top-p is.
# Scores within this share of the temperature may change places under the dense head's rounding.
_NOISE_MARGIN = 2.0**-10
_SCORE_ROUNDING = 2.0**-18
_MOST_COARSE_ROWS = 4  # Each reads its own share of the head, so more are better served by the int8 sketch.


class Shortlist(NamedTuple):
    ids: Array  # [B, n]
    logits: Array  # [B, n] exact; -inf in unused slots
    certified: Array  # [B]
    scored: Array  # [B] how many rows that took


class CertifiedHead(struct.PyTreeNode):
    bound: Bound
    fingerprint: Array  # [2] of the weights that the bound was built from
    epsilon: Array  # [] the total variation that sampling may lose; 0 is exact
    budget: int = struct.field(pytree_node=False)  # the most rows to score before falling back
    coarse: Sketch | None = None  # an int4 sketch, which takes the place of the `bound` where the CPU's kernel searches

    def fits(self, model: PagedModel) -> Array:
        return (fingerprint(model) == self.fingerprint).all()

    def scan(self, model: PagedModel, hidden: Array, sampler: Sampler | None = None) -> Array:
        with jax.named_scope("head_bounds"):
            return model.by_token(self.bound.centres(hidden, model.backend))

    def bounds(self, model: PagedModel, hidden: Array, centres: Array | None = None) -> tuple[Array, Array]:
        """Returns two arrays [B, V], between which each logit of `hidden` [B, E] lies."""
        bias, cap = model.output.bias, model.config.logit_cap
        bounds = map(model.by_token, self.bound.interval(hidden, centres, model.backend))
        low, high = (model.cap(x if bias is None else x + bias) for x in bounds)
        return (low, high) if cap is None else (low - cap * _CAP_ROUNDING, high + cap * _CAP_ROUNDING)

    def top_k(self, model: PagedModel, hidden: Array, k: int) -> Shortlist:
        """Returns the k largest logits. Where `certified`, every other token's is lower or equal."""
        low, high = self.bounds(model, hidden)
        floor = self._kth_floor(low, jnp.full(len(hidden), k), model.device.wide)
        shortlist = self._score(model, hidden, high, high >= floor)
        logits, at = lax.top_k(shortlist.logits, k)
        return shortlist._replace(ids=jnp.take_along_axis(shortlist.ids, at, 1), logits=logits)

    def softmax(self, model: PagedModel, hidden: Array, temperature: float = 1.0) -> Shortlist:
        """Where `certified`, a softmax over the shortlist is within epsilon of the true one in total variation."""
        low, high = self.bounds(model, hidden)
        peak = low.max(-1, keepdims=True)  # against the highest upper bound, the spare mass could round to nothing
        scaled = (high - peak) / temperature
        spare = self.epsilon * jnp.exp((low - peak) / temperature).sum(-1) / 2
        levels = jnp.minimum(scaled, 0)
        weights = jnp.exp(levels)
        target = weights.sum(-1) - spare
        wanted = levels >= ranking.cutoff(levels, lambda: (weights, target), spare > 0, model.device.wide)
        shortlist = self._score(model, hidden, high, wanted)
        inside = jax.nn.logsumexp((shortlist.logits - peak) / temperature, -1)
        outside = jax.nn.logsumexp(jnp.where(wanted, -jnp.inf, scaled), -1)
        small = jax.nn.sigmoid(outside - inside) * _MASS_ROUNDING <= self.epsilon
        return shortlist._replace(certified=shortlist.certified & small)

    def pick(self, model: PagedModel, hidden: Array, estimates: Array, draw: Draw, used: Used) -> tuple[Pick, Tally]:
        # With a coarse sketch the estimates go unused, and so a pass that drafts nothing never computes them.
        centres = None if self.coarse is not None and len(hidden) <= _MOST_COARSE_ROWS else estimates
        ways = (functools.partial(way, model, hidden, centres, draw) for way in (self._sample, self.by_rank))
        slot, shortlist = lax.cond(needs_masses(draw.sampler).any(), *ways)
        return or_dense(model, lambda: model.logits(hidden), draw, used, slot, shortlist)

    def by_rank(self, model: PagedModel, hidden: Array, centres: Array | None, draw: Draw) -> tuple[Array, Shortlist]:
        """Returns the chosen token's slot in a shortlist, for rows that have no need of masses."""
        shortlist, sampler = self._contenders(model, hidden, centres, draw), draw.sampler
        exact = draw.adjust(shortlist.logits, shortlist.ids)

        def sampled() -> tuple[Array, Array]:
            scaled = tempered(exact - exact.max(-1, keepdims=True), sampler.divisor)
            noisy = jnp.where(scaled >= draw.floor(scaled), scaled + draw.noise(shortlist.ids), -jnp.inf)
            close = (noisy >= noisy.max(-1, keepdims=True) - _NOISE_MARGIN / 2).sum(-1) > 1
            return noisy.argmax(-1), ~(close & _is_uncut(sampler))

        slot, clear = lax.cond(sampler.random.any(), sampled, lambda: (exact.argmax(-1), jnp.ones(len(exact), bool)))
        return slot, shortlist._replace(certified=shortlist.certified & clear)

    def _contenders(self, model: PagedModel, hidden: Array, centres: Array | None, draw: Draw) -> Shortlist:
        """Returns the tokens that may have the best score; or under top-k, one of the k best."""
        sampler, uncut = draw.sampler, _is_uncut(draw.sampler)
        ranks = jnp.where(sampler.random, jnp.maximum(sampler.top_k, 1), 1).astype(jnp.int32)
        temperatures = jnp.where(uncut, sampler.temperature, 0)
        margins = temperatures * _NOISE_MARGIN

        def by_the_bounds(hidden: Array, centres: Array | None) -> list[Array]:
            bounds = self.bounds(model, hidden, centres)
            low, high = map(draw.adjust, bounds)

            def when_sampling() -> Array:
                added = temperatures[:, None] * draw.noise(draw.every_id())
                best = ranking.top_k(ranking.kept_split(low) + added, min(_LARGEST_RANK, draw.vocab), draw.backend)[0]
                floor = jnp.take_along_axis(best, ranks[:, None] - 1, 1, mode="clip")
                return ranking.kept_split(high + added >= floor - margins[:, None] - _SCORE_ROUNDING * jnp.abs(floor))

            wanted = lax.cond(sampler.random.any(), when_sampling, lambda: high >= low.max(-1, keepdims=True))
            ids, counts = ranking.compact(ranking.kept_split(wanted) & (high > -jnp.inf), self.budget)
            return [ids, counts * _finite(bounds[1], centres), counts]

        def where_nothing_is_adjusted(kernel: Callable) -> Callable:
            def search(hidden: Array, centres: Array | None) -> list[Array]:
                sketch = cast(Sketch, self.coarse if centres is None else self.bound)
                centres = sketch.centres(hidden, model.backend) if centres is None else centres
                noise = temperatures, margins, *salts(sampler.keys, draw.position)
                return kernel(hidden, model.output.weight, (centres, *sketch.margins(hidden)), noise, ranks)

            return functools.partial(lax.cond, draw.neutral, search, by_the_bounds)

        find = by_the_bounds
        if is_bare(model) and isinstance(self.bound, Sketch) and draw.neutral is not False:
            operands = hidden, model.output.weight
            find = CONTENDERS.select(model.backend, None, find, where_nothing_is_adjusted, *operands, slots=self.budget)
        ids, counts, scored = find(hidden, centres)
        return self._listed(model, hidden, ids, counts)._replace(scored=scored)

    def _score(self, model: PagedModel, hidden: Array, high: Array, wanted: Array) -> Shortlist:
        """Returns exact logits of the `wanted` tokens that are not banned. It is `certified` if they fit the budget."""
        return self._listed(model, hidden, *ranking.compact(wanted & (high > -jnp.inf), self.budget))

    def _listed(self, model: PagedModel, hidden: Array, ids: Array, counts: Array) -> Shortlist:
        fits = (counts > 0) & (counts <= self.budget)
        logits = model.cap(exact_logits(hidden, model.output, ids, jnp.where(fits, counts, 0), model.backend))
        return Shortlist(ids, jnp.where(jnp.arange(self.budget) < counts[:, None], logits, -jnp.inf), fits, counts)

    def _sample(self, model: PagedModel, hidden: Array, centres: Array | None, draw: Draw) -> tuple[Array, Shortlist]:
        """Is `by_rank` for any settings. It also bounds the mass of the tokens that it leaves out."""
        sampler, noise = draw.sampler, draw.noise(draw.every_id())
        bounds = self.bounds(model, hidden, centres)
        low, high = map(draw.adjust, bounds)

        # Under top-k, or greedy, the shortlist holds every token that can be kept, and the rest do not matter.
        # Otherwise it holds those that can win with their noise, and the likeliest, which decide top-p and min-p.
        closed = (sampler.top_k > 0) | ~sampler.random
        cut = ~closed & ((sampler.top_p < 1) | (sampler.min_p > 0))
        rank = jnp.where(cut, self.budget // 2, jnp.where(sampler.random, jnp.maximum(sampler.top_k, 1), 1))
        wanted = high >= self._kth_floor(jnp.where(cut[:, None], high, low), rank, draw.wide)
        noisy_low, noisy_high = ((x - low.max(-1, keepdims=True)) / sampler.divisor + noise for x in (low, high))
        wanted |= ~closed[:, None] & (noisy_high >= noisy_low.max(-1, keepdims=True))
        shortlist = self._score(model, hidden, high, wanted)

        exact = draw.adjust(shortlist.logits, shortlist.ids)
        peak = exact.max(-1, keepdims=True)
        scaled = tempered(exact - peak, sampler.divisor)
        counted = wanted | closed[:, None]
        rest_low, rest_high = (jnp.where(counted, -jnp.inf, (x - peak) / sampler.divisor) for x in (low, high))
        least, most = jnp.exp(rest_low).sum(-1) / _MASS_ROUNDING, jnp.exp(rest_high).sum(-1) * _MASS_ROUNDING

        floor = draw.floor(scaled, most)  # below this, a token is dropped whatever the rest weigh
        noisy = jnp.where(scaled >= floor, scaled + draw.noise(shortlist.ids), -jnp.inf)
        slot = noisy.argmax(-1)
        winner, weights = jnp.take_along_axis(scaled, slot[:, None], 1), jnp.exp(scaled)
        ahead = jnp.where(scaled > winner, weights, 0).sum(-1) + jnp.where(rest_high.max(-1) > winner[:, 0], most, 0)
        kept = (sampler.top_p >= 1) | (ahead < sampler.top_p * (weights.sum(-1) + least))
        unbeaten = jnp.where(rest_high >= floor, rest_high + noise, -jnp.inf).max(-1) < noisy.max(-1)
        negligible = most < self.epsilon * (weights.sum(-1) + most)
        certified = shortlist.certified & _finite(bounds[1], centres) & (closed | (kept & unbeaten) | negligible)
        return slot, shortlist._replace(certified=certified)

    def _kth_floor(self, values: Array, k: Array, wide: bool) -> Array:
        """Returns [B, 1], a level that at least k of each row's values reach: the k-th largest of the
        maxima of groups.
        """
        size = min(max(values.shape[1] // (2 * self.budget), 1), _LARGEST_GROUP)

        def of_groups(part: Array) -> Array:  # which are strided, since likely tokens have neighbouring ids
            return pad_to(part, 1, size, constant_values=-jnp.inf).reshape(len(part), size, -1).max(1)

        maxima = ranking.on_shards(of_groups, values, stays_split=True)
        depths = maxima - maxima.max(-1, keepdims=True)
        reached = depths >= ranking.cutoff(depths, lambda: (1.0, k), k > 0, wide)
        return jnp.where(reached.sum(-1) >= k, jnp.where(reached, maxima, jnp.inf).min(-1), -jnp.inf)[:, None]


def is_bare(model: PagedModel) -> bool:
    """Returns whether a logit is nothing but the product with a row of weights, all of which lie on one device."""
    output = model.output
    return output.bias is None and output.scale is None and model.config.logit_cap is None and model.mesh is None


def needs_masses(sampler: Sampler) -> Array:
    """Returns [B], whether a row samples under a cut-off that a few of the best logits do not settle."""
    return sampler.random & ~_is_uncut(sampler) & ((sampler.top_k <= 0) | (sampler.top_k > _LARGEST_RANK))


def _is_uncut(sampler: Sampler) -> Array:
    return sampler.random & (sampler.top_k <= 0) & (sampler.top_p >= 1) & (sampler.min_p <= 0)


def _finite(high: Array, centres: Array | None) -> Array:
    """A bias of -inf is only a token that cannot occur."""
    return high.sum(-1) < jnp.inf if centres is None else jnp.isfinite(centres.sum(-1))


def or_dense(
    model: PagedModel, logits: Callable[[], Array], draw: Draw, used: Used, slot: Array, shortlist: Shortlist
) -> tuple[Pick, Tally]:
    """Returns the token in each row's `slot` where that is proved, and elsewhere that of the dense `logits`."""
    # A log-probability needs every logit.
    proved = shortlist.certified & (draw.sampler.logprobs == Logprobs.NONE)
    proved &= jnp.isfinite(shortlist.logits.max(-1))
    token = jnp.take_along_axis(shortlist.ids, slot[:, None], 1)[:, 0]
    certain = Pick(token, no_scores(token.shape, draw.sampler.room), jnp.ones_like(proved))

    def fall_back() -> Pick:
        return Pick(*(jnp.where(proved, a.T, b.T).T for a, b in zip(certain, draw.pick(logits()))))

    # The first unproved node on the true path is on the path that these tokens give too.
    pick = lax.cond((used(token) & ~proved).any(), fall_back, lambda: certain)
    return pick, Tally(1.0 * proved, 1.0 * ~proved, proved * shortlist.scored / model.config.vocab_size)
