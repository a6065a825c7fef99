// The stream that brings Gradio the updates of its events. The server closes it when no event is pending, and Gradio
// loses track of that: an event that is taken as the stream closes gets no answer, and after an idle stream has broken,
// none does. So Gradio reads one stream that never ends, and this holds a connection for it while an event is pending.

import { BROKEN_STREAM, endedEvent, isStreamClose, takenEvent } from "./gradio.js";
import { linesOf } from "./lines.js";

/** @type {Set<string>} */
const pending = new Set();
/** @type {Set<string>} Events whose end came before the response that names them. */
const ended = new Set();
/** @type {{ connect: () => Promise<Response>, outlet: ReadableStreamDefaultController<string> } | undefined} */
let stream;
let isConnected = false;

async function relay() {
  if (isConnected) return;
  isConnected = true;
  try {
    while (stream && pending.size) {
      const response = await stream.connect();
      if (!response.ok || !response.body) throw new Error(`HTTP ${response.status}`);
      for await (const line of linesOf(response.body)) {
        if (!line.startsWith("data:")) continue;
        const message = JSON.parse(line.slice("data:".length));
        const event = endedEvent(message);
        if (event && !pending.delete(event)) ended.add(event);
        if (!isStreamClose(message)) stream?.outlet.enqueue(`${line}\n\n`);
      }
    }
  } catch {
    pending.clear();
    stream?.outlet.enqueue(`data: ${JSON.stringify(BROKEN_STREAM)}\n\n`);
  }
  isConnected = false;
}

/** @param {Response} response With which the server has taken an event. */
export async function expectUpdates(response) {
  const event = takenEvent(await response.clone().json());
  if (!ended.delete(event)) pending.add(event);
  relay();
}

/**
 * @param {Request} request Gradio aborts it before the page unloads, and makes another if the page stays.
 * @param {(request: Request) => Promise<Response>} send
 */
export function endlessUpdates(request, send) {
  const text = new ReadableStream({
    start(outlet) {
      stream = { connect: () => send(request), outlet };
      request.signal.onabort = () => {
        stream = undefined;
        outlet.error(request.signal.reason);
      };
    },
  });
  relay();
  return new Response(text.pipeThrough(new TextEncoderStream()));
}
