// The header and the banner. Its event `apply` asks for the model to be loaded again.
const part = (name) => element.querySelector(name);

let dismissed;

function show() {
  const status = props.value;
  const texts = { ...status, notices: status.notices.join(" ") };
  for (const name of ["model", "notices", "error", "stage", "again"]) {
    part(`.${name}`).textContent = texts[name] || "";
    part(`.${name}`).hidden = !texts[name];
  }
  part("progress").hidden = !status.stage;
  if (status.fraction == null) part("progress").removeAttribute("value");
  else part("progress").value = status.fraction;
  part(".banner").hidden = !((texts.notices && texts.notices !== dismissed) || status.error || status.stage);
  part(".dismiss").hidden = Boolean(status.error || status.stage);
}

document.addEventListener("click", ({ target }) => {
  if (target.closest("#header .again")) trigger("apply");
  if (target.closest("#header .dismiss")) {
    dismissed = part(".notices").textContent;
    show();
  }
  if (target.closest("#header .open-settings")) document.querySelector("#settings .toggle-button").click();
});
watch("value", show);
show();
