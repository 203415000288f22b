"""Turns values and queries into vectors, by the store's `index` option."""

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal

from langchain_core.runnables.config import ContextThreadPoolExecutor
from langgraph.store.base import ensure_embeddings, get_text_at_path

from redis_saver._io.effects import Either, Op
from redis_saver._options import one_of, whole_number

try:
    import numpy as np
    from numpy.typing import NDArray
except ImportError as error:
    raise ImportError("A store's index needs numpy: pip install 'redis-saver[search]'") from error

Vectors = NDArray[np.float32]
Distance = Literal["cosine", "inner_product", "l2"]
STORED_AS = np.dtype("<f4")

_SETTINGS = ("dims", "embed", "fields", "distance_type")
# These tune the index of another store, and an exact search has no use for them.
_IGNORED = ("ann_index_config", "vector_storage_type")
_QUERIES_AT_ONCE = 16


class Embedder:
    def __init__(self, index: Mapping[str, Any]) -> None:
        # A store's own `index_config` also holds private entries.
        public = [name for name in index if not name.startswith("_")]
        if unknown := sorted(set(public) - {*_SETTINGS, *_IGNORED}):
            raise ValueError(f"index takes {', '.join(_SETTINGS)}, not {unknown[0]!r}")
        self.dims = whole_number("index['dims']", index.get("dims"), 1)
        self.embeddings = ensure_embeddings(index.get("embed"))
        fields = ["$"] if index.get("fields") is None else index["fields"]
        self.fields = [fields] if isinstance(fields, str) else list(fields or ())
        distance = index.get("distance_type", "cosine")
        self.distance: Distance = one_of("index['distance_type']", distance, Distance)

    def texts_of(self, value: Mapping[str, Any], fields: Sequence[str] | None) -> list[str]:
        """Return the distinct texts of a value at `fields`, or at the index's own."""
        paths = self.fields if fields is None else fields
        # LangGraph takes an empty path for the whole value.
        texts = [text for path in paths if path for text in get_text_at_path(value, path)]
        return [text for text in dict.fromkeys(texts) if text]

    def embed(self, texts: list[str]) -> Op[Vectors]:
        model = self.embeddings
        vectors = yield Either(
            partial(model.embed_documents, texts), partial(model.aembed_documents, texts)
        )
        return self._checked(vectors, len(texts))

    def embed_queries(self, queries: Sequence[str]) -> Op[dict[str, Vectors]]:
        """Embed queries side by side. A model may treat them otherwise than documents."""
        vectors: dict[str, Vectors] = {}
        for start in range(0, len(queries), _QUERIES_AT_ONCE):
            part = queries[start : start + _QUERIES_AT_ONCE]
            found = yield Either(partial(self._ask, part), partial(self._aask, part))
            vectors.update(zip(part, self._checked(found, len(part)), strict=True))
        return vectors

    def _ask(self, queries: Sequence[str]) -> list[Any]:
        if len(queries) == 1:
            return [self.embeddings.embed_query(queries[0])]
        with ContextThreadPoolExecutor(len(queries)) as pool:
            return list(pool.map(self.embeddings.embed_query, queries))

    async def _aask(self, queries: Sequence[str]) -> list[Any]:
        calls = [asyncio.ensure_future(self.embeddings.aembed_query(query)) for query in queries]
        try:
            return await asyncio.gather(*calls)
        finally:
            # Not a TaskGroup, which would wrap the model's error.
            for call in calls:
                call.cancel()

    def _checked(self, vectors: Any, count: int) -> Vectors:
        try:
            lengths = [len(vector) for vector in vectors]
        except TypeError:
            raise TypeError("The embedder must return a list of numbers for each text.") from None
        if len(lengths) != count:
            raise ValueError(f"The embedder returned {len(lengths)} vectors for {count} texts.")
        for length in set(lengths) - {self.dims}:
            raise ValueError(
                f"The embedder returned {length} dimensions, and index['dims'] is {self.dims}."
            )
        matrix: Vectors = np.array(vectors, dtype=STORED_AS)
        if matrix.ndim != 2 or not np.isfinite(matrix).all():
            raise ValueError("The embedder returned something other than finite numbers.")
        return matrix
