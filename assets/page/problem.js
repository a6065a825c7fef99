// Why the last message was not sent.
watch("value", () => (element.querySelector("p").textContent = props.value));
// It goes when the user does something about it.
const forget = ({ isTrusted }) => isTrusted && props.value && (props.value = "");
mull.listen("input", (event) => event.target.closest("#composer, #settings") && forget(event));
mull.listen("click", (event) => event.target.closest("#tray .remove") && forget(event));
mull.hear("unsaved", (reason) => {
  const known = !reason || reason === mull.told.get("connection"); // the banner says so
  element.querySelector(".unsaved").textContent = known ? "" : `This draft is not saved. ${reason}`;
});
