"""The command-line interface. Each command imports its implementation lazily, to keep startup fast."""

import atexit
import gc
import io
import signal
import sys
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import typer

from visionkit import __version__
from visionkit.cli import (
    audit,
    cache,
    compare,
    distill,
    drift,
    embed,
    evaluate,
    export,
    figures,
    info,
    masks,
    predict,
    preview,
    prune,
    review,
    serve,
    suggest,
    train,
    update,
)
from visionkit.errors import VisionkitError, VisionkitWarning, translate_import_errors
from visionkit.utils.allocator import raise_malloc_thresholds

app = typer.Typer(
    no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False
)
# `--help` lists the commands in this order.
_COMMANDS: dict[str, Callable[..., None]] = {
    "train": train.train_model,
    "evaluate": evaluate.evaluate_model,
    "compare": compare.compare_runs,
    "figures": figures.save_figures,
    "predict": predict.predict_images,
    "embed": embed.embed_images,
    "export": export.export_model,
    "serve": serve.serve_model,
    "drift": drift.detect_drift,
    "update": update.update_model,
    "prune": prune.prune_model,
    "distill": distill.distill_model,
    "audit": audit.audit_dataset,
    "preview": preview.preview_dataset,
    "masks": masks.check_masks,
    "cache": cache.manage_cache,
    "suggest": suggest.suggest_images,
    "review": review.review_images,
    "list": info.list_components,
    "recipe": info.print_recipe,
    "summary": info.summarize_model,
    "fetch": info.download_weights,
}
for _name, _command in _COMMANDS.items():
    app.command(_name)(_command)


@app.callback(invoke_without_command=True)
def _handle_global_options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Train, evaluate and deploy image classifiers."""
    if version:
        print(f"visionkit {__version__}")
        raise typer.Exit


def main() -> None:
    # torch creates many long-lived objects. Garbage collection during its import and at exit would add
    # almost a second to every command.
    gc.set_threshold(20_000)
    atexit.register(_skip_final_garbage_collection)
    raise_malloc_thresholds()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # an unencodable file name must not abort a run
            stream.reconfigure(errors="backslashreplace")
    received_signals: list[int] = []

    def handle_signal(signal_number: int, _frame: object) -> None:
        received_signals.append(signal_number)
        sys.exit(128 + signal_number)

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(signal_number) is not signal.SIG_IGN:
            signal.signal(signal_number, handle_signal)
    warnings.formatwarning = _format_warning
    try:
        with translate_import_errors("This"):
            app(prog_name="visionkit")
    except VisionkitError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {error.strerror or error}{f': {error.filename}' if error.filename else ''}")
    finally:
        if received_signals:  # a library may have converted the interrupt to another exception
            is_resumable = sys.argv[1:2] in (["train"], ["update"], ["prune"])
            hint = " Add --resume to the same command to continue." if is_resumable else ""
            print(f"Interrupted.{hint}", file=sys.stderr)
            sys.exit(128 + received_signals[0])


def _skip_final_garbage_collection() -> None:
    if "triton" not in sys.modules:  # triton (CUDA builds) would report uncollected objects as leaks
        gc.freeze()


def _format_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> str:
    return f"{'Warning' if category is VisionkitWarning else category.__name__}: {message}\n"
