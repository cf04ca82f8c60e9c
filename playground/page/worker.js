// Runs the planner off the page's thread, so that typing never waits for it.

const compiled = fetch("planner.wasm").then(async (response) => {
  if (!response.ok) throw new Error(`planner.wasm answered ${response.status}`);
  return WebAssembly.compile(await response.arrayBuffer());
});

async function ask(question) {
  // A new instance each time, so that nothing is left of the last question.
  const { exports: planner } = await WebAssembly.instantiate(await compiled);
  // Asking for the buffer may move the memory, so that is looked at afterwards.
  const buffer = (length) => {
    const start = planner.playground_buffer(length) >>> 0;
    return new Uint8Array(planner.memory.buffer, start, length);
  };
  const bytes = new TextEncoder().encode(JSON.stringify(question));
  buffer(bytes.length).set(bytes);
  return JSON.parse(new TextDecoder().decode(buffer(planner.playground_answer())));
}

addEventListener("message", async ({ data }) => {
  const failed = (error) => ({ error: { message: `The planner failed: ${error.message}` } });
  postMessage(await ask(data).catch(failed));
});
