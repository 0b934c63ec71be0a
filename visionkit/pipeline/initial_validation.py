"""The stage that validates a model before fine-tuning, which makes its weights a checkpoint candidate."""

from visionkit.engine import Callback, State
from visionkit.recipes.schema import StageConfig, create_config

# The Engine validates only after a step, so this stage takes one step that changes no weight.
INITIAL_STAGE = StageConfig(
    name="start", optimizer=create_config("sgd", lr=0.0, momentum=0.0), augmentations=[], callbacks=[]
)


class SingleStepCallback(Callback):
    """Callback that ends a stage after one step, in eval mode so that batch norm statistics are preserved."""

    def on_epoch_start(self, state: State) -> None:
        state.model.eval()

    def on_step_end(self, state: State) -> None:
        state.stop_now = True

    def on_validation_start(self, state: State) -> None:
        state.model.eval()  # `on_epoch_start` is not called if the run resumes after the step
