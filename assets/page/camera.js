// Take a picture or record a clip, and attach it. The camera is on only while the dialog is open.
const [dialog, video, record, snap] = ["dialog", "video", ".record", ".snap"].map(part);
let recorder;

function deliver(blob, suffix) {
  const time = new Date().toTimeString().slice(0, 8).replaceAll(":", "");
  dialog.close();
  mull.attach([new File([blob], `camera-${time}.${suffix}`, { type: blob.type })]);
}

function release() {
  if (recorder) recorder.ondataavailable = null;
  recorder = undefined;
  video.srcObject?.getTracks().forEach((track) => track.stop());
  video.srcObject = null;
}

function explain(error) {
  if (!navigator.mediaDevices) return "Browsers allow the camera only over HTTPS or on localhost: open Mull in that way.";
  if (error.name === "NotAllowedError") return "The camera is blocked for this page: allow it in the address bar, and try again.";
  return error.name === "NotFoundError" ? "No camera was found: connect one, and try again." : "The camera cannot be started: close other programs that use it.";
}

part(".camera-button").addEventListener("click", async () => {
  [record.textContent, part("p").textContent, video.hidden] = ["Record a clip", "", false];
  record.disabled = snap.disabled = true;
  dialog.showModal();
  try {
    video.srcObject = await navigator.mediaDevices.getUserMedia({ video: { facingMode: "environment", width: { ideal: 1280 } } });
    if (!dialog.open) release();
  } catch (error) {
    [part("p").textContent, video.hidden] = [explain(error), true];
  }
});
video.addEventListener("playing", () => (record.disabled = snap.disabled = false));
snap.addEventListener("click", () => {
  const canvas = mull.make("canvas", { width: video.videoWidth, height: video.videoHeight });
  canvas.getContext("2d").drawImage(video, 0, 0);
  canvas.toBlob((blob) => deliver(blob, "jpg"), "image/jpeg", 0.92);
});
record.addEventListener("click", () => {
  if (recorder) return recorder.stop();
  recorder = new MediaRecorder(video.srcObject);
  recorder.ondataavailable = ({ data }) => deliver(data, data.type.includes("mp4") ? "mp4" : "webm");
  recorder.start();
  [record.textContent, snap.disabled] = ["Recording: stop and attach", true];
});
part(".cancel").addEventListener("click", () => dialog.close());
dialog.addEventListener("close", release);
