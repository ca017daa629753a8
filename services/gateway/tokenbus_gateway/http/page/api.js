// Requests to the gateway, with the API key. Paths are relative, so the page works under a proxy's prefix.

import { load, save } from "./session.js";

const GET_TIMEOUT_MS = 3000;

let apiKey = load("key", "");

export const hasKey = () => apiKey !== "";

export function setKey(key) {
  apiKey = key;
  save("key", key);
}

/** `code` is the gateway's error code. Both it and `status` are null where nothing gave one. */
export class ApiError extends Error {
  constructor(message, code = null, status = null) {
    super(message);
    this.code = code;
    this.status = status;
  }
}

/** Gives a successful response. Throws an ApiError, or the reason of `options.signal`. */
export async function request(path, options) {
  const headers = { "Content-Type": "application/json" };
  if (apiKey) headers.Authorization = `Bearer ${apiKey}`;
  let response;
  try {
    response = await fetch(path, { ...options, headers, cache: "no-store" });
  } catch {
    options.signal.throwIfAborted();
    throw new ApiError("the server cannot be reached");
  }
  if (!response.ok) throw await errorOf(response);
  return response;
}

/** The deadline also covers the reading of the body. */
export function get(path) {
  return request(path, { signal: AbortSignal.timeout(GET_TIMEOUT_MS) });
}

async function errorOf(response) {
  const body = await response.json().catch(() => null);
  if (body?.error?.message) return new ApiError(body.error.message, body.error.code, response.status);
  return new ApiError(`a proxy or the server answered with HTTP ${response.status}`, null, response.status);
}
