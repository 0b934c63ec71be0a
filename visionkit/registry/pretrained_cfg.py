"""Reading of a timm model's input specification, `pretrained_cfg`."""

from typing import Any


def read_pretrained_cfg(model: Any) -> dict[str, Any]:
    """Return the `Preprocessing` fields of the first timm model within `model`, or an empty dict."""
    modules = model.modules() if hasattr(model, "modules") else ()
    timm_model = next((module for module in modules if getattr(module, "pretrained_cfg", None)), None)
    if timm_model is None:
        return {}
    config = timm_model.pretrained_cfg
    fields = {name: config[name] for name in ("mean", "std") if name in config}
    # `create_model(img_size=..., in_chans=...)` changes the layers, but not `pretrained_cfg`.
    image_sizes = [getattr(module, "img_size", None) for module in timm_model.modules()]
    image_size = next(filter(None, image_sizes), None) or config.get("input_size", ())[1:]
    if image_size:
        fields["size"], fields["width"] = (
            (image_size, image_size) if isinstance(image_size, int) else image_size
        )
    convolution = next((module for module in model.modules() if hasattr(module, "kernel_size")), None)
    return fields | {"channels": getattr(convolution, "in_channels", 3)}
