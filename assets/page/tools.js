// The value lists the servers and tools that this chat has switched off. `modules/tools.js` does the rest.
const tellOff = () => mull.tell("tools-off", props.value ?? []);
watch("value", tellOff);
tellOff();
mull.hear("tool-switched", ({ key, off }) => {
  props.value = off;
  setTimeout(trigger, 0, "select", { switch: key }); // once the value has reached Gradio
});
mull.tell("tools-drawn", element);
