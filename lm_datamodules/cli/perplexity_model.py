"""From the command's MODEL to a network and its tokenizer."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..datamodule import LMDataModule
from ..errors import MissingFileError, UserError, first_line
from ..loading.serialization import NOT_SAVED, deserialize
from ..loading.state import DataState
from ..model.checkpoints import SHARDED_METADATA, read_checkpoint
from ..model.networks import build_network
from ..model.pretrained import download_model, load_pretrained, revision_folder
from ..model.vocabulary import other_meaning
from ..tokenization import Tokenizer, load_tokenizer

_TOKENIZER_ARGUMENTS = ("tokenizer", "bos_token", "eos_token", "pad_token")


def choose_device(name: str | None, flag: str = "--device") -> torch.device:
    """The named device, if it works here, or else a GPU if there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, device=name).device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise UserError(
            f"{flag} {name} cannot be used ({first_line(error)[:200]}). Pass one that this "
            "machine has, such as cpu."
        ) from error


class ModelSource:
    """A Hub name, `name@revision`, a folder or a checkpoint. Only `load` reads the weights."""

    def __init__(self, name: str) -> None:
        self._name = name
        path = Path(name).expanduser()
        if not path.exists() and (name.startswith((".", "/", "~")) or path.suffix == ".ckpt"):
            raise MissingFileError(f"{name}: no such file or folder. Check the path.")
        if (path / SHARDED_METADATA).exists():
            raise UserError(
                f"{name} is a sharded checkpoint. Make one file of it with `python -m "
                f"lightning.pytorch.utilities.consolidate_checkpoint {name}`, and pass that."
            )
        self._checkpoint = read_checkpoint(path) if path.is_file() else None
        self._repo, _, revision = name.partition("@")
        is_pinned = revision and not path.exists()
        self._snapshot = revision_folder(self._repo, revision) if is_pinned else None

    def tokenizer(self, given: str | None, allow_other: bool) -> Tokenizer:
        """The one given, or else the one that the model was trained with."""
        if given is None:
            return self._own_tokenizer()
        tokenizer = load_tokenizer(given)
        try:
            own = tokenizer if allow_other else self._own_tokenizer()
        except Exception:  # One is often given because the saved one cannot be had.
            return tokenizer
        if conflict := other_meaning(tokenizer, own):
            raise UserError(
                f"--tokenizer {given} is not the one that {self._name} was trained with: "
                f"{conflict}. Leave it out or, if that is on purpose, add --allow_other_tokenizer."
            )
        return tokenizer

    def _own_tokenizer(self) -> Tokenizer:
        try:
            if self._snapshot is not None:
                tokenizer = load_tokenizer(self._snapshot)
                tokenizer.name = self._name
                return tokenizer
            if self._checkpoint is None:
                return load_tokenizer(self._name)
            states = [key for key, value in self._checkpoint.items() if DataState.is_one(value)]
            saved = self._checkpoint.get("datamodule_hyper_parameters", {})
            return _saved_tokenizer(next(iter(states), ""), saved)
        except UserError as error:
            cause = first_line(error.__cause__ or error)
            raise UserError(
                f"Could not find the tokenizer of {self._name} ({cause}). Check the name, or pass "
                "--tokenizer."
            ) from error

    def load(self, dtype_name: str) -> nn.Module:
        """The network, on the CPU."""
        dtype = getattr(torch, dtype_name)
        if self._snapshot is not None:
            download_model(self._repo, self._snapshot.name)
            return load_pretrained(str(self._snapshot), dtype)
        if self._checkpoint is None:
            return load_pretrained(self._name, dtype)
        config = self._checkpoint.get("hyper_parameters", {}).get("model")
        if not isinstance(config, Mapping):
            raise UserError(
                f"{self._name} is not from a CausalLM around a Transformers model, so it does not "
                "say what the network is. Load it in Python, and call evaluate_perplexity."
            )
        network = build_network(config, None)
        saved = self._checkpoint.get("state_dict", {})
        try:
            network.load_state_dict({key.removeprefix("model."): saved[key] for key in saved})
        except RuntimeError as error:
            raise UserError(
                f"The weights in {self._name} do not fit the config in it. Load it in Python with "
                "the class that saved it, and call evaluate_perplexity."
            ) from error
        # Not `network.to(dtype)`, which would round the rotary frequencies too.
        for weight in network.parameters():
            weight.data = weight.data.to(dtype)
        return network


def _saved_tokenizer(class_name: str, arguments: Mapping[str, Any]) -> Tokenizer:
    """The tokenizer of the DataModule that was made with these arguments."""
    spec, *tokens = map(arguments.get, _TOKENIZER_ARGUMENTS)
    if sources := arguments.get("sources"):
        # A mixture's keywords apply to its sources, which all have the same tokenizer or none.
        shared = {key: arguments[key] for key in _TOKENIZER_ARGUMENTS if arguments.get(key)}
        for source in sources.values() if isinstance(sources, Mapping) else sources:
            if isinstance(source, Mapping) and (own := source["init_args"] | shared).get(
                "tokenizer"
            ):
                return _saved_tokenizer(source["class_path"].rpartition(".")[2], own)
    if spec is None or spec == NOT_SAVED:
        raise UserError("the checkpoint names none")
    if spec != "char":
        return load_tokenizer(spec, *tokens)
    # The alphabet is the corpus's, so this takes the DataModule. Naming its class imports it.
    if not hasattr(import_module("..", __package__), class_name):
        raise UserError('"char" needs the DataModule, which the checkpoint does not describe')
    settings = {key: value for key, value in arguments.items() if not key.startswith("_")}
    saved = {"class_path": class_name, "init_args": settings}
    return deserialize("The DataModule", saved, LMDataModule)._tokenizer
