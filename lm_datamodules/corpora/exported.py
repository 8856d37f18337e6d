"""An export as a corpus."""

import os
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

from ..errors import UserError
from ..sources.paths import PathsLike, entries_of
from ..tokens import TokenStore
from ..tokens.corpus import Corpus
from ..tokens.export_format import MANIFEST, MIXTURE, OWN, STARTED, Export, folder_at
from ..tokens.foreign_formats import SUFFIXES
from ..tokens.splits import SplitRange
from ..tokens.tokenized import TokenizedCorpus


def export_at(
    paths: PathsLike, options: Mapping[str, Any] | None, must_be_finished: bool
) -> Export | None:
    """The export that `paths` names, unless it is in another tool's layout."""
    entries = entries_of(paths)
    if len(entries) != 1 or not isinstance(entries[0], str | os.PathLike) or entries[0] == "":
        return None
    folder = folder_at(entries[0], options)
    folder = folder.parent if folder.name == MANIFEST else folder
    if folder.is_remote and ("*" in str(folder) or folder.name.endswith((*SUFFIXES, ".idx"))):
        return None
    try:
        export = Export.at(folder)
        is_unfinished = export is None and must_be_finished and (folder / STARTED).exists()
    except PermissionError:
        # Some servers say this of any name that they lack. Reading the files will tell.
        return None
    except OSError as error:
        raise UserError(f"{folder} cannot be read: {error}") from error
    if is_unfinished:
        raise UserError(f"The export {folder} is unfinished. Wait for it, or run it again.")
    if export and export.manifest.layout == MIXTURE:
        sources = (f'"{name}": TokenFilesDM("{folder / name}")' for name in export.manifest.sources)
        raise UserError(
            f"{folder} holds an export for each source of a mixture. Pass one of them, or "
            f"MixtureDM({{{', '.join(sources)}}}) with the weights."
        )
    return export if export and export.manifest.layout == OWN else None


@dataclass
class ExportedCorpus(Corpus):
    export: Export

    _is_split = True

    @property
    def _is_chat(self) -> bool:
        return bool(self.export.manifest.rows.get("conversations"))

    def _sources(self, job: TokenizedCorpus) -> Mapping[str, Any]:
        return self.export.manifest.splits

    def _tokens(
        self,
        job: TokenizedCorpus,
        split_range: SplitRange,
        limit: int | None,
        executor: Executor | None,
    ) -> TokenStore:
        own, folder = self.export.manifest.tokenizer, self.export.folder
        if own and job.tokenizer.digest != own.digest:
            raise UserError(
                f"{folder} was written with the tokenizer {own.name}, and {job.tokenizer.name} "
                "gives other ids. Leave tokenizer= out."
            )
        unchecked = own is None and job.settings.tokenizer is not None
        store = self.export.open(
            split_range.origin, job.tokenizer.vocab_size if unchecked else None
        )
        if limit is not None and limit < len(store) and store.has_loss_mask and store.has_documents:
            # Half a record may have no target.
            return store.view(0, store.document_at(limit)[0])
        return store

    def _cuts_tokens(self, split_by: str | None) -> bool:
        return True
