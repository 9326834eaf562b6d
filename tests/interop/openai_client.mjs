// Calls a server with OpenAI's Node client, and prints what it got as JSON.
import OpenAI from "openai";

const client = new OpenAI({ baseURL: process.argv[2], apiKey: "none", maxRetries: 0 });
const model = (await client.models.list()).data[0].id;
const hello = { model, messages: [{ role: "user", content: "Hello" }] };
const sampled = { ...hello, n: 2, seed: 1, max_completion_tokens: 5, logprobs: true };
const sky = { model, prompt: "The sky is", max_tokens: 5 };
const usage = { stream_options: { include_usage: true } };

const summary = ({ choices, usage }) => ({
  texts: choices.map((choice) => choice.message.content),
  tokens: choices.map((choice) => choice.logprobs.content.map((entry) => entry.token)),
  generated: usage.completion_tokens,
});
const seen = {
  model,
  chat: summary(await client.chat.completions.create(sampled)),
  streamedChat: summary(await client.chat.completions.stream({ ...sampled, ...usage }).finalChatCompletion()),
  text: (await client.completions.create(sky)).choices[0].text,
  streamedText: "",
};
for await (const chunk of await client.completions.create({ ...sky, stream: true })) {
  seen.streamedText += chunk.choices[0].text;
}

const schema = { type: "object", properties: { ok: { const: true } }, required: ["ok"], additionalProperties: false };
const response_format = { type: "json_schema", json_schema: { name: "answer", schema } };
seen.parsed = (await client.chat.completions.parse({ ...hello, response_format })).choices[0].message.parsed;

const tools = [{ type: "function", function: { name: "confirm", parameters: schema, strict: true } }];
const tool_choice = { type: "function", function: { name: "confirm" } };
const { tool_calls } = await client.chat.completions.stream({ ...hello, tools, tool_choice }).finalMessage();
seen.calls = tool_calls.map((call) => [call.function.name, call.function.parsed_arguments]);

const error = await client.chat.completions.create({ ...hello, top_p: 2 }).catch((error) => error);
seen.error = [error instanceof OpenAI.BadRequestError, error.param];

// Leaving the loop closes the connection.
for await (const chunk of await client.chat.completions.create({ ...hello, ignore_eos: true, stream: true })) {
  if (chunk.choices[0].delta.content) break;
}
console.log(JSON.stringify(seen));
