// A card for each file in the message box. The box holds the files; the value has what the server knows of them.
const { make, count } = mull;
let files = [];
let choices = {};

function encodings(path, name, offered) {
  const options = Object.entries(offered).map(([value, script]) => make("option", { value, textContent: `${script} (${value})` }));
  const onchange = (event) => mull.tell("encoding", { path, encoding: event.target.value });
  const list = make("select", { ariaLabel: `Encoding of ${name}`, onchange }, make("option", { value: "", textContent: "Encoding: detected" }), ...options);
  list.value = choices[path]?.encoding ?? "";
  return list;
}

function card({ path, url, orig_name: name }, index) {
  const known = props.value[path] ?? {};
  const span = choices[path]?.span && `${choices[path].span.map((time) => time.toFixed(1)).join("–")} s`;
  const cost = known.tokens == null ? "" : `${count(known.tokens)} tokens`;
  const remove = () => mull.gradio.findAll("removeFile")[index].click();
  const trim = () => mull.tell("trim", { ...known, path, url, name });
  return make("li", { className: known.error ? "refused" : "" },
    known.picture ? make("img", { src: known.picture, alt: "" }) : make("i", { textContent: name.split(".").pop().slice(0, 4) }),
    make("div", {},
      make("b", { textContent: name, title: name }),
      make("span", { textContent: known.error ?? ([span || known.summary, cost].filter(Boolean).join(" · ") || "Reading…") }),
      known.seen && make("span", { textContent: `Seen as ${known.seen}` }),
      known.sample && make("span", { textContent: `Reads as “${known.sample}”` }),
      ...(known.notes ?? []).map((note) => make("span", { className: "note", textContent: note })),
      known.encodings && encodings(path, name, known.encodings),
      known.strip && make("button", { className: "trim", textContent: "Trim", ariaLabel: `Trim ${name}`, onclick: trim }),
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
}

mull.hear("draft", (now) => {
  if (JSON.stringify(now) === JSON.stringify(files)) return;
  files = now;
  show();
  if (files.length) trigger("input");
});
mull.follow("set-draft", () => trigger("apply"));
mull.hear("chosen", (now) => {
  choices = now;
  show();
});
watch("value", show);
