// Calls to the coordinator. The credential is sent as a header and never as a cookie, so no other
// site can make the browser use it.

const KEY = "credential";

export class Problem extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export const hasCredential = () => sessionStorage.getItem(KEY) !== null;
export const keepCredential = (credential) => sessionStorage.setItem(KEY, credential);
export const forgetCredential = () => sessionStorage.removeItem(KEY);

/** Takes and gives text: a plan must go back as it came, and JavaScript rounds large numbers. */
export async function call(method, path, body) {
  let response;
  let text;
  try {
    response = await fetch(`.${path}`, {
      method,
      body,
      headers: {
        authorization: `Bearer ${sessionStorage.getItem(KEY)}`,
        "content-type": "application/json",
      },
      cache: "no-store",
      signal: AbortSignal.timeout(method === "GET" ? 15000 : 60000),
    });
    text = await response.text();
  } catch {
    throw new Problem(503, "the coordinator does not answer");
  }
  if (response.ok) return text;
  const isProblem = response.headers.get("content-type")?.includes("problem+json");
  const detail = isProblem ? JSON.parse(text).detail : `the answer was ${response.status}`;
  throw new Problem(response.status, detail);
}

export const get = async (path) => JSON.parse(await call("GET", path));

/** A template tag that escapes each value for its place in a path or a query. */
export const url = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent));
