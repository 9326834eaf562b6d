"""One tool loop for each library and API. Each returns the text that was streamed after the tool's result."""

import asyncio
import json
import os
import sys
import traceback
from functools import partial

MODEL = "small"
QUESTION, RESULT, REPORT = (os.environ[name] for name in ("QUESTION", "RESULT", "REPORT"))
asked = []


def get_weather(city: str) -> str:
    """Gives today's weather."""
    asked.append(city)
    return RESULT


async def openai_agents():
    from agents import Agent, Runner, function_tool

    run = Runner.run_streamed(Agent(name="Guide", model=MODEL, tools=[function_tool(get_weather)]), QUESTION)
    events = [event.data async for event in run.stream_events() if event.type == "raw_response_event"]
    assert run.final_output == REPORT
    return "".join(event.delta for event in events if event.type == "response.output_text.delta")


async def pydantic_ai(provider):
    from pydantic_ai import Agent, PartEndEvent, TextPart

    agent = Agent(f"{provider}:{MODEL}", tools=[get_weather])
    async with agent.run_stream_events(QUESTION) as stream:
        events = [event async for event in stream]
    assert events[-1].result.output == REPORT
    parts = [event.part for event in events if isinstance(event, PartEndEvent)]
    return "".join(part.content for part in parts if isinstance(part, TextPart))


async def langchain(provider, **options):
    from langchain.agents import create_agent
    from langchain.chat_models import init_chat_model

    agent = create_agent(init_chat_model(f"{provider}:{MODEL}", **options), [get_weather])
    stream = agent.stream({"messages": [{"role": "user", "content": QUESTION}]}, stream_mode="messages")
    return "".join(chunk.text for chunk, source in stream if source["langgraph_node"] == "model")


async def litellm(provider):
    import litellm

    litellm.telemetry, litellm.suppress_debug_info = False, True
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": parameters}}]
    messages = [{"role": "user", "content": QUESTION}]
    for _ in range(2):
        chunks = list(litellm.completion(f"{provider}/{MODEL}", messages, tools=tools, stream=True))
        message = litellm.stream_chunk_builder(chunks).choices[0].message
        messages.append(message)
        for call in message.tool_calls or ():
            result = get_weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return message.content


async def instructor(provider):
    """It has no loop: it streams one forced call into a model."""
    import instructor
    import pydantic

    # The script calls PartialWeather, which is instructor's name for a Weather that it streams.
    model, named = (pydantic.create_model(name, city=str) for name in ("Weather", "PartialWeather"))
    client = instructor.from_provider(f"{provider}/{MODEL}")
    messages = [{"role": "user", "content": "How is Oslo for visitors?"}]
    *_, last = client.create_partial(messages=messages, response_model=model)
    whole = client.create(messages=messages, response_model=named)
    assert whole.city == last.city, (whole, last)
    get_weather(last.city)


LOOPS = {
    "openai-agents": openai_agents,
    "pydantic-ai-chat": partial(pydantic_ai, "openai-chat"),
    "pydantic-ai-responses": partial(pydantic_ai, "openai-responses"),
    "pydantic-ai-messages": partial(pydantic_ai, "anthropic"),
    "langchain-chat": partial(langchain, "openai"),
    "langchain-responses": partial(langchain, "openai", use_responses_api=True),
    "langchain-messages": partial(langchain, "anthropic"),
    "instructor-chat": partial(instructor, "openai"),
    "instructor-messages": partial(instructor, "anthropic"),
    "litellm-chat": partial(litellm, "openai"),
    "litellm-messages": partial(litellm, "anthropic"),
}


async def main(names):
    failures = 0
    for name in names:
        asked.clear()
        try:
            text = await LOOPS[name]()
            assert asked == ["Oslo"], asked
            assert name.startswith("instructor") or text.endswith(REPORT), text
            print(f"{name}: passed", flush=True)
        except Exception:
            failures += 1
            print(f"{name}: FAILED\n{traceback.format_exc()}", flush=True)
    return failures


if __name__ == "__main__":
    sys.exit(asyncio.run(main(sys.argv[1:] or LOOPS)))
