// What Gradio's Chatbot lacks: copying a reply as written, playing from a time, names for screen readers, and a view
// that follows the stream.
(() => {
  const { listen } = mull;

  listen("click", ({ target }) => {
    if (!target.matches(".transcript .seek")) return;
    const [digest, milliseconds] = [target.classList[1].slice(5), target.classList[2].slice(3)];
    const video = [...document.querySelectorAll(`.transcript video[src*="${digest}"]`)].pop();
    video.currentTime = milliseconds / 1000;
    video.scrollIntoView({ block: "nearest" });
    video.play().catch(() => {}); // a pause that comes first is no failure
  });

  // Gradio labels each message with its raw HTML, and has every update of it read out.
  function nameMessages(transcript) {
    for (const message of transcript.querySelectorAll("[data-testid=user], [data-testid=bot]")) {
      const name = message.dataset.testid === "user" ? "You" : "Reply";
      if (message.ariaLabel !== name) Object.assign(message, { ariaLabel: name, role: "article" });
    }
    transcript.querySelector("[role=log][aria-live=polite]")?.setAttribute("aria-live", "off");
  }

  let replying = false;
  function announceTheEnd(live) {
    const ended = live.querySelector(".reply-end");
    if (ended && replying) {
      const said = [...ended.querySelectorAll(".source, .note, .failure")].map((part) => part.textContent);
      document.querySelector("#announcer").textContent = said.join(" ");
    }
    replying = !ended && Boolean(live.querySelector(".message-row"));
  }

  listen("click", ({ target }) => {
    if (!target.matches(".transcript .footnote-ref")) return;
    const notes = target.closest(".md").querySelectorAll(".footnote > sup");
    [...notes].find((note) => note.textContent === target.textContent)?.scrollIntoView({ block: "center" });
  });

  listen("click", async ({ target }) => {
    if (!target.matches(".transcript :is(.copy-reply, .copy-code)")) return;
    const code = target.closest(".code-block")?.querySelector("code").textContent.replace(/\n$/, "");
    const text = code ?? target.parentElement.querySelector(".source").textContent;
    if (navigator.clipboard) await navigator.clipboard.writeText(text);
    target.textContent = navigator.clipboard ? "Copied" : "Copying needs HTTPS";
    setTimeout(() => (target.textContent = "Copy"), 1500);
  });

  // The view follows the reply while the user is at the bottom, and returns there with each new question.
  new MutationObserver((_, waiting) => {
    const scroller = document.querySelector("#scroller");
    const transcripts = document.querySelectorAll("#history, #live");
    if (transcripts.length < 2) return;
    waiting.disconnect();
    for (const transcript of transcripts) {
      const tidy = () => (nameMessages(transcript), transcript.id === "live" && announceTheEnd(transcript));
      new MutationObserver(tidy).observe(transcript, { childList: true, subtree: true, attributeFilter: ["aria-label"] });
      tidy();
    }
    let following = true;
    let top = 0;
    let questions = 0;
    scroller.addEventListener("scroll", () => {
      if (scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40) following = true;
      else if (scroller.scrollTop < top) following = false;
      top = scroller.scrollTop;
    });
    scroller.addEventListener("click", ({ target }) => target.closest(".thought-group, .seek") && (following = false));
    // A chat that was found by a search opens at the match, as soon as that is drawn.
    let wanted;
    function reveal() {
      const row = wanted && scroller.querySelector(`.edit.turn-${wanted.turn}`)?.closest(".message-row");
      if (!row) return;
      const ranges = [];
      const words = wanted.search.toLowerCase().split(/\s+/).filter(Boolean);
      const texts = document.createTreeWalker(scroller, NodeFilter.SHOW_TEXT);
      texts.currentNode = row;
      for (let text; (text = texts.nextNode()); ) {
        if (text.parentElement.closest(".actions")) continue;
        for (const word of words) {
          const at = text.data.toLowerCase().indexOf(word);
          if (at < 0 || at + word.length > text.length) continue;
          ranges.push(new Range());
          ranges.at(-1).setStart(text, at);
          ranges.at(-1).setEnd(text, at + word.length);
        }
      }
      CSS.highlights?.set("match", new Highlight(...ranges));
      (ranges[0]?.startContainer.parentElement ?? row).scrollIntoView({ block: "center" });
      following = false;
    }
    mull.hear("reveal", (match) => {
      wanted = match;
      reveal();
    });
    for (const name of ["wheel", "pointerdown", "keydown"]) listen(name, () => (wanted = undefined));
    const resized = new ResizeObserver(() => {
      const asked = scroller.querySelectorAll(".user-row").length;
      if (asked !== questions) following = true;
      questions = asked;
      reveal();
      if (following) scroller.scrollTop = asked ? scroller.scrollHeight : 0;
    });
    for (const box of [scroller, ...transcripts]) resized.observe(box);
  }).observe(document.documentElement, { childList: true, subtree: true });
})();
