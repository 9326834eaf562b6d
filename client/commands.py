"""The commands that talk to a running server. Each imports what it needs, so that `--help` is quick."""

import functools
import sys
from pathlib import Path
from typing import Annotated

import typer

from ._errors import CommandError
from ._flags import Common, client_command, file_flag, flag

commands = typer.Typer()

_UINT32 = {"min": 0, "max": 2**32 - 1, "metavar": "N"}
# Not --model, whose variable would be that of `slotline serve`'s MODEL.
Adapter = Annotated[str | None, flag("--adapter", "One of the server's LoRA adapters.", metavar="NAME")]
MaxNewTokens = Annotated[
    int | None, flag("--max-new-tokens", "The longest answer. Default: the rest of the context.", **_UINT32)
]
Temperature = Annotated[float | None, flag("--temperature", "0 is greedy. Default: the model's.")]
TopP = Annotated[float | None, flag("--top-p", "Sample from the likeliest tokens that add up to this.")]
Seed = Annotated[int | None, flag("--seed", "Makes sampling repeatable.", min=0, max=2**64 - 1, metavar="N")]
Wait = Annotated[
    float, flag("--wait", "Wait up to this long for the server to be SERVING.", metavar="SECONDS", min=0)
]
Thinking = Annotated[
    bool | None, flag("--thinking/--no-thinking", "Whether it thinks first. Default: the template's choice.")
]
ReasoningEffort = Annotated[
    str | None,
    flag("--reasoning-effort", "none, minimal, low, medium, high, xhigh or max.", metavar="EFFORT"),
]
MaxReasoningTokens = Annotated[int | None, flag("--max-reasoning-tokens", "The longest thought.", **_UINT32)]
_constraint = functools.partial(flag, rich_help_panel="The answer's form (at most one)")


@commands.command()
@client_command
def generate(
    common: Common,
    prompt: Annotated[str, typer.Argument(help="The text to continue, or - to read standard input.")],
    chat: Annotated[bool, flag("--chat", "Send the prompt as a user's message, to be answered.")] = False,
    adapter: Adapter = None,
    max_new_tokens: MaxNewTokens = None,
    temperature: Temperature = None,
    top_p: TopP = None,
    seed: Seed = None,
    thinking: Thinking = None,
    reasoning_effort: ReasoningEffort = None,
    max_reasoning_tokens: MaxReasoningTokens = None,
    stop: Annotated[list[str] | None, flag("--stop", "End the answer before this text. Repeatable.")] = None,
    request_id: Annotated[str | None, flag("--request-id", "The id that `slotline abort` needs.")] = None,
    json_schema: Annotated[
        str | None, _constraint("--json-schema", "A JSON Schema, or a file of one.", metavar="JSON|FILE")
    ] = None,
    regex: Annotated[str | None, _constraint("--regex", "A regular expression.")] = None,
    choice: Annotated[
        list[str] | None, _constraint("--choice", "One of the possible answers. Repeatable.")
    ] = None,
    lark_grammar: Annotated[
        Path | None, _constraint("--lark-grammar", "A Lark grammar.", metavar="FILE")
    ] = None,
) -> None:
    """Continue a prompt, printing the text as it comes."""
    from slotline.v1.inference_pb2 import GenerateResponse

    from ._messages import generate_request
    from ._terminal import print_json, print_pieces

    text = sys.stdin.buffer.read().decode("utf-8-sig") if prompt == "-" else prompt
    sampling = {"temperature": temperature, "top_p": top_p, "seed": seed}
    thought = {
        "thinking": thinking,
        "reasoning_effort": reasoning_effort,
        "max_reasoning_tokens": max_reasoning_tokens,
    }
    if not chat and any(value is not None for value in thought.values()):
        raise CommandError("only a chat has a thought: add --chat")
    if json_schema is not None and not json_schema.lstrip().startswith("{"):
        json_schema = _read_text("--json-schema", Path(json_schema))
    grammar = _read_text("--lark-grammar", lark_grammar) if lark_grammar else None
    form = {"json_schema": json_schema, "regex": regex, "choices": choice or None, "lark_grammar": grammar}
    if sum(value is not None for value in form.values()) > 1:
        raise CommandError("give only one of --json-schema, --regex, --choice and --lark-grammar")
    request = generate_request(
        [{"role": "user", "content": text}] if chat else text,
        {
            "model": adapter,
            "max_new_tokens": max_new_tokens,
            "stop": stop,
            "request_id": request_id,
            **sampling,
            **thought,
            **form,
        },
    )
    with common.connect() as client:
        if common.json:
            print_json(client.generate(request, timeout=common.timeout))
        else:
            with client.stream(request, timeout=common.timeout) as stream:
                print_pieces(stream, GenerateResponse())


def _read_text(option: str, file: Path) -> str:
    try:
        return file.expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise CommandError(f"cannot read {option} {file}: {error.strerror}") from None
    except UnicodeError:
        raise CommandError(f"{option} {file} is not UTF-8: save it in that encoding") from None


@commands.command()
@client_command
def chat(
    common: Common,
    system: Annotated[str | None, flag("--system", "A system message.")] = None,
    image: Annotated[
        list[Path] | None, file_flag("--image", "Goes with the first message. May be repeated.")
    ] = None,
    adapter: Adapter = None,
    max_new_tokens: MaxNewTokens = None,
    temperature: Temperature = None,
    top_p: TopP = None,
    seed: Seed = None,
    thinking: Thinking = None,
    reasoning_effort: ReasoningEffort = None,
    max_reasoning_tokens: MaxReasoningTokens = None,
) -> None:
    """Talk with the model. Ctrl-C stops an answer and keeps the conversation; Ctrl-D leaves."""
    from ._chat import converse
    from ._health import require_serving

    model = require_serving(common, 0).model
    if model.tasks and "generate" not in model.tasks:
        raise CommandError(f"{model.name} can {' and '.join(model.tasks)}, and cannot chat")
    if not model.has_chat_template:
        raise CommandError(
            "this model has no chat template: use `slotline generate`, or serve --chat-template"
        )
    with common.connect() as client:
        converse(
            client,
            common,
            system,
            [path.read_bytes() for path in image or ()],
            model=adapter,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_p=top_p,
            seed=seed,
            thinking=thinking,
            reasoning_effort=reasoning_effort,
            max_reasoning_tokens=max_reasoning_tokens,
        )


@commands.command()
@client_command
def abort(common: Common, request_id: Annotated[str, typer.Argument(metavar="ID", help="Its id.")]) -> None:
    """End a live request and free its KV slots. Exits 1 if no such request is live."""
    from ._terminal import print_json

    with common.connect() as client:
        response = client.abort(request_id, timeout=common.timeout)
    if common.json:
        print_json(response)
    elif response.aborted:
        print(f"aborted {request_id}, freeing {response.freed_kv_slots:,} KV slots")
    if not response.aborted:
        raise CommandError(f"no live request has the id {request_id!r}")


@commands.command()
@client_command
def ps(common: Common) -> None:
    """List your live requests, the oldest first. `slotline abort` takes their ids."""
    from ._terminal import print_json, print_requests

    with common.connect() as client:
        response = client.list_requests(timeout=common.timeout)
    if common.json:
        print_json(response)
    else:
        print_requests(response.requests)


@commands.command()
@client_command
def health(common: Common, wait: Wait = 0) -> None:
    """Show the server's state, model and load. Exits 1 unless it is SERVING."""
    from slotline.v1.inference_pb2 import SERVER_STATE_SERVING

    from ._health import summary, wait_until_serving
    from ._terminal import print_json

    response = wait_until_serving(common, wait)
    if common.json:
        print_json(response)
    else:
        print(summary(response))
    if response.state != SERVER_STATE_SERVING:
        raise typer.Exit(1)


@commands.command()
@client_command
def bench(
    common: Common,
    workloads: Annotated[
        list[str],
        typer.Argument(
            metavar="WORKLOAD",
            help="single, few, chat, steady, long, prefix, agent, or a JSON Lines or ShareGPT file.",
        ),
    ],
    concurrency: Annotated[
        int | None,
        flag("--concurrency", "Requests kept in flight. Default: the workload's; 64 for a file.", min=1),
    ] = None,
    rate: Annotated[
        float | None, flag("--rate", "Instead, start this many requests a second, at random.", min=0.001)
    ] = None,
    requests: Annotated[int | None, flag("--requests", "Send only each workload's first N.", min=1)] = None,
    max_new_tokens: Annotated[
        int | None, flag("--max-new-tokens", "Give every answer this length.", **_UINT32 | {"min": 1})
    ] = None,
    temperature: Annotated[float, flag("--temperature", "0 is greedy.")] = 0,
    top_p: TopP = None,
    seed: Annotated[
        int | None, flag("--seed", "Fixes the prompts, so a rerun can hit the prefix cache. Default: fresh.")
    ] = None,
    abort_every: Annotated[
        float | None,
        flag("--abort-every", "Time Abort, on extra requests this far apart.", metavar="SECONDS", min=0),
    ] = None,
    processes: Annotated[
        int | None, flag("--processes", "Processes that send. Default: half the cores, up to 8.", min=1)
    ] = None,
    wait: Wait = 0,
) -> None:
    """Measure throughput and latency under load. Exits 1 if any call fails."""
    from ._bench.run import Plan, run

    if rate and concurrency:
        raise CommandError("give --rate or --concurrency, not both")
    plan = Plan(
        concurrency=concurrency,
        rate=rate,
        requests=requests,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_p=top_p,
        seed=seed,
        abort_every=abort_every,
        processes=processes,
        wait=wait,
    )
    run(common, workloads, plan)
