"""What to write in place of vLLM's common flags. They are refused, since few mean exactly what ours do."""

from collections.abc import Iterable

_ADDRESS = "use --http HOST:PORT"
_AUTOMATIC = "leave it out, as tool calls and reasoning are recognised from the chat template"
_ALWAYS = "leave it out, as that is always on"
_QUIET = "leave it out, as prompts and statistics are never logged"
_PARALLEL = "use --tensor-parallel N"
_QUANTIZE = "use --quantize fp8 or int8, or leave it out for a checkpoint that is already quantized"
_LORA = "put each adapter in a folder of its name, and use --lora-dir DIR"
_REPLICAS = "start one server for each replica"

ADVICE = {
    "--model": "give the model as the first argument, as in `slotline serve MODEL`",
    "--host": _ADDRESS,
    "--port": _ADDRESS,
    "--served-model-name": "use --served-name NAME, and --alias NAME for each further name",
    "--max-model-len": "use --max-context N",
    "--max-num-seqs": "use --max-running N",
    "--max-num-batched-tokens": "use --step-tokens N",
    "--gpu-memory-utilization": "use --memory-fraction F, which is a share of what the weights leave free",
    "--kv-cache-memory-bytes": "use --kv-slots N, which counts tokens",
    "--num-gpu-blocks-override": "use --kv-slots N, which counts tokens",
    "--kv-cache-dtype": "use --kv-dtype fp8",
    "--quantization": _QUANTIZE,
    "-q": _QUANTIZE,
    "--tensor-parallel-size": _PARALLEL,
    "-tp": _PARALLEL,
    "--pipeline-parallel-size": _PARALLEL,
    "-pp": _PARALLEL,
    "--data-parallel-size": _REPLICAS,
    "-dp": _REPLICAS,
    "--no-enable-prefix-caching": "use --no-prefix-cache",
    "--speculative-config": "use --speculate ngram or mtp, and --draft-tokens N",
    "--enable-lora": _LORA,
    "--lora-modules": _LORA,
    "--language-model-only": "use --no-images",
    "--load-format": "use --random-weights for `dummy`, and otherwise leave it out",
    "--download-dir": "set the variable HF_HUB_CACHE",
    "--api-key": "put the key in a file, and use --api-key-file FILE",
    "--ssl-certfile": "use --tls-cert FILE",
    "--ssl-keyfile": "use --tls-key FILE",
    "--ssl-ca-certs": "use --tls-client-ca FILE",
    "--allowed-origins": "use --cors-origin ORIGIN, once for each origin",
    "--otlp-traces-endpoint": "set the variable OTEL_EXPORTER_OTLP_ENDPOINT",
    "--enable-auto-tool-choice": _AUTOMATIC,
    "--tool-call-parser": _AUTOMATIC,
    "--reasoning-parser": _AUTOMATIC,
    "--enable-prefix-caching": _ALWAYS,
    "--enable-chunked-prefill": _ALWAYS,
    "--async-scheduling": _ALWAYS,
    "--scheduling-policy": "leave it out, as a request's priority always counts",
    "--enforce-eager": "leave it out, as the server always uses CUDA graphs on a GPU",
    "--block-size": "leave it out, as the KV cache has a slot for each token",
    "--swap-space": "leave it out, as a preempted request is computed again",
    "--disable-log-requests": _QUIET,
    "--disable-log-stats": _QUIET,
}


def explain(arguments: Iterable[str]) -> str:
    """A line for each of vLLM's flags among the arguments. vLLM also takes them with underscores."""
    flags = dict.fromkeys(argument.partition("=")[0].replace("_", "-") for argument in arguments)
    return "\n".join(f"{flag} is vLLM's: {ADVICE[flag]}." for flag in flags if flag in ADVICE)
