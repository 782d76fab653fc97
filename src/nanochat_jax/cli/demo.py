from dataclasses import dataclass
from pathlib import Path

from nanochat_jax.cli.flags import DebugFlags, parse
from nanochat_jax.config import Device


@dataclass(frozen=True)
class Flags(DebugFlags):
    """Prepare text, pretrain, fine-tune and chat, in four to six minutes on two cores."""

    data: str | None = None
    """Your own text, as `prepare` takes it. None: TinyStories, or offline, synthetic stories."""
    out: Path = Path("runs/demo")
    """The folder for the data and for the runs base and chat."""
    serve: bool = True
    """End by serving the chat page."""
    port: int = 8000
    """The port of the chat page. If it is taken, a free one is chosen."""
    scale: float = 1.0
    """Multiplies the training steps. More gives better stories."""
    device: Device = "auto"
    """auto: an accelerator if JAX finds one."""


def main(arguments: list[str]) -> None:
    flags = parse(Flags, "demo", arguments)

    from nanochat_jax.pipelines.demo import demo, describe

    print(describe(demo(flags.out, flags.data, flags.scale, flags.device)), flush=True)
    if flags.serve:
        from nanochat_jax.server.app import serve
        from nanochat_jax.server.options import ServerConfig

        serve(flags.out / "chat", ServerConfig(port=flags.port), device=flags.device, any_port=True)
    else:
        print(f"\nTalk to it with: nanochat chat {flags.out / 'chat'}")
