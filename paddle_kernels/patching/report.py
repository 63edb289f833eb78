"""What `patch` did."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Patched:
    """The names of the layers that `patch` changed, for each switch."""

    family: str | None  # None for a model that it does not know.
    norm: list[str] = field(default_factory=list)
    residual_norm: list[str] = field(default_factory=list)
    rope: list[str] = field(default_factory=list)
    attention: list[str] = field(default_factory=list)
    mlp: list[str] = field(default_factory=list)
    moe: list[str] = field(default_factory=list)
    loss: list[str] = field(default_factory=list)
    mixer: list[str] = field(default_factory=list)
    # For each switch, the layers that it could have served, and why it did not.
    left_alone: dict[str, dict[str, str]] = field(default_factory=dict)

    def __str__(self) -> str:
        summary = (
            f"{self.family or 'Unknown model'}: {len(self.norm)} norms, {len(self.residual_norm)} "
            f"blocks with fused residuals, {len(self.rope)} rotary embeddings"
        )
        others = {
            "attention layers": self.attention,
            "MLPs": self.mlp,
            "blocks of experts": self.moe,
            "mixers": self.mixer,
            "fused loss": self.loss,
        }
        summary += "".join(f", {len(names)} {what}" for what, names in others.items() if names)
        for switch, reasons in self.left_alone.items():
            for reason, count in Counter(reasons.values()).items():
                first = next(name for name in reasons if reasons[name] == reason) or "the model"
                which = first if count == 1 else f"{first} and {count - 1} more"
                summary += f"\n  {switch} left {which} alone: {reason}"
        return summary
