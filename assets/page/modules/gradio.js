// All that the page's scripts know of Gradio's markup and addresses. `ui/common/gradio_insides.py` is its twin, and
// `tests/ui/page/test_gradio_contract.py` fails when Gradio changes any of it.

export const SELECTORS = {
  textBox: "#message textarea",
  filePicker: "#message input[type=file]",
  stop: "#message .stop-button",
  toggleSettings: "#settings .toggle-button",
  closeSettings: "#settings.open .toggle-button",
  sliderBox: "#settings [type=number]",
  importPicker: "input[accept='.zip']",
  row: ".message-row",
  questionRow: ".user-row",
  question: "[data-testid=user]",
  reply: "[data-testid=bot]",
  messageText: ".md",
  thinkingPane: ".thought-group",
  log: "[role=log]",
  manifest: "link[rel=manifest]",
};

const UPLOAD_ADDRESS = "gradio_api/upload";
const PICKER_WAIT_MILLISECONDS = 50;

/** @typedef {keyof typeof SELECTORS} Part */

/**
 * @param {Part} part
 * @param {ParentNode} within
 * @returns {HTMLElement | null}
 */
export function find(part, within = document) {
  return within.querySelector(SELECTORS[part]);
}

/**
 * @param {Part} part
 * @param {ParentNode} within
 */
export function findAll(part, within = document) {
  return /** @type {HTMLElement[]} */ ([...within.querySelectorAll(SELECTORS[part])]);
}

/**
 * Returns that part of the page, if the target lies in it.
 * @param {Part} part
 * @param {EventTarget | null} target
 */
export function around(part, target) {
  return target instanceof Element ? target.closest(SELECTORS[part]) : null;
}

/** @param {string} address */
export const isEventAddress = (address) => address.includes("gradio_api/queue/join");

/** @param {string} address */
export const isUpdatesAddress = (address) => address.includes("gradio_api/queue/data");

/** @typedef {{ msg: string, event_id: string }} Message One of the stream of updates. */

/** @param {{ event_id: string }} body Of the response to an event. */
export const takenEvent = (body) => body.event_id;

/** @param {Message} message */
export const endedEvent = (message) => (message.msg === "process_completed" ? message.event_id : undefined);

/** @param {Message} message */
export const isStreamClose = (message) => message.msg === "close_stream";

/** If an event is pending, Gradio then reloads the page as soon as the server answers again. */
export const BROKEN_STREAM = { msg: "broken_connection" };

/** @param {string} address */
export const isUploadAddress = (address) => address.includes(UPLOAD_ADDRESS);

/**
 * An upload as the message box holds it.
 * @param {string} path On the server.
 * @param {string} name
 */
export function fileData(path, name) {
  const url = `gradio_api/file=${encodeURIComponent(path)}`;
  return { path, orig_name: name, url, meta: { _type: "gradio.FileData" } };
}

/**
 * Sends files to the server without putting them in the message box. The response lists their paths.
 * @param {File[]} files
 */
export function upload(files) {
  const body = new FormData();
  for (const file of files) body.append("files", file);
  return fetch(UPLOAD_ADDRESS, { method: "POST", body });
}

/**
 * Puts files in the message box, as if the user had picked them.
 * @param {Iterable<File>} files
 */
export async function attach(files) {
  const carrier = new DataTransfer();
  for (const file of files) carrier.items.add(file);
  // Gradio has no picker while the page loads, or while another file goes up.
  while (!find("filePicker")) await new Promise((resume) => setTimeout(resume, PICKER_WAIT_MILLISECONDS));
  const picker = /** @type {HTMLInputElement} */ (find("filePicker"));
  picker.files = carrier.files;
  picker.dispatchEvent(new Event("change", { bubbles: true }));
  find("textBox")?.focus();
}

/**
 * Gradio labels each message with its raw HTML, and has every update of it read out.
 * @param {Element} transcript
 */
export function nameMessages(transcript) {
  const names = /** @type {const} */ ({ question: "You", reply: "Reply" });
  for (const part of /** @type {const} */ (["question", "reply"])) {
    for (const message of findAll(part, transcript)) {
      if (message.ariaLabel !== names[part]) Object.assign(message, { ariaLabel: names[part], role: "article" });
    }
  }
  find("log", transcript)?.setAttribute("aria-live", "off");
}

find("manifest")?.setAttribute("href", "manifest.json"); // Gradio's own ignores a sub-path
mull.gradio = { find, findAll, around, upload }; // for the widgets' scripts, which are not modules
