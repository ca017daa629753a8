// One streamed chat completion: the request's body, and the reply that grows from its events.

import { ApiError, request } from "../api.js";
import { takesPictures } from "./models.js";

const MIN_TIMED_MS = 50; // Tokens that arrive closer together than this say nothing of the model's speed.

/** `ending` is null while it streams, and then a finish reason, "stopped", "reloaded" or "error". */
export function emptyReply(model) {
  return { model: model?.id, text: "", reasoning: "", numTokens: 0, tokensPerSecond: null, ending: null, error: null };
}

export const hasOutput = (reply) => Boolean(reply.text || reply.reasoning);

/** The last of the turns is the one to answer. */
export function requestBody(turns, model, { systemPrompt, temperature }) {
  const messages = turns.flatMap(({ prompt, reply }) => [
    { role: "user", content: userContent(prompt, model) },
    { role: "assistant", content: reply.text },
  ]);
  messages.pop();
  if (systemPrompt.trim()) messages.unshift({ role: "system", content: systemPrompt });
  const streamOptions = { include_usage: true, continuous_usage_stats: true };
  return { model: model?.id, messages, temperature, stream: true, stream_options: streamOptions };
}

function userContent({ text, pictures }, model) {
  if (!pictures.length) return text;
  if (!takesPictures(model)) return `[A picture was left out.]\n${text}`;
  const parts = pictures.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return text ? [...parts, { type: "text", text }] : parts;
}

/** Fills in `reply`, and calls `onChange` as it does. Returns the finish reason, and throws if none came. */
export async function streamReply(body, reply, signal, onChange) {
  const response = await request("v1/chat/completions", { method: "POST", body: JSON.stringify(body), signal });
  let first = null; // the time and the count at the first tokens
  let finishReason = null;

  for await (const chunk of serverSentEvents(response)) {
    if (chunk.error) throw new ApiError(chunk.error.message, chunk.error.code);
    const choice = chunk.choices[0];
    reply.text += choice?.delta.content ?? "";
    reply.reasoning += choice?.delta.reasoning ?? "";
    finishReason ??= choice?.finish_reason;

    const latest = { time: performance.now(), numTokens: chunk.usage?.completion_tokens ?? 0 };
    if (latest.numTokens > reply.numTokens) {
      first ??= latest;
      reply.numTokens = latest.numTokens;
      const elapsedMs = latest.time - first.time;
      if (elapsedMs >= MIN_TIMED_MS) reply.tokensPerSecond = (1000 * (latest.numTokens - first.numTokens)) / elapsedMs;
    }
    onChange();
  }
  if (!finishReason) throw new ApiError("the connection to the server was lost");
  return finishReason;
}

/** Ends with the stream, also if that breaks off. */
async function* serverSentEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  while (true) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (partialLine + value).split("\n");
    partialLine = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data: {")) yield JSON.parse(line.slice("data: ".length));
    }
  }
}
