"""Document isolation: readying a model for it, and measuring whether documents leak."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from transformers import Cache, PreTrainedModel

from ..errors import UserError, first_line
from ..loading.batches import flash_guards
from ..loading.ranks import tell
from .models import evaluating, find_transformer, has_forward, sees_ahead

# A kernel may refuse the narrow rows, or take documents in one row only.
_WIDTHS = (15, 128)
_ROWS = 8
_IDS = 64
_TARGETS = ("labels", "targets")
# Larger buffers are quantized weights or tables, which are too costly to copy.
_LARGEST_SAVED_BUFFER = 2**20
WITHOUT_ISOLATION = "Packed() or BestFit(isolate_documents=False)"


def keep_documents_apart(model: nn.Module) -> None:
    """Ready a model for batches of isolated documents, in a loop with no Trainer.

    It makes FlashAttention heed `position_ids` at any batch size, and then measures whether one
    document changes the next. Call it on every rank, once the model is on its device, and under
    the autocast that the model needs. A Trainer does all this by itself.

    Raises:
        UserError: If documents leak into each other, or that cannot be measured.
    """
    supply_document_ends(model)
    device = next((weight.device for weight in model.parameters()), torch.device("cpu"))
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module
    refuse(find_leak(model, device, max(_WIDTHS)))


def refuse(leaking: str | None) -> None:
    if leaking:
        raise UserError(
            f"The batches isolate documents, but {leaking} lets them leak: changing one document "
            "changed its output for the next. Give each document a row with PerDocument(), or let "
            f"them see each other with {WITHOUT_ISOLATION}. Or use a model that starts afresh "
            "where position_ids do. A module's own forward(input_ids, position_ids) is what is "
            "measured: it must pass on position_ids and use_cache=False, or build the mask."
        )


class _NotFiniteError(Exception):
    """The model has diverged, which is no reason to end its run."""


def find_leak(model: nn.Module, device: torch.device, width: int) -> str | None:
    """The name of a network in `model` that leaks, if any does. It refuses if it cannot tell."""
    if width < 3:
        return None
    failures: list[str] = []
    try:
        verdicts = list(_verdicts(model, device, width, failures))
    except _NotFiniteError:
        tell(f"The output of {type(model).__name__} is NaN.")
        return None
    # A lone table has no layer through which one token could reach another.
    layers = sum(bool(list(part.parameters(recurse=False))) for part in model.modules())
    if not verdicts and (failures or layers > 1):
        raise UserError(
            f"The batches isolate documents, but whether {type(model).__name__} keeps them apart "
            f"could not be measured ({failures[0] if failures else 'it has no forward'}). Give it "
            "a forward(input_ids, position_ids) that returns logits. Or give each document a row "
            f"with PerDocument(), or let them see each other with {WITHOUT_ISOLATION}."
        )
    return next((_name(network) for network, leaks in verdicts if leaks), None)


def _verdicts(
    module: nn.Module, device: torch.device, width: int, failures: list[str]
) -> Iterator[tuple[nn.Module, bool]]:
    """Each outermost network that can be measured, and whether it leaks."""
    parameters = _parameters(module)
    # A forward without positions may be for inference only, with the steps going round it.
    inner_takes_them = any(map(_takes_positions, _networks_in(module)))
    is_tried = parameters and (_takes_positions(module) or not inner_takes_them)
    if is_tried and (leaks := _leaks_at_any_shape(module, device, width, failures)) is not None:
        has_other_means = any(map(_takes_more_than_ids, (module, *_networks_in(module))))
        if not leaks or _takes_positions(module) or not has_other_means:
            yield module, leaks
            return
        failures.append("it takes no position_ids, and leaks when given the ids alone")
    # FSDP would take a part that is called first for the root.
    if not hasattr(module, "unshard"):
        for network in _networks_in(module):
            yield from _verdicts(network, device, width, failures)


def _leaks_at_any_shape(
    network: nn.Module, device: torch.device, widest: int, failures: list[str]
) -> bool | None:
    """By the first shape of batch that the network takes. None if it takes none."""
    for width, rows in product(sorted({min(width, widest) for width in _WIDTHS}), (_ROWS, 1)):
        try:
            return _leaks(network, device, width, rows)
        except (UserError, _NotFiniteError):
            raise
        except Exception as error:  # The call is a guess, and a kernel may raise anything.
            failures.append(first_line(error))
    return None


def _leaks(network: nn.Module, device: torch.device, width: int, rows_at_once: int) -> bool:
    """Each row has three documents. The middle one is watched while the others change rows.

    Moving documents keeps the load of each expert in a mixture, and so nearly all rounding. What
    rounding is left shows when the last document moves, which a causal model cannot see.
    """
    if any(map(is_lazy, network.parameters())):
        raise ValueError("its weights are not made yet")
    sizes = (part.num_embeddings for part in network.modules() if isinstance(part, nn.Embedding))
    known = min([_IDS, *(size for size in sizes if size > 2)])
    length = width // 3

    def watched(moved: int | None) -> Tensor:
        with evaluating(network, device), _keeping_buffers(network):
            generator = torch.Generator().manual_seed(0)
            ids = torch.randint(known, (_ROWS, width), generator=generator, device="cpu")
            ids[:, length - 1] = torch.arange(_ROWS) % known
            documents = list(ids.to(device).tensor_split([length, width - length], dim=1))
            if moved is not None:
                documents[moved] = documents[moved].roll(1, 0)
            counts = torch.cat([torch.arange(part.shape[1], device=device) for part in documents])
            with torch.compiler.set_stance("force_eager"):
                outputs = [
                    _call(network, rows, counts.repeat(rows_at_once, 1))[:, length : width - length]
                    for rows in torch.cat(documents, 1).split(rows_at_once)
                ]
            return torch.cat(outputs).flatten(1).cpu()

    plain, *others = watched(None), watched(0), watched(2)
    # A model may rule ids out with an infinite logit.
    base, *changed = (output.double().nan_to_num(torch.nan, 0, 0) for output in (plain, *others))
    change, rounding = ((output - base).norm(dim=1) for output in changed)
    if (change + rounding).isnan().any():
        raise _NotFiniteError
    floor = max(1e-5, torch.finfo(plain.dtype).eps / 16) * base.norm(dim=1)
    return bool((change > floor + 4 * rounding.max()).all())


def _call(network: nn.Module, ids: Tensor, positions: Tensor) -> Tensor:
    """The network's output for each position, given what it takes of a batch."""
    parameters = _parameters(network)
    first = next(iter(parameters.values()))
    batch: dict[str, Any] = {"position_ids": positions, "use_cache": False}
    if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        batch = {name: value for name, value in batch.items() if name in parameters}
    elif find_transformer(network) is None:
        del batch["use_cache"]
    for name in _TARGETS:
        if name in parameters and parameters[name].default is first.empty:
            batch[name] = ids.clone()
    if "input_ids" in parameters or first.kind in (first.VAR_KEYWORD, first.KEYWORD_ONLY):
        output = network(input_ids=ids, **batch)
    else:
        output = network(ids, **batch)
    if hasattr(output, "full_tensor"):
        output = output.full_tensor()
    values = output.values() if isinstance(output, Mapping) else output
    for value in values if isinstance(output, Mapping | tuple | list) else [output]:
        if isinstance(value, Tensor) and value.is_floating_point() and value.shape[:2] == ids.shape:
            return value
    raise ValueError("it returns no logits")


@contextmanager
def _keeping_buffers(network: nn.Module) -> Iterator[None]:
    """Undo counters and running statistics. A table that has grown stays."""
    saved = {
        name: buffer.clone()
        for name, buffer in network.named_buffers()
        if buffer.numel() <= _LARGEST_SAVED_BUFFER
    }
    try:
        yield
    finally:
        for name, buffer in network.named_buffers():
            before = saved.get(name)
            if before is not None and before.shape == buffer.shape and (before != buffer).any():
                buffer.copy_(before)


def _networks_in(module: nn.Module) -> list[nn.Module]:
    """The children that hold an embedding and may be causal language models."""
    return [
        child
        for child in module.children()
        if any(isinstance(part, nn.Embedding) for part in list(child.modules())[1:])
        and not sees_ahead(child)
    ]


def _unwrapped(module: nn.Module) -> nn.Module:
    """Without the wrappers of `torch.compile` and FSDP, which hide the signature."""
    for name in ("_orig_mod", "_fsdp_wrapped_module"):
        if (inner := module._modules.get(name)) is not None:
            return _unwrapped(inner)
    return module


def _parameters(module: nn.Module) -> Mapping[str, inspect.Parameter]:
    """Those of its forward, or none if it defines no forward."""
    inner = _unwrapped(module)
    return inspect.signature(inner.forward).parameters if has_forward(inner) else {}


def _takes_positions(module: nn.Module) -> bool:
    parameters = _parameters(module).values()
    return any(p.name == "position_ids" or p.kind is p.VAR_KEYWORD for p in parameters)


def _takes_more_than_ids(module: nn.Module) -> bool:
    return any(name not in _TARGETS for name in list(_parameters(module))[1:])


def _name(network: nn.Module) -> str:
    outer = type(_unwrapped(network)).__name__
    inner = find_transformer(network)
    return outer if inner in (None, _unwrapped(network)) else f"{type(inner).__name__} in {outer}"


def uses_flash(transformer: Any) -> bool:
    return "flash" in (transformer.config._attn_implementation or "")


def supply_document_ends(model: nn.Module) -> None:
    """Hook each part that uses FlashAttention. Inner ones too: PEFT skips the outer one's hooks."""
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and uses_flash(part):
            flash_guards.add(part)
            is_hooked = _with_document_ends in part._forward_pre_hooks.values()
            parameters = inspect.signature(part.forward).parameters.values()
            if not is_hooked and any(p.kind is p.VAR_KEYWORD for p in parameters):
                part.register_forward_pre_hook(_with_document_ends, with_kwargs=True)


def _with_document_ends(
    transformer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    positions = kwargs.get("position_ids")
    if positions is None or positions.ndim != 2 or not uses_flash(transformer):
        return None
    if any(kwargs.get(name) is not None for name in ("attention_mask", "cu_seq_lens_q")):
        return None
    # Generation is left alone. Its cache goes by several names.
    if any(isinstance(value, Cache) for value in (*args, *kwargs.values())):
        return None
    inputs = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
    rows = next((len(given) for given in inputs if isinstance(given, Tensor)), len(positions))
    is_first = positions.expand(rows, -1) == 0
    is_first[:, 0] = True
    starts = is_first.flatten().nonzero()[:, 0]
    ends = torch.nn.functional.pad(starts, (0, 1), value=is_first.numel()).int()
    # An upper bound will do, and one that never changes spares a compiled model new graphs.
    longest = positions.shape[1]
    lengths = {"max_length_q": longest, "max_length_k": longest}
    return args, kwargs | lengths | {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends}
