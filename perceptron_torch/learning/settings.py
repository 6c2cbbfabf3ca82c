"""Every training setting, declared once. The estimators, the module and configs inherit them."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from numbers import Integral, Real
from types import NoneType
from typing import Any, Literal, TypeVar, get_args, get_origin

from perceptron_torch.output import text

MAX_EPOCHS = 100
MAX_JUDGED_EPOCHS = 400  # Held-out rows end nearly every run long before.

T = TypeVar("T", bound="Settings")
C = TypeVar("C", bound=type)


@dataclass(kw_only=True, eq=False)
class Settings:
    """They have no methods, since the estimators inherit them."""


@dataclass(kw_only=True, eq=False)
class CommonSettings(Settings):
    """What the rule and SGD share.

    Args:
        lr: The learning rate. By default 0.5 for the rule, and for SGD set by the data's size.
        keep: Which weights to keep: their average, the last, or the best: those of the epoch with
            the fewest training errors. By default the average, but for SGD with a given lr or
            one cycle the last.
        patience: Stop after this many epochs without improvement. With auto, training stops by
            itself. With None only convergence or the epoch limit ends it, and no row is held out.
        standardize: Centre and scale the features inside; the kept weights still take raw rows.
            With auto the rule does so if its margin is auto, and SGD unless lr is given.
        class_weight: Multiplies each row's step: balanced, or a mapping from label to weight.
    """

    lr: float | None = None
    keep: Literal["average", "last", "best", None] = None
    patience: int | Literal["auto"] | None = "auto"
    standardize: bool | Literal["auto"] = "auto"
    class_weight: Literal["balanced"] | dict[Any, float] | None = None


@dataclass(kw_only=True, eq=False)
class RuleSettings(CommonSettings):
    """The perceptron rule.

    Args:
        margin: Rule: also update on a right row whose score leads by no more than this. None is
            the textbook rule, and auto follows the length of the rows.
        noise: Rule: the size of the random numbers that are added to a row's scores before it is
            judged. With auto it follows the automatic margin, and is 0 with any other.
        multiclass: Rule: the classes' units compete (joint), or each learns its class against
            the rest (ovr).
        backend: Rule: the code that runs it. With auto, a compiled kernel on the CPU and torch
            operations on any other device.
    """

    margin: float | Literal["auto"] | None = "auto"
    noise: float | Literal["auto"] = "auto"
    multiclass: Literal["joint", "ovr"] = "joint"
    backend: Literal["auto", "torch", "triton", "reference"] = "auto"


@dataclass(kw_only=True, eq=False)
class SGDSettings(CommonSettings):
    """Gradient descent on the squared error.

    Args:
        batch_size: SGD: the rows in a step. By default set by the number of rows; in a module,
            one step for each of the loader's batches.
        momentum: SGD: the momentum.
        weight_decay: SGD: the L2 penalty.
        schedule: SGD: the rate is constant, or rises and falls to 0 over all epochs (one_cycle).
            With auto it is constant, except in a fit or a command that is given lr or keep.
        max_grad_norm: SGD: longer gradients are shortened to this. With auto, an MLP's are,
            and those of sigmoid units with many classes.
    """

    batch_size: int | None = None
    momentum: float = 0.9
    weight_decay: float = 0.0
    schedule: Literal["auto", "constant", "one_cycle"] = "auto"
    max_grad_norm: float | Literal["auto"] | None = "auto"


@dataclass(kw_only=True, eq=False)
class LearnerSettings(RuleSettings, SGDSettings):
    """The settings of either method."""


@dataclass(kw_only=True, eq=False)
class NetworkSettings(Settings):
    """The hidden layers.

    Args:
        hidden_sizes: MLP: the units in each hidden layer.
        activation: MLP: the hidden units.
    """

    hidden_sizes: tuple[int, ...] = (128,)
    activation: Literal["sigmoid", "relu"] = "sigmoid"


@dataclass(kw_only=True, eq=False)
class OrderSettings(Settings):
    """For callers that hold all the rows.

    Args:
        shuffle: Visit the rows in a new order each epoch.
    """

    shuffle: bool = True


def taken_from(source: Any, kind: type[T]) -> T:
    """The settings of one kind, out of an object that has more."""
    return kind(**{field.name: getattr(source, field.name) for field in fields(kind)})


def changed(settings: Settings) -> dict[str, Any]:
    """Those that are not at their defaults."""
    values = ((field, getattr(settings, field.name)) for field in fields(settings))
    return {field.name: value for field, value in values if value != field.default}


def check(settings: Settings) -> None:
    """Refuse values that make no sense. It is not done on creation, as scikit-learn asks."""
    for field in fields(settings):
        name, value = field.name, getattr(settings, field.name)
        if value is field.default:
            continue
        kinds = (field.type, *get_args(field.type))
        words = [word for k in kinds if get_origin(k) is Literal for word in get_args(k)]
        words += [None] * (NoneType in kinds) + [True, False] * (bool in kinds)
        if isinstance(value, dict) and name == "class_weight":
            for label, weight in value.items():
                require_number(f"class_weight[{label!r}]", weight)
        elif float in kinds and value not in words:
            require_number(name, value, zero_is_allowed=name not in ("lr", "max_grad_norm"))
        elif int in kinds and value not in words and get_origin(field.type) is not tuple:
            require_count(name, value)
        elif words and float not in kinds and int not in kinds:
            require_one_of(name, value, tuple(words), "a dict" if name == "class_weight" else "")


def is_automatic(settings: CommonSettings) -> bool:
    """Whether one method's settings are the defaults, which held-out rows judge."""
    if isinstance(settings, RuleSettings):
        is_left_open = settings.margin == "auto"
    else:
        is_left_open = settings.lr is None and getattr(settings, "schedule", None) != "one_cycle"
    return is_left_open and settings.keep in (None, "average")


def for_rows(settings: SGDSettings, rows: int, is_whole_run: bool) -> SGDSettings:
    """With the choices filled in that a caller who holds all the rows can make."""
    # Small data gets small batches, or an epoch would be a handful of steps.
    size = min(256, 2 ** round(math.log2(max(4, min(16, rows / 64), rows / 128))))
    settings = replace(
        settings, batch_size=size if settings.batch_size is None else settings.batch_size
    )
    if settings.schedule == "auto" and is_whole_run and not is_automatic(settings):
        settings.schedule = "one_cycle"
    return settings


def class_weight_by_index(class_weight: Any, indices: dict[Any, int]) -> Any:
    """A dict by label as one by class index. `indices` has each way to name a class."""
    if not isinstance(class_weight, dict):
        return class_weight
    by_index = {
        indices[label]: weight for label, weight in class_weight.items() if label in indices
    }
    strangers = [label for label in class_weight if label not in indices]
    # A fold may lack a rare class, but then the other classes all have a weight.
    if strangers and by_index.keys() != set(indices.values()):
        raise ValueError(
            f"class_weight names {text.listed(strangers)}, but the classes are "
            f"{text.listed(list(indices))}"
        )
    return by_index


def with_settings_described(group: type | None = None) -> Callable[[C], C]:
    """Add to a class's `help()` a group's descriptions, or those that it inherits."""

    def describe(cls: C) -> C:
        bases = group.__mro__ if group else cls.__mro__[1:]
        docs = (inspect.cleandoc(base.__doc__ or "") for base in bases if is_dataclass(base))
        own = inspect.cleandoc(cls.__doc__ or "")
        own += "" if "Args:" in own else "\n\nArgs:"
        cls.__doc__ = own + "".join(doc.partition("Args:")[2] for doc in docs)
        return cls

    return describe


def names_in(*groups: type[Settings]) -> set[str]:
    return {field.name for group in groups for field in fields(group)}


def require_effect(settings: Settings, effective: set[str], model: str, prefix: str = "") -> None:
    """A setting that would be ignored is more likely a mistake than a wish."""
    for name, value in changed(settings).items():
        if name not in effective:
            raise ValueError(f"{prefix}{name}={value!r} has no effect on {model}; remove it")


def require_count(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise ValueError(f"{name} must be a whole number of 1 or more, not {value!r}")


def require_number(name: str, value: Any, zero_is_allowed: bool = True) -> None:
    is_number = isinstance(value, Real) and 0 <= float(value) < math.inf
    if not is_number or (value == 0 and not zero_is_allowed):
        least = "of 0 or more" if zero_is_allowed else "above 0"
        raise ValueError(f"{name} must be a finite number {least}, not {value!r}")


def require_one_of(name: str, value: Any, choices: tuple[Any, ...], other: str = "") -> None:
    if value not in choices:
        named = ", ".join([*map(repr, choices), *([other] if other else [])])
        raise ValueError(f"{name} must be one of {named}, not {value!r}")
