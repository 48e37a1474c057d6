"""The checks of `fit_many`'s trainers and data. Nothing is trained until every member has passed."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from fastbp._examples import Examples
from fastbp._fitting import Fit, FitOptions, training_examples, validation_examples
from fastbp._trainer import Trainer


class MemberData(NamedTuple):
    """One member's data, as the caller gave it. Members that share data share one."""

    data: tuple[Any, Any, Any]
    initial_state: Any
    validation: Any


def checked_trainers(trainers: Iterable[Trainer]) -> list[Trainer]:
    members = list(trainers)
    places: dict[int, int] = {}
    for index, trainer in enumerate(members):
        if not isinstance(trainer, Trainer):
            raise TypeError(f"trainers[{index}] must be a Trainer, not {type(trainer).__name__}")
        if (first := places.setdefault(id(trainer._learning.network), index)) != index:
            raise ValueError(f"trainers {first} and {index} have the same network; give each its own")
    return members


def _each(name: str, value: Any, count: int, sizes: tuple[int, ...]) -> list[Any]:
    if isinstance(value, list) and len(value) != count:
        raise ValueError(f"{name} lists {len(value)} entries for {count} trainers; to share it, pass one tuple")
    entries = value if isinstance(value, list) else [value]
    for entry in entries:
        if not (isinstance(entry, tuple) and len(entry) in sizes) and (entry is not None or name == "data"):
            raise TypeError(f"{name} must be a tuple (x, y), or a list with such a tuple for each trainer")
    return entries if isinstance(value, list) else entries * count


def data_of(count: int, data: Any, fit_options: dict[str, Any]) -> list[MemberData]:
    """Takes the options that are data out of `fit_options`."""
    weights, state = fit_options.pop("sample_weight", None), fit_options.pop("initial_state", None)
    validation = fit_options.pop("validation", None)
    distinct = count if isinstance(data, list) or isinstance(validation, list) else 1
    shared: dict[tuple[int, ...], MemberData] = {}
    datasets = []
    for own, held in zip(
        _each("data", data, distinct, (2, 3)), _each("validation", validation, distinct, (2,)), strict=True
    ):
        if len(own) == 3 and weights is not None:
            raise ValueError("sample weights are given twice, in data and as sample_weight")
        key = tuple(map(id, (*own, None, *(held or ()))))
        datasets.append(shared.get(key) or shared.setdefault(key, MemberData((*own, weights)[:3], state, held)))
    return datasets if distinct == count else datasets * count


def checked_twins(trainers: list[Trainer], datasets: list[MemberData], options: FitOptions) -> list[Fit]:
    """For each member, the checked fit of the first one that reads the same data in the same way.

    So shared data is converted once for each kind of network, and scanned once for each way of reading it.
    """
    converted: dict[Any, tuple[Examples, Examples | None]] = {}
    checked: dict[Any, Fit] = {}
    firsts: dict[str, Fit] = {}  # on each device
    twins = []
    for index, (trainer, dataset) in enumerate(zip(trainers, datasets, strict=True)):
        network, settings, device = trainer._learning.network, trainer._learning.settings, trainer._device
        scoring = (settings.loss, settings.washout, settings.bptt, settings.batch_size, type(settings.optimizer))
        reading = (id(dataset), network._plan, network._readout, network._units.fingerprint, scoring, device)
        if (twin := checked.get(reading)) is None:
            form = (id(dataset), network.inputs, network.state_size > 0, network.readout, device)
            try:
                if form not in converted:
                    examples = training_examples(trainer, *dataset.data, dataset.initial_state)
                    converted[form] = (examples, validation_examples(trainer, dataset.validation))
                twin = checked[reading] = Fit(trainer, *converted[form], options, firsts.get(device))
                firsts.setdefault(device, twin)
                twin.check()
            except (TypeError, ValueError, MemoryError) as error:
                raise type(error)(f"for trainer {index}: {error}") from None
        twins.append(twin)
    return twins
