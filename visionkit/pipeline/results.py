"""Assembly of a trained job's report content and metrics."""

import dataclasses

import numpy as np

from visionkit import report
from visionkit.datasets.audit.summary import audit_dataset
from visionkit.engine import History
from visionkit.pipeline.calibration import CalibrationResult
from visionkit.pipeline.fold_results import encode_fold_metrics, write_fold_results
from visionkit.pipeline.job import FitResult, RunOrigin, TrainingJob
from visionkit.pipeline.leaderboard import build_leaderboard
from visionkit.pipeline.report_images import create_image_fields
from visionkit.pipeline.result_files import MASK_CAVEAT, write_result_files
from visionkit.pipeline.run import CROSS_VALIDATION_CAVEAT, Run
from visionkit.pipeline.scorer import DatasetScorer
from visionkit.pipeline.subgroup_scores import add_subgroup_scores
from visionkit.runs import RunDirectory, RunFile
from visionkit.utils import progress
from visionkit.utils.formatting import format_list, quote_name
from visionkit.utils.schema import encode_record

_MAX_LISTED_PAIRS = 8
_TRAIN_ACCURACY_SAMPLE_SIZE = 256
_FROZEN_MEMBERS_NOTE = "These scores omit the ensemble's fine-tuned members, which were not cross-validated."
_THRESHOLD_CAVEAT = "not a test, as these images set the threshold"
_SELECTION_NOTE = (
    "These predictions were also used to select the model, so their scores are slightly optimistic."
)


def write_results(
    job: TrainingJob,
    run_directory: RunDirectory,
    origin: RunOrigin,
    fit_result: FitResult,
    calibration: CalibrationResult,
    fold_results: list[report.Results],
    fit_seconds: float,
    has_report: bool,
) -> Run:
    dataset = job.data
    recipe = job.recipe
    scorer = calibration.scorer
    audit = audit_dataset(dataset, search_shortcuts=has_report)
    extra_metrics = origin.metrics_callback(run_directory.read_model_card())
    best_row = fit_result.history[fit_result.best_epoch - 1]
    results = calibration.score_test_split()
    caveats = [MASK_CAVEAT] if job.preprocessing.mask_blend else []
    history = fit_result.history
    fold_note = ""
    sets_threshold = fit_result.sets_threshold and not fold_results
    case_fit = calibration.case_fit
    out_of_fold = case_fit.held_out if case_fit and fit_result.out_of_fold else fit_result.out_of_fold
    if out_of_fold and len(out_of_fold.indices):
        history = History([*history[:-1], history[-1] | _measure_train_accuracy(scorer)])
        run_directory.write_history(history)
        if not fold_results:
            fold_note = _FROZEN_MEMBERS_NOTE if fit_result.validation and not case_fit else _SELECTION_NOTE
        fold_masks = (out_of_fold.folds == fold for fold in np.unique(out_of_fold.folds))
        fold_results = fold_results or [
            scorer.compute_results(out_of_fold.indices[mask], logits=out_of_fold.logits[mask])
            for mask in fold_masks
        ]
        if results is None:
            pooled_results = scorer.compute_results(out_of_fold.indices, logits=out_of_fold.logits)
            results = dataclasses.replace(pooled_results, split="held-out")
            caveats.append(CROSS_VALIDATION_CAVEAT)
            caveats += [_THRESHOLD_CAVEAT] if fit_result.sets_threshold else []
        if fit_result.sets_threshold:
            scores, _ = dataset.task.predict_uncalibrated(out_of_fold.logits)
            results = dataclasses.replace(results, calibration_scores=scores[:, 0])
    model_card = scorer.model_card
    results = results and add_subgroup_scores(results, model_card, recipe.subgroup_columns, dataset)
    cross_validation = None
    if fold_results:
        cross_validation = write_fold_results(run_directory, job, model_card, fold_results, results)
        cross_validation = dataclasses.replace(
            cross_validation, note=fold_note, sets_threshold=sets_threshold
        )
    exclusive_labels = model_card.task.list_exclusive_labels(model_card.classes)
    decisions = [*recipe.reasons, *(case_fit.decisions if case_fit else ())]
    if recipe.anomaly:  # not in `recipe.reasons`, which a reused recipe keeps even if its rate is overridden
        decisions.append(
            f"The threshold is set on the cross-validated scores of {len(dataset.splits['train']):,} normal "
            f"training images, for a false alarm rate of {100 * recipe.anomaly.false_alarm_rate:g}%."
        )
        progress.log_message(decisions[-1])
    input_scores = case_fit.input_scores if case_fit else []
    if exclusive_labels:
        pairs = format_list(
            [" / ".join(map(quote_name, pair)) for pair in exclusive_labels], max_items=_MAX_LISTED_PAIRS
        )
        decisions.append(f"Mutually exclusive in the training labels, so never predicted together: {pairs}.")
        progress.log_message(decisions[-1])
    leaderboard = build_leaderboard(job, run_directory, fit_result, fit_seconds)
    recipe_text = (run_directory / RunFile.RECIPE).read_text(encoding="utf-8")
    content = report.ReportContent(
        title=origin.title,
        facts=_collect_metadata(job, leaderboard),
        audit=audit,
        results=results,
        history=history,
        best_epoch=fit_result.best_epoch,
        cross_validation=cross_validation,
        decisions=decisions,
        leaderboard=leaderboard,
        input_scores=input_scores,
        changes=extra_metrics.get("changes", ()),
        score_caveat="; ".join(caveats) or None,
        cautions=calibration.warnings,
        provenance=report.Provenance(origin.command, recipe_text, data_hash=dataset.fingerprint),
        **create_image_fields(dataset, job.preprocessing),
    )
    metrics = {
        "val": {key.removeprefix("val_"): value for key, value in best_row.items() if key.startswith("val_")},
        "model": recipe.model.name,
        "best_epoch": fit_result.best_epoch,
        "epochs": len(fit_result.history),
        "decisions": decisions,
        "leaderboard": encode_record(leaderboard),
        **({"input_scores": encode_record(input_scores)} if input_scores else {}),
        **({"exclusive_labels": exclusive_labels} if exclusive_labels else {}),
        **({"cross_validation": encode_fold_metrics(cross_validation)} if cross_validation else {}),
        **extra_metrics,
        **({"notes": calibration.warnings} if calibration.warnings else {}),
        "data": {
            **origin.data_source,
            **({"format": dataset.format} if dataset.format else {}),
            "hash": dataset.fingerprint,
            **{name: len(indices) for name, indices in dataset.splits.items()},
            **{name: len(audit[name]) for name in ("unreadable", "duplicates", "conflicts", "leaks")},
        },
        **({"shortcuts": [shortcut["text"] for shortcut in audit["shortcuts"]]} if has_report else {}),
        "device": job.device.type,
    }
    return write_result_files(run_directory, content, metrics, has_report=has_report)


def _measure_train_accuracy(scorer: DatasetScorer) -> dict[str, float]:
    """Return the history entry `train_accuracy` of a cross-fitted model, from a sample of its images."""
    dataset = scorer.data
    indices = np.sort(
        np.random.default_rng(0).permutation(dataset.splits["train"])[:_TRAIN_ACCURACY_SAMPLE_SIZE]
    )
    predictions = dataset.task.predict_uncalibrated(scorer.compute_outputs(indices).logits)
    metrics = dataset.task.compute_metrics(dataset.labels[indices], *predictions)
    return {"train_accuracy": metrics["accuracy"]} if "accuracy" in metrics else {}


def _collect_metadata(job: TrainingJob, leaderboard: list[report.LeaderboardEntry]) -> dict[str, str]:
    height, width, _ = job.preprocessing.shape
    metadata = {
        "Model": next(
            (entry.candidate for entry in leaderboard if entry.selected), str(job.recipe.model.name)
        ),
        "Input": f"{height} px" if height == width else f"{width} x {height} px",
        "Device": job.device.type,
    }
    if job.recipe.model.options.get("pretrained", True):
        metadata |= {f"Licence of {name}": text for name, text in getattr(job.model, "licences", {}).items()}
    return metadata
