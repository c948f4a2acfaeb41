"""One run's tokens and its cache. It computes only when logits are asked for, and only what no snapshot has."""

from contextlib import suppress
from typing import Any

import mlx.core as mx

from mlx_kimi.model.recurrent import RecurrentCache
from mlx_kimi.runner import Model, Progress
from mlx_kimi.snapshots import Snapshot, layers_at
from mlx_kimi.text.prompt import Prompt


class Context:
    def __init__(self, model: Model, prompt: Prompt) -> None:
        self._model, self._images = model, prompt.images
        self.ids, self._keys = list(prompt.ids), prompt.keys()
        self._marks = {*prompt.marks, len(prompt.ids)}
        self._seen: dict[int, mx.array] = {}  # the rows of images that the next pass may need, by their position
        self._cache: list[Any] = []
        self._logits: mx.array | None = None
        self.done = self.reused = 0

    def append(self, token: int) -> None:
        self.ids.append(token)
        self._keys.append(token)

    def logits(self, progress: Progress | None = None) -> mx.array:
        """For the token after all of `ids`, [1, vocabulary]. `progress` counts only tokens that are computed."""
        if not self._cache:
            self._begin()
        first = self.done
        for end in self._model.pass_ends(first, len(self.ids)):

            def report(done: int, _: int) -> None:
                if progress:
                    progress(self.done - first + done, len(self.ids) - first)

            with self._model.lock:
                self._pass(end, report)
        assert self._logits is not None
        return self._logits

    def _begin(self) -> None:
        with self._model.lock:
            self._cache = self._model.make_cache()
            if snapshot := self._model.snapshots.resume(self._keys):
                self._cache, self._logits = snapshot.layers, snapshot.logits
                self.done = self.reused = snapshot.length

    def _pass(self, end: int, progress: Progress) -> None:
        model, cache, snapshots = self._model, self._cache, self._model.snapshots
        marks = snapshots.make_room(model.plan, self._keys, self.done, end, self._marks)
        recurrent = [layer for layer in cache if isinstance(layer, RecurrentCache)]
        for layer in recurrent:
            layer.marked = dict.fromkeys(marks)
        try:
            self._logits = model.next_logits(self.ids[self.done : end], cache, progress, self._image_rows(end))
        except BaseException:
            with suppress(Exception):  # snapshots share these, and another thread could not evaluate them
                mx.eval([layer.state for layer in cache if layer not in recurrent])
            raise
        if all(hasattr(layer, "prefix") for layer in cache):
            for mark in marks:
                snapshots.add(Snapshot(self._keys, mark, layers_at(cache, mark), None))
            snapshots.add(Snapshot(self._keys, end, layers_at(cache, end), self._logits, end not in self._marks))
        for layer in recurrent:
            layer.marked = {}
        self.done = end

    def _image_rows(self, end: int) -> list[tuple[int, mx.array]]:
        """Where in this pass each image's rows begin, and those of them that are in it."""
        inside = {at: picture for at, picture in self._images.items() if at < end and at + picture.tokens > self.done}
        self._seen = {at: rows for at, rows in self._seen.items() if at in inside}
        self._seen |= {at: self._model.see(picture) for at, picture in inside.items() if at not in self._seen}
        return [(max(0, at - self.done), rows[max(0, self.done - at) : end - at]) for at, rows in self._seen.items()]
