// Choose a stretch of a clip. The value has the user's choice for each upload: a clip's span, or a text's encoding.
const [sliders, numbers] = ["range", "number"].map((type) => [...element.querySelectorAll(`[type=${type}]`)]);
let choices = {};
let duration;

function keep(now) {
  props.value = choices = now;
  mull.tell("chosen", choices);
}

function choose(path, choice) {
  keep({ ...choices, [path]: choice });
  setTimeout(trigger, 0, "input"); // once the value has reached Gradio
}

function show(span, source) {
  for (const inputs of [sliders, numbers]) inputs.forEach((input, side) => input === source || (input.value = span[side]));
  Object.assign(part(".kept").style, { left: `${(100 * span[0]) / duration}%`, right: `${100 - (100 * span[1]) / duration}%` });
  numbers[1].setCustomValidity(span[0] < span[1] ? "" : "The end must come after the start.");
}

mull.hear("trim", (clip) => {
  duration = Math.ceil(clip.duration * 10) / 10;
  for (const input of [...sliders, ...numbers]) input.max = duration;
  part("h2").textContent = `Trim ${clip.name}`;
  part(".frames").replaceChildren(...clip.strip.map((src) => mull.make("img", { src, alt: "" })));
  const video = part("video"); // shown only if this browser can play it
  Object.assign(video, { hidden: true, src: clip.url, onloadeddata: () => (video.hidden = !video.videoWidth) });
  show(choices[clip.path]?.span ?? [0, duration]);
  part("form").onsubmit = () => {
    const span = numbers.map((input) => input.valueAsNumber);
    choose(clip.path, span[0] > 0 || span[1] < duration ? { span } : {});
  };
  part("dialog").showModal();
});
mull.hear("encoding", ({ path, encoding }) => choose(path, { encoding }));
mull.follow("set-draft", keep);
part("form").addEventListener("input", (event) => {
  event.stopPropagation();
  const inputs = event.target.type === "range" ? sliders : numbers;
  show(inputs.map((input) => input.valueAsNumber || 0), event.target);
  part("video").currentTime = event.target.valueAsNumber || 0;
});
part(".cancel").addEventListener("click", () => part("dialog").close());
