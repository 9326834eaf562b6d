"""Has each agent library complete a streamed tool loop. They are bulky, so they have a Python of their own.

python -m tests.agents THEIR_PYTHON [LOOP ...]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.rest import agent

# The libraries are told the address and nothing else, except to report to nobody.
QUIET = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_MODE": "PRODUCTION",  # or it reads .env files
    "OTEL_SDK_DISABLED": "true",
}


def main(python, *loops):
    with tempfile.TemporaryDirectory() as folder, agent.serve_agent(Path(folder)) as web:
        url = f"http://{web.grpc.http}"
        addresses = {"OPENAI_BASE_URL": f"{url}/v1", "ANTHROPIC_BASE_URL": url}
        keys = {"OPENAI_API_KEY": "none", "ANTHROPIC_API_KEY": "none"}
        script = {"QUESTION": agent.QUESTION, "RESULT": agent.RESULT, "REPORT": agent.REPORT}
        environment = {"PATH": os.environ["PATH"], "HOME": folder} | QUIET | addresses | keys | script
        command = [python, "-P", Path(__file__).with_name("loops.py"), *loops]
        return subprocess.run(command, env=environment, timeout=900).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
