// The value has the user's choice for each upload: a stretch, pages, a region or an encoding. Modules run the dialogs.
let choices = {};

function keep(now) {
  props.value = choices = now;
  mull.tell("chosen", choices);
}

mull.hear("choose", ({ path, choice }) => {
  keep({ ...choices, [path]: { ...choices[path], ...choice } });
  setTimeout(trigger, 0, "input"); // once the value has reached Gradio
});
mull.follow("set-draft", keep);
