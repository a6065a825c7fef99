// The empty chat: a card for each example.
let shown;

function card({ file, text }, index) {
  const button = document.createElement("button");
  if (file) {
    const clip = file.endsWith(".mp4");
    const moving = { muted: true, loop: true, playsInline: true, autoplay: !matchMedia("(prefers-reduced-motion)").matches };
    const media = Object.assign(document.createElement(clip ? "video" : "img"), clip ? moving : { alt: "" });
    media.src = `examples/${file}`;
    button.append(media);
  }
  button.append(Object.assign(document.createElement("span"), { textContent: text }));
  button.addEventListener("click", () => trigger("select", { index }));
  return button;
}

function show() {
  const cards = element.querySelector(".cards");
  if (shown === JSON.stringify(props.value) && cards.children.length) return;
  shown = JSON.stringify(props.value);
  cards.replaceChildren(...props.value.map(card));
}

part("[data-tab]").onclick = (event) => {
  event.preventDefault();
  mull.showTab("models");
};
watch("value", show);
show();
