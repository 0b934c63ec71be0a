"""Selection of the best trial, with the reasons and the leaderboard."""

import dataclasses
import functools

import numpy as np
from torch import nn

from visionkit.pipeline.leaderboard import LeaderboardEntry, create_entry, to_finite_float
from visionkit.search.recipe_builder import RecipeBuilder
from visionkit.search.trial import MIN_VALIDATION_IMAGES, Trial, compute_loss_reduction

# The margin of a trial with few validation images, whose standard error is itself unreliable.
_SMALL_SAMPLE_MARGIN = 3


class Ranking:
    """The best trial so far, and a leaderboard entry for every trial."""

    def __init__(self, builder: RecipeBuilder) -> None:
        self.best_trial: Trial | None = None
        self._builder = builder
        self._entries: list[tuple[Trial, LeaderboardEntry]] = []
        self._best_index = 0

    def add_trial(self, trial: Trial, margin: float) -> None:
        """Select `trial` if it lowers the loss by more than `margin` standard errors."""
        if self.best_trial is None or self._is_better(trial, self.best_trial, margin):
            self.best_trial = trial
            self._best_index = len(self._entries)
        self.record_trial(trial)

    def record_trial(self, trial: Trial) -> None:
        """Add `trial` to the leaderboard, without selecting it."""
        entry = create_entry(trial.title, trial.job, seconds=trial.seconds)
        # The entry keeps no model, because each blend has its own copy of its members' weights.
        job = dataclasses.replace(trial.job, model=nn.Identity(), fit_result=None)
        self._entries.append((dataclasses.replace(trial, job=job, members=()), entry))

    def _is_better(self, trial: Trial, baseline: Trial, margin: float) -> bool:
        if (reduction := compute_loss_reduction(baseline, trial)) is None:
            self._builder.add_reason(f"No held-out images, so the larger model is preferred: {trial.title}.")
            return True
        if len(trial.indices) < min(len(baseline.indices), MIN_VALIDATION_IMAGES):
            margin = max(margin, _SMALL_SAMPLE_MARGIN)
        is_better = reduction.mean > margin * reduction.standard_error
        explanation = ""
        if is_better and reduction.mean < 0:
            explanation = " That is within the noise, and this model is usually better on new data."
        elif not is_better and reduction.mean > 0:
            explanation = f" It would have to be lower by {margin * reduction.standard_error:.4f}."
        self._builder.add_reason(
            f"{trial.title} {'replaces' if is_better else 'does not replace'} {baseline.title}: its loss is "
            f"{'lower' if reduction.mean >= 0 else 'higher'} by {abs(reduction.mean):.4f}, with a standard "
            f"error of {reduction.standard_error:.4f}.{explanation}"
        )
        return is_better

    def list_entries(self) -> list[LeaderboardEntry]:
        """Return the entries, scored on the images that all trials hold out if there are enough."""
        indices = functools.reduce(np.intersect1d, (trial.indices for trial, _ in self._entries))
        entries = []
        for index, (full_trial, entry) in enumerate(self._entries):
            trial = full_trial.select_images(indices) if len(indices) >= MIN_VALIDATION_IMAGES else full_trial
            entry = dataclasses.replace(
                entry, selected=index == self._best_index, held_out=len(trial.indices)
            )
            if len(trial.indices):
                score, loss = map(to_finite_float, (trial.estimate.value, trial.losses.mean()))
                entry = dataclasses.replace(entry, score=score, loss=loss)
            entries.append(entry)
        return entries
