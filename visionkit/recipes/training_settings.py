"""The kind of training that each recipe setting requires when the user specifies it."""

import enum


class SettingEffect(enum.Flag):
    """How a user-specified setting constrains the plan, so that the setting is never ignored.

    Attributes:
        ENGINE: Requires the Engine, which excludes closed-form heads but allows cross-fitted patch heads.
        STAGES: The search trains in stages, because a cross-fitted head could not apply the setting.
        PATCH_STAGES: Requires training in stages even if `model.name` is a patch model.
        FINETUNE: The backbone is fine-tuned, because the setting is meaningless otherwise.
        REPLAN: An override repeats the search, as a stored cross-fitted plan may have only closed-form heads.
        KEEP_CROSSFIT: An update or pruning may still cross-fit. Other settings require stages.
    """

    ENGINE = enum.auto()
    STAGES = enum.auto()
    PATCH_STAGES = enum.auto()
    FINETUNE = enum.auto()
    REPLAN = enum.auto()
    KEEP_CROSSFIT = enum.auto()


_EFFECTS = {
    "model": SettingEffect.STAGES,
    "candidates": SettingEffect.REPLAN,
    "unlabelled": SettingEffect.REPLAN,
    "model.freeze": SettingEffect.FINETUNE,
    "epochs": SettingEffect.ENGINE | SettingEffect.STAGES | SettingEffect.FINETUNE | SettingEffect.REPLAN,
    "optimizer": SettingEffect.ENGINE | SettingEffect.STAGES | SettingEffect.FINETUNE | SettingEffect.REPLAN,
    "loss": SettingEffect.ENGINE | SettingEffect.STAGES | SettingEffect.REPLAN,
    "oversample": SettingEffect.ENGINE | SettingEffect.STAGES | SettingEffect.REPLAN,
    "callbacks": SettingEffect.ENGINE | SettingEffect.REPLAN,
    "batch_size": SettingEffect.ENGINE,
    "accumulation": SettingEffect.ENGINE,
    "augmentations": SettingEffect.STAGES
    | SettingEffect.PATCH_STAGES
    | SettingEffect.FINETUNE
    | SettingEffect.REPLAN,
    "mirror_average": SettingEffect.STAGES | SettingEffect.PATCH_STAGES | SettingEffect.REPLAN,
    "finetune": SettingEffect.STAGES | SettingEffect.PATCH_STAGES | SettingEffect.REPLAN,
    "checkpoint": SettingEffect.STAGES | SettingEffect.PATCH_STAGES,
    **dict.fromkeys(("operating_point", "review", "by", "seed", "precision"), SettingEffect.KEEP_CROSSFIT),
}


def list_settings(effect: SettingEffect) -> list[str]:
    """Return the dotted recipe keys that have `effect`."""
    return [key for key, effects in _EFFECTS.items() if effect in effects]
