"""A streamed tool loop through each official client, which sends back what it got, as its manual does."""

import json

from tests.rest import agent
from tests.rest.agent import ARGUMENTS, CITY, PREAMBLE, QUESTION, REPORT, RESULT, THOUGHT
from tests.rest.test_messages import client

ASK = {"role": "user", "content": QUESTION}
WEATHER = {"name": "get_weather", "description": "Today's"}
SCHEMA = CITY | {"additionalProperties": False}


def assert_nothing_was_lost(web, prompt_tokens, call_id):
    call = {"id": call_id, "name": "get_weather", "arguments_json": ARGUMENTS}
    said = {"role": "assistant", "content": PREAMBLE, "reasoning": THOUGHT, "tool_calls": [call]}
    messages = [ASK, said, {"role": "tool", "content": RESULT, "tool_call_id": call_id}]
    tools = [WEATHER | {"parameters_json_schema": json.dumps(SCHEMA)}]
    agent.assert_same_prompt(web, prompt_tokens, messages=messages, tools=tools)


def test_chat_completions(agent_web):
    def ask(*messages):
        tools = [{"type": "function", "function": WEATHER | {"parameters": SCHEMA, "strict": True}}]
        with agent_web.openai.chat.completions.stream(
            model="small", messages=messages, tools=tools, stream_options={"include_usage": True}
        ) as stream:
            return stream.get_final_completion()

    first = ask(ASK)
    said = first.choices[0].message
    [call] = said.tool_calls
    assert (said.reasoning, said.reasoning_content, said.content) == (THOUGHT, THOUGHT, PREAMBLE)
    assert (first.choices[0].finish_reason, call.function.arguments) == ("tool_calls", ARGUMENTS)
    thought_tokens = len(agent_web.tokenize(f"<think>\n{THOUGHT}\n</think>"))
    assert first.usage.completion_tokens_details.reasoning_tokens == thought_tokens

    second = ask(ASK, said, {"role": "tool", "tool_call_id": call.id, "content": RESULT})
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == (REPORT, "stop")
    assert_nothing_was_lost(agent_web, second.usage.prompt_tokens, call.id)


def test_responses(agent_web):
    def ask(*items):
        tools = [{"type": "function", **WEATHER, "parameters": SCHEMA}]
        with agent_web.openai.responses.stream(model="small", input=list(items), tools=tools) as stream:
            return stream.get_final_response()

    first = ask(ASK)
    thought, _, call = first.output
    assert (thought.type, thought.content[0].text, first.output_text) == ("reasoning", THOUGHT, PREAMBLE)
    assert (call.name, call.arguments) == ("get_weather", ARGUMENTS)
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens

    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    second = ask(ASK, *first.output, result)
    assert (second.output_text, second.status) == (REPORT, "completed")
    assert_nothing_was_lost(agent_web, second.usage.input_tokens, call.call_id)


def test_messages(agent_web):
    def ask(*messages):
        tools = [WEATHER | {"input_schema": SCHEMA}]
        with client(agent_web).messages.stream(
            model="small", max_tokens=32000, messages=messages, tools=tools
        ) as stream:
            return stream.get_final_message()

    first = ask(ASK)
    thought, text, call = first.content
    assert (thought.thinking, text.text, first.stop_reason) == (THOUGHT, PREAMBLE, "tool_use")
    assert (call.name, call.input) == ("get_weather", json.loads(ARGUMENTS))

    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    second = ask(ASK, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]})
    assert (second.content[-1].text, second.stop_reason) == (REPORT, "end_turn")
    usage = second.usage
    assert_nothing_was_lost(agent_web, usage.input_tokens + usage.cache_read_input_tokens, call.id)
