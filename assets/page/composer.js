// What Gradio's message box lacks: a drop anywhere, pasted videos, and sending that loses nothing.
(() => {
  const { listen } = mull;
  const carriesFiles = (event) => event.dataTransfer?.types.includes("Files");
  const dropping = (on) => document.body.classList.toggle("dropping", on);

  function attach(event, transfer) {
    event.preventDefault();
    event.stopPropagation();
    if (document.querySelector("#page").dataset.tab === "bench") mull.tell("drop", transfer);
    else if (document.querySelector("#chats dialog.editing[open]")) mull.tell("attach-to-edit", [...transfer.files]);
    else mull.attach(transfer.files);
  }

  for (const name of ["dragenter", "dragover"]) {
    listen(name, (event) => {
      if (!carriesFiles(event)) return;
      event.preventDefault();
      event.stopPropagation();
      dropping(true);
    });
  }
  listen("dragleave", (event) => event.relatedTarget || dropping(false));
  listen("drop", (event) => {
    dropping(false);
    if (carriesFiles(event)) attach(event, event.dataTransfer);
  });
  listen("paste", (event) => {
    const { files, types } = event.clipboardData;
    // Office programs add a picture of the text that was copied; the text is what was meant.
    const text = types.includes("text/plain") && types.includes("text/html");
    if (text) event.stopPropagation();
    else if (files.length) attach(event, event.clipboardData);
  });

  // Gradio would send the text alone while a file is still on its way up, so the message waits for it.
  let held;
  function holdForUploads(event) {
    const uploading = () => document.querySelector("#message .uploading, #message .progress-bar");
    if (!uploading()) return;
    event.preventDefault();
    event.stopPropagation();
    held ??= setInterval(() => {
      if (uploading()) return;
      held = void clearInterval(held);
      setTimeout(() => document.querySelector("#message .submit-button")?.click(), 200);
    }, 100);
  }
  for (const name of ["keydown", "keypress"]) {
    listen(name, (event) => {
      if (event.key !== "Enter" || event.shiftKey || !event.target.matches("#message textarea")) return;
      if (event.isComposing || event.keyCode === 229) event.stopPropagation(); // it only confirms an IME's choice
      else holdForUploads(event);
    });
  }
  listen("click", (event) => {
    if (event.target.closest("#message .submit-button")) holdForUploads(event);
    // Stop takes the place of Send, and would get the second half of a double click.
    if (event.target.closest("#message .stop-button") && event.detail > 1) event.stopPropagation();
  });
  // Esc closes what lies over the page, or else stops the reply.
  listen("keydown", ({ key, isComposing, target }) => {
    if (key !== "Escape" || isComposing || target.type === "search") return;
    if (document.querySelector("dialog[open], :popover-open")) return;
    const first = ["#settings.open .toggle-button", "[data-drawer] #chats .shade", "#message .stop-button"];
    first.map((name) => document.querySelector(name)).find(Boolean)?.click();
  });
})();
