// How much of the context the chat takes.
const meter = element.querySelector("div");

function show() {
  meter.hidden = !props.value;
  if (!props.value) return;
  const { used, context } = props.value;
  const text = `${mull.count(used)} of ${mull.count(context)} tokens`;
  Object.assign(meter, { ariaValueNow: used, ariaValueMax: context, ariaValueText: text });
  meter.title = `${text} of context are in use. When it is full, the oldest messages leave the prompt.`;
  meter.style.setProperty("--share", `${(100 * used) / context}%`);
  meter.querySelector("span").textContent = text;
}

watch("value", show);
show();
