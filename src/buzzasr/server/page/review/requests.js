// The review routes of the server.

import { sendRequest } from "../api.js";

const KEY_STORAGE_NAME = "buzzasr-api-key";
const TIMEOUT_MILLISECONDS = 120_000;

export function setApiKey(key) {
  sessionStorage.setItem(KEY_STORAGE_NAME, key.trim());
}

// With `fields`, the request is a POST.
export async function requestJson(path, fields) {
  const options = { body: fields && new URLSearchParams(fields), signal: AbortSignal.timeout(TIMEOUT_MILLISECONDS) };
  return JSON.parse(await sendRequest(`review/${path}`, sessionStorage.getItem(KEY_STORAGE_NAME) ?? "", options));
}

export function isConflict(error) {
  return error.cause?.status === 409;
}

export function isRejection(error) {
  return isConflict(error) || error.cause?.status === 400;
}
