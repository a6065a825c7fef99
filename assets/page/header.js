// The header and the banner. Its event `apply` asks for the model to be loaded again, `select` for the one on
// offer, and `input` how it stands.

let dismissed;
let refused; // why the server no longer knows this browser
const said = () => part(".notices").textContent + part(".error").textContent;

function show() {
  const status = props.value;
  const texts = { ...status, notices: status.notices.join(" "), error: refused || status.error };
  for (const name of ["model", "runtime", "notices", "error", "stage", "again", "thinker"]) {
    part(`.${name}`).textContent = texts[name] || "";
    part(`.${name}`).hidden = !texts[name];
  }
  part("progress").hidden = !status.stage;
  if (status.fraction == null) part("progress").removeAttribute("value");
  else part("progress").value = status.fraction;
  part(".banner").hidden = !status.stage && (!said() || said() === dismissed);
  part(".dismiss").hidden = Boolean(status.stage || !status.model);
}

document.addEventListener("click", ({ target }) => {
  if (target.matches("#header [role=tab]")) mull.showTab(target.dataset.tab);
  if (target.closest("#header .again")) trigger("apply");
  if (target.closest("#header .thinker")) trigger("select");
  if (target.closest("#header .dismiss")) {
    dismissed = said();
    show();
  }
  if (target.closest("#header .open-settings")) document.querySelector("#settings .toggle-button").click();
});
mull.hear("loading", () => {
  dismissed = undefined;
  trigger("input");
});
async function identify() {
  const who = await mull.call("who").catch((error) => error);
  refused = who.message;
  if (!refused) mull.tell("who", who);
  show();
  return !refused;
}
// To whoever is signed out, Gradio says only that the connection was lost.
const unknown = ({ name, responseStatus }) => responseStatus === 401 && name.includes("/gradio_api/");
new PerformanceObserver((list) => list.getEntries().some(unknown) && identify()).observe({ type: "resource" });
// Another window may have switched the model, or signed out.
addEventListener("focus", async () => (await identify()) && trigger("input"));
identify();
watch("value", show);
show();
