"""`ResponseStore`: recent responses, which a later request can continue from."""

import json
import threading
from typing import NamedTuple

from mlx_kimi.server.errors import ApiError
from mlx_kimi.server.validation import Json

MAX_RESPONSES = 1024


class Stored(NamedTuple):
    response: Json
    items: list[Json]  # the whole conversation: its input, and then the response's output


class ResponseStore:
    """Keeps them in memory, as JSON. When it is full the least recently used go, but never the newest."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._texts: dict[str, str] = {}  # by id, the least recently used first
        self._lock = threading.Lock()

    @property
    def loading_bytes(self) -> int:
        """The most memory that a request takes to continue from a stored response."""
        with self._lock:
            return 4 * max(map(len, self._texts.values()), default=0)

    def put(self, response: Json, input_items: list[Json]) -> None:
        with self._lock:
            self._texts[response["id"]] = json.dumps(Stored(response, input_items + response["output"]))
            while len(self._texts) > 1 and (
                len(self._texts) > MAX_RESPONSES or sum(map(len, self._texts.values())) > self._max_bytes
            ):
                del self._texts[next(iter(self._texts))]

    def get(self, response_id: str, param: str | None = None) -> Stored:
        with self._lock:
            text = self._texts[response_id] = self._take(response_id, param)
        return Stored(*json.loads(text))

    def delete(self, response_id: str) -> None:
        with self._lock:
            self._take(response_id, None)

    def item(self, item_id: str, param: str) -> Json:
        """Returns an item of a response's output, whose id ends with that of its response."""
        output = self.get(f"resp_{item_id.rpartition('_')[2]}", param).response["output"]
        for item in output:
            if item["id"] == item_id:
                return item
        raise ApiError(f"The item {item_id!r:.100} is not stored.", param, 404)

    def _take(self, response_id: str, param: str | None) -> str:
        if response_id not in self._texts:
            raise ApiError(
                f"The response {response_id!r:.100} was not found. The server keeps only recent ones, and only until "
                "it stops. Send the whole conversation as input.",
                param,
                404,
                "previous_response_not_found" if param == "previous_response_id" else None,
            )
        return self._texts.pop(response_id)
