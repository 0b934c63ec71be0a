"""The `predict` command."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import visionkit
from visionkit.cli import options
from visionkit.cli.streams import ignore_broken_pipes


def predict_images(
    model: options.ModelArgument,
    paths: Annotated[
        list[str],
        Argument(metavar="PATH...", help="Image files or directories; tables for a model of cases."),
    ],
    as_json: options.JsonOption = False,
    csv: Annotated[Path | None, Option(metavar="FILE", help="Also write the predictions as CSV.")] = None,
    grid: Annotated[Path | None, Option(metavar="FILE", help="Plot the first predictions as a grid.")] = None,
    grad_cam: Annotated[
        Path | None, Option(metavar="DIR", help="Write each image's heatmap: Grad-CAM or patch attribution.")
    ] = None,
    sort: Annotated[
        Path | None, Option(metavar="DIR", help="Copy each image into DIR/CLASS or DIR/_review.")
    ] = None,
    root: Annotated[
        Path | None, Option(metavar="DIR", help="The image directory of a table of cases.")
    ] = None,
    device: options.DeviceOption = "auto",
    provider: options.ProviderOption = None,
    exact: options.ExactOption = True,
) -> None:
    """Classify images or cases. The exit status is 1 if any image is unreadable."""
    from visionkit.workflows.predict import format_prediction, predict_files

    predictor = visionkit.load(model, device=device, provider=provider, exact=exact)
    has_errors = False
    with ignore_broken_pipes() if csv or grid or grad_cam or sort else contextlib.nullcontext():
        if predictor.preprocessing.mask_blend:
            print("Warning: this model's input includes the mask, which leaks the label.", file=sys.stderr)
        for prediction in predict_files(
            predictor,
            paths,
            csv_path=csv,
            grid_path=grid,
            heatmap_directory=grad_cam,
            sort_path=sort,
            root=root,
        ):
            if prediction.error is not None:
                has_errors = True
                print(f"Cannot read {prediction.path}: {prediction.error}", file=sys.stderr)
            if as_json:
                print(json.dumps(prediction.to_dict()))
            elif prediction.error is None:
                flags = ["unfamiliar"] if prediction.unfamiliar else []
                if "multi_frame" in prediction.review_reasons:
                    flags.append("needs review: only the first frame was read")
                elif prediction.needs_review and not prediction.unfamiliar:
                    flags.append("needs review")
                if prediction.case:
                    deciding_paths = (prediction.deciding_images or {}).values() or [str(prediction.path)]
                    flags.insert(0, "|".join(deciding_paths))
                print(prediction.case or prediction.path, *format_prediction(prediction), *flags, sep="\t")
    if has_errors:
        raise Exit(1)
