"""What the tests of the prefix cache share."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
from support import TOLERANCE, error, logits, passes

import mlx_kimi


def user(text):
    return {"role": "user", "content": text}


def run(model, tokenizer, prompt, count=4, **options):
    """Its steps, and the rows of each pass."""
    with passes(model) as rows:
        return list(mlx_kimi.stream_generate(model, tokenizer, prompt, count, logprobs=True, **options)), rows


def assert_as_fresh(model, ids, steps):
    fresh = logits(model, ids + [step.token for step in steps[:-1]])[-len(steps) :]
    assert [step.token for step in steps] == fresh.argmax(1).tolist()
    got = np.array(mx.stack([step.logprobs for step in steps]))
    assert error(got - got[:, :1], fresh - fresh[:, :1]) < TOLERANCE


def limit_entries(loaded, count):
    """Empties the prefix cache, and plans for `count` entries of K3's size, beside which unused context is nothing."""
    model, _ = loaded
    footprint = model.plan.footprint
    footprint = replace(footprint, costs=footprint.costs._replace(state=465_000_000))
    model.governor.adopt(replace(model.plan, footprint=footprint, prefix_entries=count))
    model.prefix_cache.clear()
    return loaded
