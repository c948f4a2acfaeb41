"""Runs given continuations of one prompt, each on its own copy of the prompt's state, in shared forward passes."""

from collections import deque
from dataclasses import dataclass, replace

from mlx_kimi.engine.blocks import BatchEntry
from mlx_kimi.engine.model import Model
from mlx_kimi.engine.request import Request
from mlx_kimi.engine.sampler import log_softmax
from mlx_kimi.engine.sampling_params import SamplingParams
from mlx_kimi.engine.sequence import Sequence
from mlx_kimi.kernels import native
from mlx_kimi.model.cache import LayerCache
from mlx_kimi.utils.routing_options import Routing


@dataclass(eq=False)
class _Continuation:
    ids: list[int]
    logprobs: list[float]  # of its first tokens, as far as they are known

    @property
    def inputs_left(self) -> list[int]:
        return self.ids[len(self.logprobs) - 1 : -1]


def score_continuations(model: Model, request: Request, continuations: list[list[int]]) -> list[list[float]]:
    """Returns the log-probability of each token of each continuation."""
    prompt = request.prompt
    with model.lock:
        model.governor.reserve_for_images(prompt)
        sequence = _computed(model, request)
        first = log_softmax(native.floats(sequence.logits)[0])
        results = [_Continuation(ids, [float(first[ids[0]])]) for ids in continuations]
        waiting = deque(each for each in results if each.inputs_left)
        while waiting:
            group = _take_group(model, sequence, waiting)
            if model.runner.can_restore_cache:
                caches = [[layer.prefix(len(prompt.ids)) for layer in sequence.cache] for _ in group]
            else:  # Its cache cannot be copied, so each continuation uses up a computed prompt.
                caches = [sequence.cache or _computed(model, request).cache]
                sequence.release()
            _run(model, dict(zip(group, caches, strict=True)), request.routing)
            del caches
    return [each.logprobs for each in results]


def _computed(model: Model, request: Request) -> Sequence:
    """Computes what the prefix cache lacks of a prompt."""
    sequence = Sequence(replace(request, sampling=SamplingParams()), model.runner, model.prefix_cache)
    while num_pending := sequence.num_pending():
        num_tokens = model.runner.pass_ends(num_pending)[0]
        span = sequence.span(num_tokens)
        checkpoints = model.prefix_cache.evict([span])[span.sequence_id] if model.runner.can_restore_cache else []
        try:
            (logits,) = model.runner.run_pass([sequence.begin_pass(num_tokens, [], checkpoints)])
        except BaseException:
            sequence.abandon_pass()
            raise
        sequence.end_pass(num_tokens, checkpoints, logits)
    return sequence


def _take_group(model: Model, sequence: Sequence, waiting: deque[_Continuation]) -> list[_Continuation]:
    """Takes as many continuations as there is memory for, in the prefix cache's share and in the unclaimed budget."""
    plan, length = model.plan, len(sequence.token_ids)
    unclaimed = max(0, plan.budget_bytes - plan.peak_bytes)
    group: list[_Continuation] = []
    needed = 0
    while waiting:
        size = plan.sequence_bytes(length + len(waiting[0].ids))
        if group and not (model.runner.can_batch and needed + size <= plan.prefix_cache_room(length) + unclaimed):
            break
        needed += size
        group.append(waiting.popleft())
    if model.runner.can_restore_cache:
        model.prefix_cache.evict([sequence.span()], max(0, needed - unclaimed))
    return group


def _run(model: Model, caches: dict[_Continuation, list[LayerCache]], routing: Routing) -> None:
    """Fills in these continuations' log-probabilities. A pass has as many rows as the plan can keep logits for."""
    while unfinished := [each for each in caches if each.inputs_left]:
        rows_left = model.plan.scored_rows
        batch = {}
        for each in unfinished:
            if ids := each.inputs_left[:rows_left]:
                batch[each] = BatchEntry(ids, caches[each], len(ids), routing=routing)
                rows_left -= len(ids)
        outputs = model.runner.run_pass(list(batch.values()), num_scored=model.plan.scored_rows - rows_left)
        for each, logits in zip(batch, outputs, strict=True):
            for row in native.floats(logits):
                each.logprobs.append(float(log_softmax(row)[each.ids[len(each.logprobs)]]))
