"""Telling quotes that enclose a CSV or TSV field from quotes that are part of its text."""

from collections.abc import Iterator


class QuoteWatch:
    """Compares each parsed row with its lines. Many programs write TSV with no quoting at all."""

    def __init__(self, header: str, delimiter: str, is_tsv: bool) -> None:
        self._delimiter = delimiter
        self._is_tsv = is_tsv
        self._lines: list[str] = []
        # Whether the file has shown that its writer quotes fields.
        self._is_proven = header.startswith('"') or f'{delimiter}"' in header
        # The first row to lose quotes that may be text, unless the file has shown otherwise.
        self.doubtful_line = 0

    def over(self, lines: Iterator[str]) -> Iterator[str]:
        for line in lines:
            self._lines.append(line)
            yield line

    def has_joined_rows(self, row: list[str], line: int) -> bool:
        """Whether the lines that gave `row` are as likely to be a row each."""
        lines, self._lines = self._lines, []
        if self._is_proven or not any('"' in text for text in lines):
            return False
        unquoted = [text.rstrip("\n").split(self._delimiter) for text in lines if text.strip()]
        if unquoted == [row]:
            return False
        fits = all(len(fields) == len(row) for fields in unquoted)
        # Code that is indented with tabs is no run of rows, where the row has a first field.
        is_indented = bool(row[0]) and any(text.startswith("\t") for text in lines[1:])
        if fits and len(unquoted) > 1 and len(row) > 1 and not is_indented:
            # Prose has commas but few tabs, so CSV takes more: a column of numbers.
            columns = zip(*unquoted, strict=True)
            return self._is_tsv or any(all(map(str.isdigit, column)) for column in columns)
        if self._is_tsv and len(unquoted) > 1 and all(_is_numbered(fields) for fields in unquoted):
            # A stray tab in one of the rows proves nothing about the quotes.
            return True
        if not fits or any('"' in value for value in row if _doubled(value) in lines[0]):
            self._is_proven, self.doubtful_line = True, 0
        elif self._is_tsv and not is_indented:
            self.doubtful_line = self.doubtful_line or line
        return False


def _is_numbered(fields: list[str]) -> bool:
    return len(fields) > 1 and fields[0].isdigit()


def _doubled(value: str) -> str:
    return '"' + value.replace('"', '""') + '"'
