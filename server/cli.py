"""The `slotline` command. It imports nothing slow, so that `--help` answers at once."""

import os
import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from slotline.client._flags import read_path
from slotline.client.program import new_program
from typer.core import TyperCommand

from .app import vllm_flags
from .app.settings import Settings
from .engine.options import EngineOptions
from .parallel import torchrun
from .security import Tls, read_origin

app: typer.Typer = new_program("slotline")


class Dtype(StrEnum):
    auto = "auto"
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


class Quantize(StrEnum):
    fp8 = "fp8"
    int8 = "int8"


class KvDtype(StrEnum):
    auto = "auto"
    fp8 = "fp8"


class Speculate(StrEnum):
    ngram = "ngram"
    mtp = "mtp"


class LogFormat(StrEnum):
    text = "text"
    json = "json"


def _flag(name: str, metavar: str | None, text: str, **checks: Any) -> Any:
    variable = "SLOTLINE_" + name.upper().replace("-", "_")
    if metavar in ("FILE", "DIR"):
        checks["parser"] = read_path
    return typer.Option(f"--{name}", metavar=metavar, help=text, envvar=variable, **checks)


class _Serve(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if advice := vllm_flags.explain(args):
            ctx.fail(advice)
        return super().parse_args(ctx, args)


@app.command(cls=_Serve)
def serve(
    model: Annotated[
        str, typer.Argument(metavar="[MODEL]", envvar="SLOTLINE_MODEL", help="A hub name or a folder.")
    ] = Settings.model,
    listen: Annotated[
        str, _flag("listen", "HOST:PORT", "The gRPC address, or unix:PATH. Port 0 takes a free one.")
    ] = Settings.listen,
    http: Annotated[
        str | None, _flag("http", "HOST:PORT", "Also serves metrics, probes and the HTTP routes there.")
    ] = None,
    device: Annotated[str, _flag("device", "DEVICE", "auto, cpu, cuda or cuda:N.")] = "auto",
    dtype: Annotated[Dtype, _flag("dtype", "DTYPE", "auto, float32, bfloat16 or float16.")] = Dtype.auto,
    kv_slots: Annotated[
        int | None, _flag("kv-slots", "N", "The KV pool's size, in tokens. Default: from free memory.", min=2)
    ] = None,
    memory_fraction: Annotated[
        float | None, _flag("memory-fraction", "F", "The pool's share of the memory left after loading.")
    ] = None,
    max_context: Annotated[
        int | None, _flag("max-context", "N", "Lowers the limit on prompt plus new tokens.", min=2)
    ] = None,
    max_running: Annotated[
        int | None, _flag("max-running", "N", "The most requests that run at once.", min=1)
    ] = None,
    max_waiting: Annotated[
        int, _flag("max-waiting", "N", "The most requests that wait to start. More are refused.", min=1)
    ] = Settings.max_waiting,
    step_tokens: Annotated[
        int | None, _flag("step-tokens", "N", "The most tokens that one step computes.", min=1)
    ] = None,
    no_prefix_cache: Annotated[
        bool, _flag("no-prefix-cache", None, "Never reuse one request's prompt for another.")
    ] = False,
    revision: Annotated[str | None, _flag("revision", "REV", "A branch, tag or commit on the hub.")] = None,
    tokenizer: Annotated[
        str | None, _flag("tokenizer", "NAME", "Takes the tokenizer from another hub name or folder.")
    ] = None,
    chat_template: Annotated[
        Path | None, _flag("chat-template", "FILE", "A Jinja template to use instead of the checkpoint's.")
    ] = None,
    eos_token: Annotated[
        list[str] | None, _flag("eos-token", "TEXT", "One more token that ends an answer. May be repeated.")
    ] = None,
    served_name: Annotated[
        str | None, _flag("served-name", "NAME", "The model's name for callers. Default: MODEL.")
    ] = None,
    alias: Annotated[
        list[str] | None, _flag("alias", "NAME", "One more name that callers may use. May be repeated.")
    ] = None,
    trust_remote_code: Annotated[
        bool, _flag("trust-remote-code", None, "Runs the checkpoint's own tokenizer code.")
    ] = False,
    random_weights: Annotated[
        bool, _flag("random-weights", None, "For benchmarks: needs only config.json.")
    ] = False,
    tensor_parallel: Annotated[
        int,
        _flag("tensor-parallel", "N", "Shares the model out among N GPUs, or N processes on CPUs.", min=1),
    ] = 1,
    quantize: Annotated[
        Quantize | None, _flag("quantize", "KIND", "fp8 (weights and activations) or int8 (weights only).")
    ] = None,
    kv_dtype: Annotated[
        KvDtype, _flag("kv-dtype", "DTYPE", "auto, or fp8 for twice the slots.")
    ] = KvDtype.auto,
    no_images: Annotated[bool, _flag("no-images", None, "Leaves an image encoder unloaded.")] = False,
    lora_dir: Annotated[
        Path | None, _flag("lora-dir", "DIR", "Serves each LoRA adapter in it, by its folder's name.")
    ] = None,
    max_lora_rank: Annotated[
        int, _flag("max-lora-rank", "N", "The highest rank of an adapter.", min=1, max=1024)
    ] = EngineOptions.max_lora_rank,
    max_loras: Annotated[int, _flag("max-loras", "N", "The most adapters on the device at once.", min=1)] = 8,
    speculate: Annotated[
        Speculate | None, _flag("speculate", "KIND", "ngram or mtp: guesses tokens, to speed up few streams.")
    ] = None,
    draft_tokens: Annotated[
        int, _flag("draft-tokens", "N", "The most tokens that --speculate guesses at once.", min=1, max=15)
    ] = EngineOptions.draft_tokens,
    tls_cert: Annotated[
        Path | None, _flag("tls-cert", "FILE", "Serves over TLS, with this PEM certificate chain.")
    ] = None,
    tls_key: Annotated[Path | None, _flag("tls-key", "FILE", "The certificate's private key.")] = None,
    tls_client_ca: Annotated[
        Path | None, _flag("tls-client-ca", "FILE", "Admits only clients with a certificate from this CA.")
    ] = None,
    api_key_file: Annotated[
        Path | None, _flag("api-key-file", "FILE", "Admits only calls with one of its keys, one a line.")
    ] = None,
    caller_header: Annotated[
        str | None,
        _flag("caller-header", "NAME", "The header in which a mesh names the caller."),
    ] = None,
    cors_origin: Annotated[
        list[str] | None,
        _flag("cors-origin", "ORIGIN", "Lets this origin's web pages call. Repeatable."),
    ] = None,
    drain_seconds: Annotated[
        float, _flag("drain-seconds", "S", "How long live calls may run after SIGTERM or Ctrl-C.", min=0)
    ] = Settings.drain_seconds,
    log_format: Annotated[LogFormat, _flag("log-format", "FORMAT", "text or json.")] = LogFormat.text,
) -> None:
    """Serve a model over gRPC."""
    if memory_fraction is not None and not 0 < memory_fraction <= 1:
        raise typer.BadParameter("it must be above 0 and at most 1.", param_hint="--memory-fraction")
    if memory_fraction is not None and kv_slots is not None:
        raise typer.BadParameter("--kv-slots sizes the pool too: give one.", param_hint="--memory-fraction")
    tls = Tls(tls_cert, tls_key, tls_client_ca) if tls_cert and tls_key else None
    if tls is None and (tls_cert or tls_key or tls_client_ca):
        raise typer.BadParameter("TLS needs both of them.", param_hint="--tls-cert and --tls-key")
    if caller_header is not None and api_key_file is not None:
        raise typer.BadParameter("--api-key-file names callers too: give one.", param_hint="--caller-header")
    if caller_header is not None and not re.fullmatch(r"[\w.-]+", caller_header, re.ASCII):
        raise typer.BadParameter("it must be a header's name, like x-team.", param_hint="--caller-header")
    try:
        cors_origins = tuple(map(read_origin, cors_origin or ()))
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--cors-origin") from None
    if listen.startswith("unix:~"):
        listen = f"unix:{read_path(listen.removeprefix('unix:'))}"
    placement = torchrun.placement()
    if placement and placement.processes != tensor_parallel:
        raise typer.BadParameter(
            f"it must be {placement.processes}, as many as torchrun started.",
            param_hint="--tensor-parallel",
        )
    engine = EngineOptions(
        device=device,
        dtype=dtype.value,
        kv_slots=kv_slots,
        memory_fraction=memory_fraction,
        max_context=max_context,
        max_running=max_running,
        step_tokens=step_tokens,
        prefix_cache=not no_prefix_cache,
        random_weights=random_weights,
        tensor_parallel=tensor_parallel,
        quantize=quantize and quantize.value,
        kv_dtype=kv_dtype.value,
        speculate=speculate and speculate.value,
        draft_tokens=draft_tokens,
        images=not no_images,
        max_loras=max_loras if lora_dir else 0,
        max_lora_rank=max_lora_rank,
    )
    settings = Settings(
        model=model,
        revision=revision,
        tokenizer=tokenizer,
        chat_template=chat_template,
        eos_tokens=tuple(eos_token or ()),
        served_name=served_name,
        aliases=tuple(alias or ()),
        lora_dir=lora_dir,
        trust_remote_code=trust_remote_code,
        listen=listen,
        http=http,
        max_waiting=max_waiting,
        tls=tls,
        api_key_file=api_key_file,
        caller_header=caller_header and caller_header.lower(),
        cors_origins=cors_origins,
        log_format=log_format.value,
        drain_seconds=drain_seconds,
        engine=engine,
    )
    if placement and placement.rank > 0:
        from .app.follower import follow

        follow(settings, placement.rank)
    from .app.process import run

    raise typer.Exit(run(settings))


def main() -> None:
    # A standard stream that was closed would lend its number to a socket, which would then get the log.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    app(prog_name="slotline")
