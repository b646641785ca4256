"""SGLang's `ddtree` attention backend: a class for each kind of layer."""

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch
    from sglang.srt.models.deepseek_common.attention_backend_handler import AttnForwardMethod
    from sglang.srt.models.deepseek_v2 import DeepseekV2AttentionMLA


class Backend(Protocol):
    """What each of our backends has beside SGLang's `AttentionBackend`."""

    def describe(self) -> dict[str, str]:
        """Names the kernels that it decodes and prefills with."""

    def choose_mla_method(
        self, attention: "DeepseekV2AttentionMLA", batch: "ForwardBatch"
    ) -> "AttnForwardMethod":
        """Decides whether an MLA layer absorbs its projections in this pass, or expands its KV."""
