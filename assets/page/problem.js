// Why the last message was not sent.
const show = () => (element.querySelector("p").textContent = props.value);
watch("value", show);
// It goes when the user does something about it.
function forget({ isTrusted }) {
  if (!isTrusted || !props.value) return;
  props.value = "";
  show();
}
mull.listen("input", (event) => event.target.closest("#composer, #settings") && forget(event));
mull.listen("click", (event) => event.target.closest("#tray .remove") && forget(event));
for (const change of ["choose", "model-changed"]) mull.hear(change, () => forget({ isTrusted: true }));
mull.hear("trouble", (reason) => {
  props.value = reason;
  show();
});
mull.hear("unsaved", (reason) => {
  const known = !reason || reason === mull.told.get("connection"); // the banner says so
  element.querySelector(".unsaved").textContent = known ? "" : `This draft is not saved. ${reason}`;
});
