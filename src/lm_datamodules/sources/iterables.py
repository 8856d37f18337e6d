"""Documents that the user's own code yields."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from ..errors import UserError
from .base import Block, CutPoints, Part, Source, in_blocks


@dataclass
class IterableSource(Source, Part):
    """Its own single part, since an iterable can only be read from the start."""

    documents: Callable[[], Iterable[object]]
    key: object
    label: str
    text_bytes: int = 0

    def identity(self) -> object:
        return self.key

    def parts(self, cut_points: CutPoints = None) -> list[Part]:
        return [self]

    def read(self) -> Iterator[Block]:
        return in_blocks(self._checked())

    def _checked(self) -> Iterator[str]:
        documents = self.documents()
        if isinstance(documents, str):
            raise UserError(f"{self.label}: documents() returned a string. Return a list of them.")
        for number, text in enumerate(documents):
            if not isinstance(text, str | None):
                raise UserError(
                    f"{self.label}, row {number}: the text is of type {type(text).__name__}. "
                    "Each document must be a string."
                )
            try:
                (text or "").encode()
            except UnicodeEncodeError:
                raise UserError(
                    f"{self.label}, row {number}: the text has half of a surrogate pair. Remove it."
                ) from None
            yield text or ""
