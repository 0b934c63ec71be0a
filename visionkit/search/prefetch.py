"""Download of pretrained weights ahead of offline training."""

from collections.abc import Sequence

from visionkit.datasets.duplicate_index import FEATURE_MODEL
from visionkit.recipes import loader
from visionkit.recipes.schema import create_config
from visionkit.registry import build, get_registry
from visionkit.search import plans, single_model


def fetch_weights(names: Sequence[str]) -> list[str]:
    """Download the weights that the recipes or models in `names` may need, and return the model names."""
    models = [create_config(FEATURE_MODEL)]  # the dataset audit always uses `FEATURE_MODEL`
    for name in names:
        if name in get_registry("recipe").list_names() or name.endswith(".toml"):
            recipe = loader.read_recipe(name)
            if recipe.model.name:
                models.append(recipe.model)
            else:
                plan = recipe.plan or "auto"
                candidate_names = [*plans.CANDIDATES_BY_PLAN[plan], *plans.CUDA_CANDIDATES_BY_PLAN[plan]]
                candidates = (build("candidate", candidate_name) for candidate_name in candidate_names)
                models += [create_config(candidate.model, **candidate.options) for candidate in candidates]
                models.append(create_config(single_model.PRETRAINED_MODEL_BY_PLAN[plan]))
        else:
            models.append(create_config(name))
    models = [
        model for model in models if "pretrained" in get_registry("model").get_parameters(str(model.name))
    ]
    for name, size in dict.fromkeys((str(model.name), model.options.get("size")) for model in models):
        build("model", name, num_classes=2, pretrained=True, **({"size": size} if size else {}))
    return list(dict.fromkeys(str(model.name) for model in models))
