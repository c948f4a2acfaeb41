"""When passes are run, for one reply or for several. None is run ahead: a pass takes seconds, and may not be needed."""

import time
from collections import deque
from collections.abc import Iterator, Sequence

from mlx_kimi.engine.generation import Reply, Step
from mlx_kimi.engine.runner import Model
from mlx_kimi.engine.sequence import Context, advance
from mlx_kimi.engine.speculative.length_controller import Pacer
from mlx_kimi.utils.units import Progress

_HEADROOM = 1024  # tokens that each reply of a batch has room for, when another joins


def prefill(model: Model, context: Context, progress: Progress | None) -> None:
    """`progress` counts only tokens that are computed."""
    total = context.pending()
    while pending := context.pending():

        def report(rows: int, before: int = total - pending) -> None:
            if progress:
                progress(before + rows, total)

        room = model.plan.snapshot_room(model.pass_ends(context.done, len(context.ids))[0])
        advance(model, [context], room, progress=report)


def decode(model: Model, reply: Reply, pacer: Pacer | None, progress: Progress | None) -> Iterator[Step]:
    context = reply.context
    yield from reply.steps()
    while reply.left:
        began, drafting = time.perf_counter(), pacer and reply.chosen and context.pending() == 1
        draft = pacer.draft(context.ids, min(reply.left, model.plan.pass_rows) - 1) if pacer and drafting else []
        if draft:
            advance(model, [context], model.plan.snapshot_room(len(context.ids) + len(draft)), draft)
        else:
            prefill(model, context, None if reply.chosen else progress)
        reply.seconds += time.perf_counter() - began
        steps = reply.steps()
        if draft:  # before the steps are given, since the caller may never come back
            settling = time.perf_counter()
            context.settle()
            reply.seconds += time.perf_counter() - settling
        if pacer and drafting:
            pacer.learn([step.token for step in steps], time.perf_counter() - began)
        yield from steps


def decode_together(model: Model, replies: Sequence[Reply], most: int) -> Iterator[tuple[int, Step]]:
    """Up to `most` replies share each pass, and one joins when another ends. Steps come with their reply's index.

    If they outgrow the memory, the youngest waits, and is read again when its turn comes.
    """
    waiting, running = deque(range(len(replies))), list[int]()

    def spare(indices: list[int], headroom: int = 0) -> int:
        lengths = [len(replies[i].context.ids) + min(replies[i].left - 1, headroom) for i in indices]
        return model.plan.snapshot_room(*lengths)

    while waiting or running:
        while running[1:] and spare(running) < 0:
            waiting.appendleft(running.pop())
            replies[waiting[0]].context.forget()
        if waiting and len(running) < most and (not running or spare([*running, waiting[0]], _HEADROOM) >= 0):
            running.append(waiting.popleft())
        else:
            began = time.perf_counter()
            advance(model, [replies[i].context for i in running], spare(running))
            for i in running:
                replies[i].seconds += time.perf_counter() - began
        for i in list(running):
            yield from ((i, step) for step in replies[i].steps())
            if not replies[i].left:
                running.remove(i)
                replies[i].context.forget()
