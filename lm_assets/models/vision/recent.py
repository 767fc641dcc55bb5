"""The features of the latest images, so that several questions about one picture encode it once."""

from collections import OrderedDict
from collections.abc import Callable, Hashable

from lm_assets.models.vision.tower import Features

_MOST_BYTES = 256_000_000


class RecentFeatures:
    """For a tower whose weights do not change. They are held in the host's memory."""

    def __init__(self) -> None:
        self._features, self._bytes = OrderedDict[Hashable, Features](), 0

    def get(self, key: Hashable, encode: Callable[[], Features]) -> Features:
        if key not in self._features:
            embeddings, grid = encode()
            self._features[key] = Features(embeddings.cpu(), grid)
            self._bytes += embeddings.nbytes
        self._features.move_to_end(key)
        while self._bytes > _MOST_BYTES and len(self._features) > 1:
            self._bytes -= self._features.popitem(last=False)[1].embeddings.nbytes
        return self._features[key]
