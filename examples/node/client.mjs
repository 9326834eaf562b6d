// Generates, streams, cancels and aborts.
//   npm ci && node client.mjs 127.0.0.1:50051
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import loader from "@grpc/proto-loader";

const proto = fileURLToPath(new URL("../../proto/slotline/v1/inference.proto", import.meta.url));
const { slotline } = grpc.loadPackageDefinition(loader.loadSync(proto, { enums: String, defaults: true }));
const target = process.argv[2] ?? "127.0.0.1:50051";
const client = new slotline.v1.InferenceService(target, grpc.credentials.createInsecure());
const unary = (method, ...args) => promisify(client[method]).apply(client, args);

const question = { chat: { messages: [{ role: "user", content: "Why is the sky blue?" }] }, maxNewTokens: 24 };
console.log("generate:", (await unary("generate", question)).text);

process.stdout.write("stream: ");
for await (const message of client.generateStream(question)) process.stdout.write(message.text);
console.log();

const endless = { prompt: "Once upon a time", stopping: { ignoreEos: true } };

// Cancelling frees the request's slots, through any proxy.
const cancelled = client.generateStream(endless);
await once(cancelled, "data");
cancelled.cancel();
const [error] = await once(cancelled, "error");
console.log("cancel:", grpc.status[error.code]);

// Abort works from anywhere, and the call still ends well. A proxy routes both by this metadata.
const requestId = randomUUID();
const routed = new grpc.Metadata();
routed.set("slotline-request-id", requestId);
let answer, finishReason;
for await (const message of client.generateStream(endless, routed)) {
  answer ??= await unary("abort", { requestId }, routed);
  finishReason = message.finishReason;
}
console.log("abort:", answer.aborted, finishReason);

const { load } = await unary("health", {});
console.log("free slots:", load.freeKvSlots, "of", load.totalKvSlots);
client.close();
