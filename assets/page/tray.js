// A card for each file in the message box. The box holds the files; the value has what the server knows of them.
const { make, count } = mull;
let files = [];
let choices = {};
let listening = {};
let openWhenRead = "";

const choose = (path, choice) => mull.tell("choose", { path, choice });
const action = (textContent, name, onclick) => make("button", { textContent, ariaLabel: `${textContent} ${name}`, onclick });

function open(dialog, { path, url, orig_name: name }) {
  const subtitles = files.map((file) => file.path).filter((other) => props.value[other]?.kind === "subtitles");
  mull.tell(`open-${dialog}`, { ...props.value[path], path, url, name, subtitles, choice: choices[path] ?? {} });
}

function actions(file, known, remove) {
  const { path, orig_name: name } = file;
  const stop = known.kind === "sound" ? remove : () => choose(path, { form: "pictures" });
  return make("nav", {},
    known.offer && action(`Use ${known.offer.words}`, `of ${name}`, () => choose(path, known.offer.choice)),
    known.duration && action(known.has_lines ? "Transcript and trim" : "Trim", name, () => open("stretch", file)),
    known.unit && action(`Choose ${known.unit}s`, `of ${name}`, () => open("pages", file)),
    known.kind === "picture" && action("Choose a region", `of ${name}`, () => open("region", file)),
    known.unheard && action("Stop listening", `to ${name}`, stop),
    known.may_listen && action("Listen", `to ${name}`, () => choose(path, { form: null })),
  );
}

function listened(path) {
  if (listening.path !== path) return "Waiting to listen…";
  const stage = listening.stage.startsWith("Listening") ? "Listening" : listening.stage;
  return `${stage}…${listening.fraction ? ` ${Math.floor(100 * listening.fraction)}%` : ""}`;
}

function encodings(path, name, offered) {
  const options = Object.entries(offered).map(([value, script]) => make("option", { value, textContent: `${script} (${value})` }));
  const onchange = (event) => choose(path, { encoding: event.target.value });
  const list = make("select", { ariaLabel: `Encoding of ${name}`, onchange }, make("option", { value: "", textContent: "Encoding: detected" }), ...options);
  list.value = choices[path]?.encoding ?? "";
  return list;
}

function card(file) {
  const { path, orig_name: name } = file;
  const known = props.value[path] ?? {};
  const times = choices[path]?.span;
  const span = times && (times[1] < 60 ? `${times.map((time) => time.toFixed(1)).join("–")} s` : times.map(mull.clockTime).join("–"));
  const cost = known.tokens == null ? "" : `${count(known.tokens)} tokens`;
  const remove = () => mull.tell("remove-upload", path);
  return make("li", { className: known.error ? "refused" : "" },
    known.picture ? make("img", { src: known.picture, alt: "" }) : make("i", { textContent: name.split(".").pop().slice(0, 4) }),
    make("div", {},
      make("b", { textContent: name, title: name }),
      make("span", { textContent: known.error ?? ([span || known.summary, cost].filter(Boolean).join(" · ") || "Reading…") }),
      known.seen && make("span", { textContent: `Seen as ${known.seen}` }),
      known.pending && make("span", { textContent: known.pending }),
      known.unheard && make("span", { className: "listening", textContent: listened(path) }),
      known.speech && make("span", { className: "said", textContent: known.speech }),
      known.sample && make("span", { textContent: `Reads as “${known.sample}”` }),
      ...(known.notes ?? []).map((note) => make("span", { className: "note", textContent: note })),
      known.encodings && encodings(path, name, known.encodings),
      actions(file, known, remove),
    ),
    make("button", { className: "remove", textContent: "✕", ariaLabel: `Remove ${name}`, onclick: remove }),
  );
}

function show() {
  element.querySelector("ul").replaceChildren(...files.map(card));
  const known = files.map(({ path }) => props.value[path] ?? {});
  const tokens = known.reduce((sum, own) => sum + (own.tokens ?? 0), 0);
  const over = known.some(({ context }) => tokens >= context);
  const total = `${files.length} files · ${count(tokens)} tokens${over ? ", more than the context holds: lower Detail, or remove some" : ""}`;
  Object.assign(element.querySelector("p"), { textContent: files.length > 1 ? total : "", className: over ? "problem" : "total" });
  const unheard = files.find(({ path }) => props.value[path]?.unheard && choices[path]?.form !== "pictures");
  mull.tell("unheard", unheard ? { path: unheard.path, span: choices[unheard.path]?.span } : null);
  const wanted = files.findLast((file) => file.orig_name === openWhenRead && props.value[file.path] && !choices[file.path]);
  if (wanted) {
    openWhenRead = "";
    open("region", wanted);
  }
}

mull.hear("draft", (now) => {
  if (JSON.stringify(now) === JSON.stringify(files)) return;
  files = now;
  show();
  if (files.length) trigger("input");
});
mull.hear("listening", (now) => {
  listening = now;
  const line = element.querySelectorAll("li")[files.findIndex(({ path }) => path === now.path)]?.querySelector(".listening");
  if (line) line.textContent = listened(now.path); // only this, or a button could be replaced in the middle of a click
});
mull.hear("heard", () => trigger("input"));
mull.hear("open-when-read", (name) => (openWhenRead = name));
mull.follow("set-draft", () => trigger("apply"));
mull.hear("chosen", (now) => {
  choices = now;
  show();
});
watch("value", show);
