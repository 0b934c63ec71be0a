"""Arguments, options and output functions shared by the commands."""

import functools
import inspect
import os
from collections.abc import Callable, Container
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

DataArgument = Annotated[
    str, Argument(metavar="DATA", help="A directory, an archive, a label table or a registered dataset.")
]
ModelArgument = Annotated[Path, Argument(metavar="MODEL", help="A run directory or an exported .onnx file.")]
RootOption = Annotated[Path | None, Option(help="The image directory of a table or a registered dataset.")]
SubgroupOption = Annotated[
    list[str] | None,
    Option(metavar="COLUMN", help="Report metrics per value of a column, such as site. May be repeated."),
]
DeviceOption = Annotated[str, Option(help="The device: auto, cpu, mps, cuda or cuda:N.")]
ProviderOption = Annotated[
    str | None, Option(metavar="NAME", help="The ONNX execution provider, such as cpu, cuda or tensorrt.")
]
JsonOption = Annotated[bool, Option("--json", help="Print JSON.")]
SettingsOption = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a recipe key. May be repeated.")
]
ParentRunArgument = Annotated[Path, Argument(metavar="RUN", help="A trained run. It is never modified.")]
OutputRunOption = Annotated[Path, Option(metavar="RUN2", help="The directory for the new run.")]
EpochsOption = Annotated[int | None, Option(help="The total number of epochs over all stages.")]
LearningRateOption = Annotated[float | None, Option(help="The learning rate.")]
MaxSizeOption = Annotated[
    str | None, Option(metavar="SIZE", help="The maximum size of the exported model, such as 10MB.")
]
MaxLatencyOption = Annotated[
    str | None, Option(metavar="TIME", help="The export's maximum time per image on one core, such as 10ms.")
]
OldDataOption = Annotated[Path | None, Option(metavar="DIR", help="The run's dataset, if it has moved.")]
RunDataOption = Annotated[
    str | None, Option("--data", metavar="DATA", help="The run's dataset, if it has moved.")
]
ResumeOption = Annotated[bool, Option("--resume", help="Resume from the run's saved state, if it has one.")]
OptionalDataArgument = Annotated[
    str | None, Argument(metavar="[DATA]", help="The labelled dataset: a directory, an archive or a table.")
]
UnlabelledOption = Annotated[Path | None, Option(metavar="DIR", help="A directory of unlabelled images.")]
PathsArgument = Annotated[list[str], Argument(metavar="PATH...", help="Image files or directories.")]
ExactOption = Annotated[bool, Option(help="Compute in float32. --no-exact lets a patch model use bfloat16.")]
# The flag for each key of `DatasetKeywords`, in the order of `--help`.
_DATASET_FLAGS: dict[str, Any] = {
    "label": Annotated[
        str | None,
        Option(metavar="COLUMN", help="The label column, comma-separated 0/1 columns, or 'folder'."),
    ],
    "group": Annotated[
        str | None,
        Option(help="Groups that stay in one split: a column, 'subfolder', a file name pattern, or 'none'."),
    ],
    "split": Annotated[str | None, Option(metavar="COLUMN", help="The split column, or 'none'.")],
    "level": Annotated[int | None, Option(metavar="N", help="The depth of the class directories, from 1.")],
    "task": Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="`single`, `multi` (multi-label), `ordinal`, `regression`, `anomaly` or a plugin's.",
        ),
    ],
    "order": Annotated[
        str | None, Option(metavar="A,B,C", help="The classes of the ordinal task, from lowest to highest.")
    ],
    "normal": Annotated[
        str | None, Option(metavar="A,B", help="The classes of normal images for the anomaly task, or 'all'.")
    ],
    "images": Annotated[
        str | None, Option(metavar="COLUMN,...", help="The columns that name the images of one case.")
    ],
    "case": Annotated[
        str | None, Option(metavar="COLUMN", help="Predict once for all rows with the same value in it.")
    ],
    "features": Annotated[
        str | None, Option(metavar="COLUMN,...", help="Numeric or categorical columns to use as inputs.")
    ],
    "root": RootOption,
    "format": Annotated[
        str | None, Option(metavar="NAME", help="The data format, if it is not detected. See `list formats`.")
    ],
}

type Command = Callable[..., None]


def add_dataset_flags(unsupported: Container[str] = ()) -> Callable[[Command], Command]:
    """Return a decorator that expands a command's keyword-only `dataset_options` into the dataset flags."""
    flag_parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in _DATASET_FLAGS.items()
        if name not in unsupported
    ]

    def decorate_command(command: Command) -> Command:
        @functools.wraps(command)
        def run_command(**arguments: Any) -> None:
            dataset_options = {flag.name: arguments.pop(flag.name) for flag in flag_parameters}
            command(**arguments, dataset_options=dataset_options)

        parameters: list[inspect.Parameter] = []
        for parameter in inspect.signature(command).parameters.values():
            parameters += flag_parameters if parameter.name == "dataset_options" else [parameter]
        vars(run_command)["__signature__"] = inspect.Signature(parameters)  # Typer inspects `__signature__`
        return run_command

    return decorate_command


def parse_settings(settings: list[str] | None) -> dict[str, Any]:
    from visionkit.recipes.overrides import parse_setting

    return dict(map(parse_setting, settings or ()))


def print_on_rank_zero(text: str) -> None:
    """Print `text` only on rank 0, so that it appears once under `torchrun`."""
    if os.environ.get("RANK", "0") == "0":
        print(text)
