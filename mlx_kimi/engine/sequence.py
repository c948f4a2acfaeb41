"""One run's tokens and its cache. It computes only when it is advanced, and only what no snapshot has."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import mlx.core as mx

from mlx_kimi.engine.prefix_cache.cache import Snapshot, layers_at
from mlx_kimi.engine.runner import Feed, Model
from mlx_kimi.model.cache import RecurrentCache
from mlx_kimi.text.prompt import Prompt


class Context:
    """A pass may run a draft beyond `ids`. While the tokens appended are the draft's, their logits are there already.
    After such a pass, `settle` takes back the rest.
    """

    def __init__(self, model: Model, prompt: Prompt, alone: bool = True) -> None:
        """Unless it runs `alone`, it leaves a snapshot only at the prompt's first mark, for the others to share."""
        self._model, self._images, self._alone = model, prompt.images, alone
        self.ids, self.keys = list(prompt.ids), prompt.cache_key()
        self._marks = {*prompt.checkpoints, len(prompt.ids)} if alone else set(prompt.checkpoints[:1])
        self.reused = 0
        self.forget()

    def forget(self) -> None:
        """Gives up the cache. It is made again if it is needed."""
        self.cache: list[Any] = []
        self.done = 0
        self._logits: deque[mx.array] = deque()  # after the tokens done, and after each of the draft's
        self._draft: deque[int] = deque()
        self._marked: list[int] = []  # positions within the pass in hand that are to have snapshots
        self._seen: dict[int, mx.array] = {}  # the rows of images that the next pass may need, by their position

    def pending(self) -> int:
        """The tokens to compute before there are `logits`. The first call makes the cache, perhaps from a snapshot."""
        if not self.cache:
            self._begin()
        return len(self.ids) - self.done

    @property
    def logits(self) -> mx.array:
        """For the token after all of `ids`, [1, vocabulary]."""
        return self._logits[0]

    def foresaw(self, token: int) -> bool:
        return self.done == len(self.ids) and bool(self._draft) and self._draft[0] == token

    def append(self, token: int) -> None:
        if self.foresaw(token):
            self._draft.popleft()
            self._logits.popleft()
            self.done += 1
        self.ids.append(token)
        self.keys.append(token)

    def settle(self) -> None:
        with self._model.lock:
            for layer in self.cache:
                layer.rewind(self.done)
            self._draft, self._logits = deque(), deque([self.logits])
            self._snapshot()

    def _begin(self) -> None:
        with self._model.lock:
            if snapshot := self._model.snapshots.resume(self.keys):
                self.cache, self.done, self.reused = snapshot.layers, snapshot.length, snapshot.length
                self._logits = deque([] if snapshot.logits is None else [snapshot.logits])
            else:
                self.cache = self._model.make_cache()

    def _feed(self, rows: int, draft: Sequence[int], room: int | None) -> Feed:
        """`room` is for snapshots. With None it leaves them as they are, and takes none."""
        model, end, self._draft = self._model, self.done + rows, deque(draft)
        keep = room is not None and model.rewinds
        marks = model.snapshots.make_room(model.plan, room or 0, self.keys, self.done, end, self._marks) if keep else []
        for layer in self.cache:
            if isinstance(layer, RecurrentCache):
                layer.marked, layer.tentative = dict.fromkeys(marks), bool(draft)
        self._marked = marks
        return Feed([*self.ids[self.done : end], *draft], self.cache, 1 + len(draft), self._image_rows(end))

    def _took(self, rows: int, logits: mx.array) -> None:
        self._logits, self.done = deque(mx.split(logits, len(logits)) if self._draft else [logits]), self.done + rows
        mx.eval(*self._logits)  # another thread could not
        for mark in self._marked:
            self._model.snapshots.add(Snapshot(self.keys, mark, layers_at(self.cache, mark), None))
        for layer in self.cache:
            if isinstance(layer, RecurrentCache):
                layer.marked = {}
        if not self._draft:
            self._snapshot()

    def _snapshot(self) -> None:
        if self._alone and self._model.rewinds:
            layers, passing = layers_at(self.cache, self.done), self.done not in self._marks
            self._model.snapshots.add(Snapshot(self.keys, self.done, layers, self.logits, passing))

    def _image_rows(self, end: int) -> list[tuple[int, mx.array]]:
        """Where in this pass each image's rows begin, and those of them that are in it."""
        inside = {at: picture for at, picture in self._images.items() if at < end and at + picture.tokens > self.done}
        self._seen = {at: rows for at, rows in self._seen.items() if at in inside}
        self._seen |= {at: self._model.embed_image(picture) for at, picture in inside.items() if at not in self._seen}
        return [(max(0, at - self.done), rows[max(0, self.done - at) : end - at]) for at, rows in self._seen.items()]


def advance(
    model: Model,
    contexts: Sequence[Context],
    room: int,
    draft: Sequence[int] = (),
    progress: Callable[[int], None] | None = None,
) -> None:
    """One pass, with as much of what the contexts have pending as it can take. Those with least go first.

    `room` is for snapshots, and `progress` is told the rows done. A `draft` is for a single context.
    """
    with model.lock:
        left = total = model.pass_ends(0, sum(context.pending() for context in contexts))[0]
        shares: dict[Context, int] = {}
        for context in sorted(contexts, key=Context.pending):
            if rows := min(left, context.pending()):
                shares[context], left = rows, left - rows
        *_, longest = shares  # it alone may plan snapshots, since two would each count on the same room
        feeds = [c._feed(rows, draft, room if c is longest else None) for c, rows in shares.items()]
        try:
            results = model.run_pass(feeds, progress and (lambda share: progress(int(share * total))))
        except BaseException:
            with suppress(Exception):  # snapshots share these, and another thread could not evaluate them
                mx.eval([own.state for feed in feeds for own in feed.cache if not isinstance(own, RecurrentCache)])
            raise
        for (context, rows), logits in zip(shares.items(), results, strict=True):
            context._took(rows, logits)
    if progress:
        progress(total)
