"""What a model is compared with: a second model, or the weights that its run started from."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from ..errors import UserError
from ..lightning_internals import wraps_weights
from ..loading.ranks import tell
from ..model.models import (
    LogitsFn,
    Model,
    check_model,
    device_of,
    embedding_size,
    evaluating,
    name_of,
    submodules,
)
from ..model.networks import load_model
from ..model.vocabulary import check_embedding, check_size_alone, load_own_tokenizer, other_meaning
from ..tokenization import Tokenizer, TokenizerLike
from ..tokens import load_shared_tokenizer
from .head import TiledModel

# Takes the arguments of `TiledModel.logits`.
LogitsOf = Callable[..., Tensor]

_CHECKPOINT_KEY = "perplexity_start_digest"
_PASS_A_COPY = "Pass the starting model itself, as in reference=CausalLM(folder)."


class Reference(ABC):
    """Logits to compare a model's with."""

    name: str

    @abstractmethod
    def logits(self, model: Model, device: torch.device) -> AbstractContextManager[LogitsOf]:
        """From ids to logits, while `model` is scored on `device`."""


class Teacher(Reference):
    """A frozen second model, in its own precision.

    Args:
        given: The model, or what `load_model` takes. That is loaded on first use.
        tokenizer: Its tokenizer. None is the one saved with it, if there is one.
        device: Where it goes while it is scored, if it is on the CPU. None is the model's device.
        logits_fn: As for the model.
    """

    def __init__(
        self,
        given: str | os.PathLike[str] | Model,
        tokenizer: TokenizerLike | None = None,
        device: str | None = None,
        logits_fn: LogitsFn | None = None,
    ) -> None:
        if not (isinstance(given, str | os.PathLike) or callable(given)):
            raise UserError(f"reference={given!r} is not valid. Pass a model, or its name.")
        self.name = name_of(given) if callable(given) else os.fspath(given)
        self._given, self._tokenizer, self._logits_fn = given, tokenizer, logits_fn
        self._device = torch.device(device) if device else None

    @cached_property
    def network(self) -> Model:
        if callable(self._given):
            return self._given
        # Loading may draw random numbers, which training would then miss.
        with torch.random.fork_rng([]), torch.inference_mode(False):
            return load_model(self.name)

    def check(self, model: Model, tokenizer: Tokenizer, seq_len: int | None, cache: Path) -> None:
        """Refuse a reference that is the model itself, or cannot read the same windows."""
        reference = self.network
        TiledModel(reference, self._logits_fn)
        if _is_same_network(model, reference):
            raise UserError(
                "The reference is the model or a part of it, so the model would be compared with "
                "itself. PEFT changes a base model in place. Load the reference a second time, or "
                "take copy.deepcopy(base) before get_peft_model."
            )
        own = (
            load_own_tokenizer(reference, cache)
            if self._tokenizer is None
            else load_shared_tokenizer(self._tokenizer, cache)
        )
        if own is not None and (conflict := other_meaning(tokenizer, own)):
            raise UserError(
                f"The tokenizer of the reference gives other ids than {tokenizer.name} "
                f"({conflict}), and two models can be compared token by token only if they share "
                "one. Score each with its own tokenizer and no reference, and compare "
                "bits_per_byte."
            )
        try:
            check_model(reference, seq_len)
            lacked = range(embedding_size(reference) or 0, tokenizer.vocab_size)
            if not {*lacked} <= {*tokenizer.marker_ids()}:  # Plain text has no use for those.
                check_embedding(reference, tokenizer)
            if own is None:
                check_size_alone(
                    reference, tokenizer, "Pass reference_tokenizer= if that is its own."
                )
        except UserError as error:
            raise UserError(f"The reference does not fit. {error}") from None

    @contextmanager
    def logits(self, model: Model, device: torch.device) -> Iterator[LogitsOf]:
        with _moved(self.network, self._device or device):
            own, tiled = device_of(self.network, device), TiledModel(self.network, self._logits_fn)

            size = embedding_size(self.network)

            def logits_of(*inputs: Tensor) -> Tensor:
                if size and (most := int(inputs[0].max())) >= size:
                    raise UserError(
                        f"The reference has no row for the special token of id {most}. Pass it as "
                        'CausalLM(name, vocab_size=data.vocab_size), or reference="start".'
                    )
                with torch.autocast(device.type, enabled=False):
                    return tiled.logits(*(one.to(own) for one in inputs))

            with evaluating(self.network, own):
                yield logits_of


def _is_same_network(model: Model, reference: Model) -> bool:
    """A frozen teacher that a module holds beside its student is another network."""
    if not isinstance(reference, nn.Module):
        return model == reference
    ours, theirs = (
        {part for part in submodules(one) if list(part.parameters(recurse=False))}
        for one in (model, reference)
    )
    shared = set(submodules(model)) & set(submodules(reference))
    return bool(ours and ours == theirs) or any(hasattr(part, "base_layer") for part in shared)


@contextmanager
def _moved(reference: Model, device: torch.device) -> Iterator[None]:
    """Move a reference that is on the CPU to `device` and back, so training keeps its memory."""
    is_on_cpu = device_of(reference, device).type == "cpu"
    if not isinstance(reference, nn.Module) or not is_on_cpu or device.type == "cpu":
        yield
    else:
        try:
            with torch.inference_mode(False):
                reference.to(device)
            yield
        finally:
            with torch.inference_mode(False):
                reference.cpu()


class StartingWeights(Reference):
    """A module's weights from before training, kept on the CPU.

    A checkpoint gets only their digest. A resumed run has them if its module, as it was built and
    before the checkpoint was loaded into it, has that digest.
    """

    name = "start"

    def __init__(self, logits_fn: LogitsFn | None) -> None:
        self._logits_fn = logits_fn
        self._weights: dict[str, Tensor] = {}
        self._owner: LightningModule | None = None
        self._digest: str | None = None
        self._saved_digest: str | None = None
        # Until then there is nothing to compare with: the module may have been trained elsewhere.
        self.has_trained = False

    def before_loading(self, module: LightningModule) -> None:
        """Copy the weights that a checkpoint may be about to replace."""
        self._saved_digest = None
        if module is not self._owner or self._digest is None:
            self._owner, self._digest, self._weights = module, None, _copied(module)
            self.has_trained = False

    def save(self, checkpoint: dict[str, Any]) -> None:
        if self._digest is not None:
            checkpoint[_CHECKPOINT_KEY] = self._digest

    def load(self, checkpoint: dict[str, Any]) -> None:
        self._saved_digest = checkpoint.get(_CHECKPOINT_KEY)

    def settle(self, trainer: Trainer, module: LightningModule) -> None:
        """Once the module is built and loaded, know the start or refuse."""
        live = _tensors(module)
        if wraps_weights(trainer) or any(
            w.requires_grad and not _is_plain(w) for w in live.values()
        ):
            raise UserError(f'reference="start" cannot copy sharded weights. {_PASS_A_COPY}')
        is_loaded = trainer.ckpt_path is not None
        if self._digest is None and not is_loaded:
            self._weights.clear()  # The module's own setup may have built or changed them since.
            self._weights = _copied(module)
        self.has_trained |= is_loaded or trainer.state.fn == "fit"
        if not self.has_trained:
            tell(f'reference="start" has seen no training, so no KL is logged. {_PASS_A_COPY}')
        digest = self._digest or _digest(self._like(live, torch.device("cpu")))
        if is_loaded and digest != self._saved_digest:
            cause = (
                "the model was built with other weights than that run started from. Build it as "
                "that run did, with the same seed, in its __init__. Or:"
                if self._saved_digest
                else "that run did not note its starting weights."
            )
            raise UserError(
                f'reference="start" cannot go on from {trainer.ckpt_path}: {cause} {_PASS_A_COPY}'
            )
        self._digest = digest

    @contextmanager
    def logits(self, model: Any, device: torch.device) -> Iterator[LogitsOf]:
        """The module's own forward, with these weights in place of its own for each call."""
        live = _tensors(model)
        start = {id(live[name]): weight for name, weight in self._like(live).items()}
        # Tied here, since PyTorch would not restore a module that has two names.
        weights = {
            name: start[id(weight)]
            for prefix, part in model.named_modules(prefix="module")
            for name, weight in (
                *part.named_parameters(prefix, False, False),
                *part.named_buffers(prefix, False, False),
            )
            if id(weight) in start
        }
        caller = _Caller(model, TiledModel(model, self._logits_fn).logits)

        def logits_of(*inputs: Tensor) -> Any:
            with torch.compiler.set_stance("force_eager"):
                return torch.func.functional_call(caller, weights, inputs, tie_weights=False)

        yield logits_of

    def _like(
        self, live: dict[str, Tensor], device: torch.device | None = None
    ) -> dict[str, Tensor]:
        return {
            name: weight.to(device or live[name].device, live[name].dtype)
            for name, weight in self._weights.items()
            if name in live
        }


class _Caller(nn.Module):
    def __init__(self, module: nn.Module, function: LogitsOf) -> None:
        super().__init__()
        self.module, self.forward = module, function


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    """The parameters, and the buffers that are not mere caches."""
    buffers = {
        name: buffer
        for name, buffer in module.named_buffers()
        for owner, _, own_name in [name.rpartition(".")]
        if own_name not in module.get_submodule(owner)._non_persistent_buffers_set
    }
    return {**dict(module.named_parameters()), **buffers}


def _is_plain(weight: Tensor) -> bool:
    return type(weight) in (Tensor, nn.Parameter) and not weight.is_meta


def _copied(module: nn.Module) -> dict[str, Tensor]:
    """Quantized weights, which are subclasses, are never trained and need no copy."""
    with torch.inference_mode(False):
        plain = ((name, w) for name, w in _tensors(module).items() if _is_plain(w))
        return {name: weight.detach().to("cpu", copy=True) for name, weight in plain}


def _digest(weights: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for weight in weights.values():
        digest.update(weight.contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
