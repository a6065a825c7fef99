// The system prompts that have names.
const { make } = mull;
const act = (action, name) => trigger("select", { action, name });

function show() {
  const chip = (name) =>
    make("li", {},
      make("button", { textContent: name, onclick: () => act("use", name) }),
      make("button", { textContent: "✕", ariaLabel: `Delete ${name}`, onclick: () => act("delete", name) }),
    );
  element.querySelector("ul").replaceChildren(...props.value.names.map(chip));
  element.querySelector(".problem").textContent = props.value.problem ?? "";
  element.querySelector(".undoable").hidden = !props.value.undoable;
  element.querySelector(".undoable span").textContent = props.value.undoable ?? "";
  if (!props.value.problem) element.querySelector("input").value = "";
}

element.addEventListener("submit", (event) => {
  event.preventDefault();
  act("save", element.querySelector("input").value);
});
element.querySelector(".undoable button").addEventListener("click", () => act("undo", ""));
watch("value", show);
show();
