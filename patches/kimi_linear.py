"""Lets a DFlash drafter read Kimi Linear's layers, which SGLang shows only to DSpark."""

from sglang_ddtree.patches.status import State, Status

ARCHITECTURE = "KimiLinearForCausalLM"


def apply() -> Status:
    """Both kinds of drafter name a layer by its output."""
    from sglang.srt.models.kimi_linear import KimiLinearForCausalLM as Model

    if hasattr(Model, "set_dflash_layers_to_capture"):
        return Status(State.UPSTREAM, f"{ARCHITECTURE} has the method")
    Model.set_dflash_layers_to_capture = Model.set_dspark_layers_to_capture
    return Status(State.APPLIED, f"added set_dflash_layers_to_capture to {ARCHITECTURE}")
