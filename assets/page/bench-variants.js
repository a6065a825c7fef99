// The settings of a run: a card for each variant. A field left empty takes the model's default.
const SETTINGS = [
  ["think", "Thinking", ["Off", "Brief", "Auto", "Long"]],
  ["detail", "Detail", ["Low", "Normal", "High"]],
  ["model", "Model", "model"],
  ["seed", "Seed", "number"],
  ["temperature", "Temperature", "number"],
  ["top_p", "Top-p", "number"],
  ["top_k", "Top-k", "number"],
  ["presence_penalty", "Presence penalty", "number"],
  ["max_tokens", "Most tokens", "number"],
  ["look_again", "Look again", ["Off", "On"]],
  ["tools", "MCP tools", ["Off", "On"]],
  ["prompt", "Prompt", "text", "The question; write {question} to keep it"],
  ["system", "System prompt", "text", "None"],
  ["json_schema", "JSON schema", "text", '{"type": "object", "properties": …}'],
];
const ALWAYS_SHOWN = 3;
const USUAL = { think: "Auto", detail: "Normal", seed: 1 };

function settingField([name, label, kind, hint], variant, changed) {
  const field = Array.isArray(kind)
    ? make("select", {}, ...kind.map((choice) => make("option", { textContent: choice })))
    : kind === "text"
      ? make("textarea", { rows: 1, placeholder: hint })
      : make("input", kind === "number" ? { type: "number", step: "any", placeholder: "Default" } : { placeholder: "The one in use" });
  if (kind === "model") field.setAttribute("list", "bench-models");
  const value = variant[name] === true ? "On" : (variant[name] ?? (kind[1] === "On" ? "Off" : ""));
  Object.assign(field, { ariaLabel: label, value: typeof value === "object" ? JSON.stringify(value) : value });
  field.addEventListener("input", () => {
    if (field.value.trim()) variant[name] = field.value;
    else delete variant[name];
    changed();
  });
  return make("label", { className: name }, label, field);
}

function showVariants(place, variants, most, changed) {
  const again = (change) => () => {
    change();
    showVariants(place, variants, most, changed);
    changed();
  };
  const cards = variants.map((variant, at) => {
    const letter = "ABCD"[at];
    const others = Object.keys(variant).filter((name) => !SETTINGS.some(([known]) => known === name)); // of a run from the command line
    const settings = [...SETTINGS, ...others.map((name) => [name, name, typeof variant[name] === "number" ? "number" : "text", "Default"])];
    const fields = settings.map((setting) => settingField(setting, variant, changed));
    const open = settings.slice(ALWAYS_SHOWN).some(([name]) => String(variant[name] ?? "") !== String(USUAL[name] ?? ""));
    return make("fieldset", { ariaLabel: most > 1 ? `Settings of ${letter}` : "Settings" },
      variants.length > 1 && make("header", {},
        make("span", { className: `letter variant-${at}`, textContent: letter }),
        make("button", { textContent: "✕", ariaLabel: `Remove variant ${letter}`, onclick: again(() => variants.splice(at, 1)) }),
      ),
      make("div", {}, ...fields.slice(0, ALWAYS_SHOWN)),
      make("details", { open }, make("summary", { textContent: "Sampling, prompts and schema" }), make("div", {}, ...fields.slice(ALWAYS_SHOWN))),
    );
  });
  const add = make("button", { className: "link", textContent: "Add a variant", onclick: again(() => variants.push({ ...variants.at(-1) })) });
  place.replaceChildren(make("div", {}, ...cards), variants.length < most ? add : "");
}
