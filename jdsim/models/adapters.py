"""The folder of a PEFT adapter, such as a LoRA."""

import json
from pathlib import Path
from typing import Any

from jdsim.models.location import Location

_CONFIG = "adapter_config.json"
_WRAPPER = "base_model.model."


def is_adapter(source: Location) -> bool:
    return Path(source, _CONFIG).is_file()


def base_of(adapter: Location) -> str:
    if not (name := json.loads(Path(adapter, _CONFIG).read_bytes()).get("base_model_name_or_path")):
        raise ValueError(
            f"the adapter {adapter} does not name its base model. Load that yourself, and pass "
            "jdsim.models.checkpoints(model, [adapter])."
        )
    return name


def merged(model: Any, adapter: Location) -> Any:
    """`model`, changed in place. It may lack the head that the adapter was trained with."""
    try:
        import peft
    except ModuleNotFoundError:
        raise ValueError(f"{adapter} is an adapter, which needs peft. Install it.") from None
    config = peft.PeftConfig.from_pretrained(str(adapter))
    if config.is_prompt_learning:
        raise ValueError(f"{adapter} holds a prompt, which cannot be merged into a model's layers.")
    children, inner = dict(model.named_children()), getattr(model, "base_model_prefix", "")
    saved = {}
    for key, weight in peft.load_peft_weights(str(adapter), device="cpu").items():
        name = key.removeprefix(_WRAPPER)
        name = name if inner in children else name.removeprefix(f"{inner}.")
        if name.partition(".")[0] in children:
            saved[_WRAPPER + name] = weight
    config.task_type = None
    wrapped = peft.get_peft_model(model, config)
    if (
        lacking := peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False).keys()
        - saved
    ):
        raise ValueError(f"the adapter {adapter} lacks {min(lacking)}. Is it for another model?")
    report: Any = peft.set_peft_model_state_dict(wrapped, saved)
    if further := report.unexpected_keys:
        raise ValueError(f"the adapter {adapter} holds {min(further)}, which the model lacks.")
    return wrapped.merge_and_unload()
