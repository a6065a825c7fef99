// The microphone's button: record until it is pressed again, and add what was said to the message.

import { upload } from "./gradio.js";

/** @type {MediaRecorder | undefined} */
let recorder;

/**
 * @param {HTMLButtonElement} button
 * @param {"idle" | "recording" | "writing"} state
 */
function show(button, state) {
  const label = { idle: "Dictate", recording: "Stop dictating", writing: "Writing down what you said" }[state];
  Object.assign(button, { title: label, ariaLabel: label, disabled: state === "writing" });
  button.ariaPressed = String(state === "recording");
}

/** @param {Error} error */
function explain(error) {
  if (!navigator.mediaDevices) return "Browsers allow the microphone only over HTTPS or on localhost: open Mull so.";
  if (error.name === "NotAllowedError") return "The microphone is blocked for this page: allow it in the address bar.";
  if (error.name === "NotFoundError") return "No microphone was found: connect one, and try again.";
  return "The microphone cannot be started: close other programs that use it.";
}

/**
 * A recording that cannot be written down is attached, so that it is not lost.
 * @param {Blob} sound
 */
async function writeDown(sound) {
  const file = new File([sound], `dictation.${sound.type.includes("mp4") ? "m4a" : "webm"}`);
  try {
    const response = await upload([file]);
    if (!response.ok) throw new Error(await response.text());
    const [path] = await response.json();
    const { text } = await mull.call("uploads/dictate", { path });
    if (text) mull.tell("dictated", text);
    else mull.tell("trouble", "No speech was heard: check the microphone, and try again.");
  } catch (error) {
    mull.tell("trouble", /** @type {Error} */ (error).message);
    mull.attach([file]);
  }
}

/** @param {HTMLButtonElement} button */
async function record(button) {
  button.disabled = true; // while the browser asks for permission
  const microphone = await navigator.mediaDevices.getUserMedia({ audio: true });
  recorder = new MediaRecorder(microphone);
  recorder.ondataavailable = async ({ data }) => {
    recorder = undefined;
    for (const track of microphone.getTracks()) track.stop();
    show(button, "writing");
    await writeDown(data);
    show(button, "idle");
  };
  recorder.start();
  show(button, "recording");
}

mull.listen("click", ({ target }) => {
  const button = target instanceof Element ? target.closest("#dictate") : null;
  if (!(button instanceof HTMLButtonElement)) return;
  if (recorder) return recorder.stop();
  record(button).catch((error) => {
    show(button, "idle");
    mull.tell("trouble", explain(error));
  });
});
