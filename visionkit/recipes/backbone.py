"""Initialization from a parent run's backbone and preprocessing, with a new head or the run's own."""

import os
from pathlib import Path

import safetensors.torch
from torch import Tensor, nn

from visionkit.datasets import ImageDataset
from visionkit.errors import ModelError, OptionError, UnknownNameError
from visionkit.images import Preprocessing
from visionkit.images.preparation import prepare_with_range_check
from visionkit.model_card import Architecture
from visionkit.models import Classifier
from visionkit.models.lora import merge_lora_state
from visionkit.models.serialization import resize_layers
from visionkit.recipes.loader import read_recipe_dict
from visionkit.recipes.overrides import drop_none_values, rescale_dependent_sizes
from visionkit.recipes.schema import MODEL_OPTION_BY_FIELD, BackboneConfig, NestedDict, Recipe
from visionkit.registry import get_registry, names
from visionkit.runs import RunDirectory, RunFile
from visionkit.utils.schema import encode_record

# Model options that are not copied from the parent run: they are set anew or derived from `preprocessing`.
_NON_INHERITED_OPTIONS = ("num_classes", "pretrained", "weights", "freeze", *MODEL_OPTION_BY_FIELD.values())
_WINDOW_SAMPLE_SIZE = 32


def is_run_path(model: str | os.PathLike[str]) -> bool:
    """Return whether `model` is a run path. A registered name takes precedence over a directory."""
    if not isinstance(model, str):
        return True
    prefix, separator, _ = model.partition("/")
    entry_names = (entry.name for entry in get_registry("model").list_entries())
    if model in names("model") or prefix + separator in entry_names:
        return False
    is_existing_path = Path(model).expanduser().exists()
    if (separator or os.sep in model) and not is_existing_path:
        raise UnknownNameError(
            f"{model} is neither a model name, such as timm/efficientnet_b0, nor an existing run. "
            "`visionkit list models` lists the names."
        )
    return is_existing_path


def add_parent_run_overrides(run: str | os.PathLike[str], overrides: NestedDict) -> NestedDict:
    """Return the dotted-key overrides that initialize a recipe from `run`, updated with `overrides`."""
    run_directory = RunDirectory(Path(os.path.abspath(Path(run).expanduser())))
    model_card = run_directory.read_model_card()
    if model_card.architecture is None or model_card.preprocessing is None:
        raise ModelError(
            f"{run_directory} was trained with an unregistered module or on tensors, so `train` "
            "cannot start from it. Pass load(run).module.model to an Engine instead."
        )
    run_directory.read_weights()  # raises if the file is missing or corrupt
    preprocessing = _inherit_preprocessing(model_card.preprocessing)
    rescale_dependent_sizes(preprocessing, overrides.get("preprocessing.size"))
    model_config = _inherit_model_config(run_directory, model_card.architecture)
    return {
        **{f"model.{option}": value for option, value in model_config.items()},
        **{f"preprocessing.{field}": value for field, value in preprocessing.items()},
        "backbone": {"run": str(run_directory), "checksum": run_directory.compute_weights_checksum()},
        **{key: value for key, value in overrides.items() if key != "model"},
    }


def _inherit_model_config(run_directory: RunDirectory, architecture: Architecture) -> NestedDict:
    options = {key: value for key, value in architecture.options.items() if key not in _NON_INHERITED_OPTIONS}
    for option in ("lora_rank", "drop_path_rate"):
        if not options.get(option):
            options.pop(option, None)  # let `finetune` select the value
    parameters = get_registry("model").get_parameters(architecture.name)
    default_head = getattr(parameters.get("head"), "default", None)
    if options.get("head") in (default_head, "standardized") and not architecture.layer_shapes:
        options.pop("head", None)  # let the search select the head
    # Preserve `pretrained = false`, so that the report omits the license of weights that were never used.
    has_recipe = run_directory.has_file(RunFile.RECIPE)
    if has_recipe and read_recipe_dict(run_directory / RunFile.RECIPE)["model"].get("pretrained") is False:
        options["pretrained"] = False
    return {"name": architecture.name, **drop_none_values(**options)}


def _inherit_preprocessing(preprocessing: Preprocessing) -> NestedDict:
    """Return the fields of `preprocessing` except `mask_blend`, which must be requested explicitly."""
    fields = drop_none_values(**encode_record(preprocessing))
    fields |= {"mean": [*preprocessing.mean], "std": [*preprocessing.std]}
    if not isinstance(preprocessing.window, str):
        fields["window"] = [drop_none_values(**window) for window in fields["window"]]
    elif preprocessing.window != "each":
        del fields["window"]
    del fields["mask_blend"]
    return fields


def validate_intensity_window(recipe: Recipe, dataset: ImageDataset) -> None:
    """Raise if the inherited intensity window saturates more than a quarter of the sampled images."""
    if isinstance(window := recipe.preprocessing.window, str) or not dataset.store.has_high_bit_depth:
        return
    dataset.report_findings()
    indices = dataset.splits["train"]
    channels = recipe.preprocessing.channels or 3
    preprocessing = Preprocessing(8, channels, window=window)
    out_of_range_flags = [
        prepare_with_range_check(dataset.store.images[index], preprocessing)[1]
        for index in indices[:: len(indices) // _WINDOW_SAMPLE_SIZE + 1]
    ]
    if sum(out_of_range_flags) > len(out_of_range_flags) / 4:
        raise OptionError(
            f"{sum(out_of_range_flags)} of {len(out_of_range_flags)} sampled images are outside the parent "
            f"run's intensity window, {preprocessing.window[0]}. To fit a window to this dataset, add --set "
            "preprocessing.window=auto."
        )


def load_backbone(model: nn.Module, source: BackboneConfig, *, keep_head: bool = False) -> None:
    """Load the run's weights into `model`, except a `Classifier`'s head or another model's last `Linear`.

    With `keep_head`, those are loaded too, with their outputs in the order of `source.classes`.
    """
    run_directory = RunDirectory(Path(source.run).expanduser())
    model_card = run_directory.read_model_card()
    architecture = model_card.architecture
    parent_state = merge_lora_state(safetensors.torch.load(run_directory.read_weights()))
    if source.checksum not in (None, run_directory.compute_weights_checksum()):
        raise ModelError(
            f"The weights in {run_directory} do not match the recipe's backbone.checksum "
            f"({source.checksum}). Restore the weights or remove that key."
        )
    last_linear_names = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)][-1:]
    if architecture and (shapes := architecture.layer_shapes):
        head_shapes = {
            name: [len(model.get_parameter(f"{name}.weight")), shapes[name][1]]
            for name in last_linear_names
            if name in shapes
        }
        resize_layers(model, shapes | head_shapes)
    head_prefixes = (
        ("head.",) if isinstance(model, Classifier) else tuple(f"{name}." for name in last_linear_names)
    )
    if keep_head and source.classes:
        head_prefixes = ()
        class_indices = [model_card.classes.index(name) for name in source.classes]
        parent_state |= _reorder_outputs(parent_state, last_linear_names, class_indices)
    state = {name: tensor for name, tensor in parent_state.items() if not name.startswith(head_prefixes)}
    # The parent's LoRA updates are merged, so those of `model` start at zero and may have any rank.
    state |= {
        name: tensor
        for name, tensor in model.state_dict().items()
        if name.startswith(head_prefixes) or ".lora_" in name
    }
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise ModelError(
            f"The backbone of {run_directory} is incompatible with the requested model: "
            f"{' '.join(str(error).split())[:300]}... Use that run's image size and model options."
        ) from error
    model.pretrained = True  # type: ignore[assignment]


def _reorder_outputs(
    state: dict[str, Tensor], layer_names: list[str], class_indices: list[int]
) -> dict[str, Tensor]:
    """Return the entries of `state` for the output layer in `layer_names`, with rows in the new order."""
    if class_indices == sorted(class_indices):
        return {}
    keys = [key for key in state if key.rpartition(".")[0] in layer_names]
    if {len(state[key]) for key in keys} != {len(class_indices)}:
        raise ModelError(
            f"Reordering the parent run's classes requires a final linear layer with {len(class_indices)} "
            f"outputs; got the shapes {[tuple(state[key].shape) for key in keys]}."
        )
    return {key: state[key][class_indices] for key in keys}
