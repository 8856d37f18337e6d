"""A part's documents as batches of bounded size, with long documents cut into pieces."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ..errors import UserError
from ..reporting import printable
from ..sources.base import Block, LongText, NamedText
from ..tokenization import Tokenizer
from ..tokenization.base import Resumed

# In characters. A batch is many pieces, so that one long document still uses every core.
BATCH_SIZE = 2**20
PIECE_SIZE = 2**15
# The text that a tokenizer is shown to each side of where it looks for a cut.
_CONTEXT = 2**12
# In UTF-8. Encoding a piece takes up to about a hundred times its size in memory.
MAX_UNCUT_BYTES = 16 * 2**20


@dataclass
class Pieces:
    texts: list[str] = field(default_factory=list)
    # Indexes of the texts that do not start a document, and of those that do not end one.
    resumed: list[int] = field(default_factory=list)
    continued: list[int] = field(default_factory=list)
    # For each empty row, and each record that `transform` dropped, the index of the text after it.
    skipped: list[int] = field(default_factory=list)
    filtered: list[int] = field(default_factory=list)
    size: int = 0


def in_batches(blocks: Iterable[Block], tokenizer: Tokenizer) -> Iterator[Pieces]:
    batch = Pieces()
    pieces: Iterable[tuple[str, bool, bool]]
    for block in blocks:
        for document in block if isinstance(block, list) else [block]:
            if isinstance(document, LongText):
                pieces = _cut(document, tokenizer)
            elif not document or document.isspace():
                (batch.filtered if document is None else batch.skipped).append(len(batch.texts))
                continue
            elif len(document) > 2 * PIECE_SIZE:
                pieces = _cut(LongText([document].__iter__), tokenizer)
            else:
                pieces = ((document, True, True),)
            for text, opens, closes in pieces:
                if opens and closes and (not text or text.isspace()):
                    batch.skipped.append(len(batch.texts))
                    continue
                if not opens:
                    batch.resumed.append(len(batch.texts))
                if not closes:
                    batch.continued.append(len(batch.texts))
                batch.texts.append(text)
                batch.size += len(text)
                if batch.size >= BATCH_SIZE:
                    yield batch
                    batch = Pieces()
    yield batch


def _cut(document: LongText, tokenizer: Tokenizer) -> Iterator[tuple[str, bool, bool]]:
    """Each piece, with whether it opens and closes the document."""
    opens, lead, text = document.opens, "", ""
    # The piece so far is `held` and then `text` from `start`. The search goes on from `at`.
    held: list[str] = []
    start, at, uncut_bytes = 0, PIECE_SIZE, 0

    def piece(stop: int) -> str:
        whole = "".join([lead, *held, text[start:stop]])
        return Resumed(whole) if lead else whole

    for chunk in document.chunks():
        text += chunk
        while at + 2 * _CONTEXT <= len(text):
            stop = min(at + PIECE_SIZE, len(text) - _CONTEXT)
            if cut := tokenizer.find_cut(text, at, stop):
                yield piece(cut.at), opens, False
                opens, lead, held, uncut_bytes = False, cut.lead, [], 0
                start, at = cut.at, cut.at + PIECE_SIZE
                continue
            uncut_bytes += len(text[at:stop].encode(errors="replace"))
            if uncut_bytes > MAX_UNCUT_BYTES:
                raise _uncut(document, held[0] if held else text[start:at], tokenizer)
            at = stop
        if (passed := min(at, len(text)) - _CONTEXT) > start:
            held.append(text[start:passed])
            text, start, at = text[passed:], 0, at - passed
    yield piece(len(text)), opens, document.closes


def _uncut(document: LongText, text: str, tokenizer: Tokenizer) -> UserError:
    place = f"{document.path}: the text" if isinstance(document, NamedText) else "The text"
    return UserError(
        printable(
            f"{place} from {text[:30]!r} on runs for over {MAX_UNCUT_BYTES / 2**20:g} MiB with no "
            f"place where {tokenizer.name} is sure to give the same ids if it is cut, and encoding "
            "it whole takes gigabytes. Divide it into shorter rows or files, or pass separator=."
        )
    )
