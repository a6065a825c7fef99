// The header and the banner. Its event `apply` asks for the model to be loaded again, `select` for the one on
// offer, and `input` how it stands.

let dismissed;
let refused; // why the page cannot reach its chats
let damage; // notices of files that were set aside
let ownModel; // the open chat's, if that is not the default one
const said = () => part(".notices").textContent + part(".error").textContent;

function show() {
  const status = props.value;
  const texts = { ...status, notices: [...status.notices, ...(damage ?? [])].join(" "), error: refused || status.error, ...(ownModel && { model: ownModel, runtime: "" }) };
  for (const name of ["model", "runtime", "notices", "error", "stage", "again", "thinker"]) {
    part(`.${name}`).textContent = texts[name] || "";
    part(`.${name}`).hidden = !texts[name];
  }
  part(".model").disabled = !status.can_switch;
  part(".model").title = [status.model, status.runtime].filter(Boolean).join(" · ");
  document.body.classList.toggle("text-only", !status.sees);
  if (status.context && status.context !== mull.told.get("context")) mull.tell("context", status.context);
  part("progress").hidden = !status.stage;
  if (status.fraction == null) part("progress").removeAttribute("value");
  else part("progress").value = status.fraction;
  part(".banner").hidden = !status.stage && (!said() || said() === dismissed);
  part(".dismiss").hidden = Boolean(status.stage || !status.model);
}

document.addEventListener("click", ({ target, detail }) => {
  if (target.matches("#header [role=tab]")) mull.showTab(target.dataset.tab);
  if (target.closest("#header .model")) mull.tell("pick-model", { beside: target });
  if (target.closest("#header .again")) trigger("apply");
  if (target.closest("#header .thinker")) trigger("select");
  if (target.closest("#header .dismiss")) {
    dismissed = said();
    show();
  }
  if (target.closest("#header .open-settings")) {
    mull.gradio.find("toggleSettings").click();
    if (!detail) setTimeout(() => document.querySelector("#system textarea").focus({ preventScroll: true }), 100); // by keyboard
  }
});
mull.hear("loading", () => {
  dismissed = undefined;
  trigger("input");
  mull.tell("action", { action: "default-model" });
});
mull.hear("chats", (chats) => {
  ownModel = chats.model;
  show();
});
mull.hear("model-changed", () => trigger("input"));
mull.follow("who", (who) => {
  damage = who.notices;
  show();
});
mull.follow("connection", (problem) => {
  refused = problem;
  show();
});
watch("value", show);
show();
