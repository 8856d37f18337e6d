"""What a scan found."""

from dataclasses import dataclass

from ...reporting import counted, printable

_SHOWN = 200


@dataclass(frozen=True)
class Match:
    """A passage that is, token for token, in the training data.

    Attributes:
        text: The passage, or its ids if there is no tokenizer.
        tokens: Its length.
        start: Where it starts in the tokens that were sought.
        source: The mixture's source or, with one corpus, its label.
        document: The number of its document in that source's training split, if they are recorded.
        position: Where it starts in that source's training tokens.
        occurrences: How often it is in the training data. A source's first 1,000 are counted.
        step: The first step with a row that holds `n` tokens of one of those occurrences or, if no
            row holds that many, its largest piece. None if no step does.
    """

    text: str
    tokens: int
    start: int
    source: str
    document: int | None
    position: int
    occurrences: int
    step: int | None

    def __str__(self) -> str:
        document = "" if self.document is None else f", document {self.document:,}"
        step = "in no step" if self.step is None else f"first at step {self.step}"
        return printable(
            f"{counted(self.tokens, 'token')}, {counted(self.occurrences, 'time')}, {step} "
            f"({self.source}{document}, token {self.position:,}): "
            f"{self.text[:_SHOWN]!r}{'...' * (len(self.text) > _SHOWN)}"
        )


@dataclass(frozen=True)
class OverlapResult:
    """How much of a text is in the training data.

    Attributes:
        name: The text's name.
        n: The shortest run that counts.
        tokens: The tokens that were sought.
        matched: Those in a run of `n` tokens that also occurs in training.
        matches: The worst matches, longest first.
    """

    name: str
    n: int
    tokens: int
    matched: int
    matches: tuple[Match, ...] = ()

    @property
    def fraction(self) -> float:
        """`matched` as a share of `tokens`."""
        return self.matched / self.tokens

    def __str__(self) -> str:
        head = (
            f"{self.name}: {self.fraction:.2%} of its tokens ({self.matched:,} of {self.tokens:,}) "
            f"lie in a run of {self.n} that is also in the training data."
        )
        return "\n  ".join([printable(head), *map(str, self.matches)])
