// The list of chats, and the page's address. It also carries the transcript's buttons to Python.
const { make } = mull;
const waiting = new Map(); // by ticket
// Resolves once the server has answered: with the reason for a refusal, or with "".
function act(action, subject = null, more = {}) {
  const ticket = String(Math.random());
  trigger("select", { ...more, action, subject, ticket });
  return new Promise((resolve) => waiting.set(ticket, resolve));
}
function settle(ticket, problem) {
  waiting.get(ticket)?.(problem);
  waiting.delete(ticket);
}
const complain = (problem) => (part("nav .problem").textContent = problem);
const mark = (name, on) => document.querySelector("#page").toggleAttribute(`data-${name}`, on);
const PAGE = 50;
const KEPT_CASE = "This chat is temporary, but a case is kept on disk, with its messages and files so far.";
let most = PAGE;
let typing;
let chosen; // the chat whose menu was opened last
let deleted = []; // those that Undo would bring back
let added = []; // the uploads that were pasted or dropped into an edit

function age({ pinned, updated }) {
  if (pinned) return "Pinned";
  const days = (new Date().setHours(0, 0, 0, 0) - updated * 1000) / 86400000;
  return days <= 0 ? "Today" : days <= 1 ? "Yesterday" : days <= 7 ? "Last 7 days" : "Earlier";
}

function row(chat) {
  const link = make("a", { id: `open-${chat.id}`, href: `?chat=${chat.id}`, textContent: chat.title, title: chat.title });
  if (chat.id === props.value.open) link.ariaCurrent = "page";
  link.addEventListener("click", (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    const search = props.value.search;
    if (chat.turn) open("match", chat.id, { turn: chat.turn }).then(() => mull.tell("reveal", { turn: chat.turn, search }));
    else open("open", chat.id);
  });
  const options = make("button", { id: `options-${chat.id}`, textContent: "⋯", ariaLabel: `Options for ${chat.title}` });
  options.addEventListener("click", () => showMenu(chat, options.getBoundingClientRect()));
  const item = make("div", { className: "row" });
  item.append(link, options);
  return item;
}

function showMenu(chat, beside) {
  chosen = chat;
  Object.assign(part(".menu").style, { top: `${Math.min(beside.bottom, innerHeight - 205)}px`, left: `${beside.right - 190}px` });
  part(".pin").textContent = chat.pinned ? "Unpin" : "Pin";
  part(".menu").showPopover();
  part(".pin").focus();
}

function show() {
  if (!props.value) return;
  const { chats, more, search, open, temporary } = props.value;
  for (const [ticket, problem] of Object.entries(props.value.outcomes)) settle(ticket, problem);
  mull.tell("chats", props.value);
  mark("temporary", temporary);
  mark("begun", Boolean(open || temporary));
  const address = new URL(location);
  for (const [name, value] of [["chat", open], ["temporary", temporary && "1"], ["project", !open && props.value.project?.id]]) {
    if (value) address.searchParams.set(name, value);
    else address.searchParams.delete(name);
  }
  history.replaceState(null, "", address);
  const rows = chats.flatMap((chat, at) =>
    at && age(chats[at - 1]) === age(chat) ? [row(chat)] : [make("h3", { textContent: age(chat) }), row(chat)],
  );
  if (!chats.length) rows.push(make("p", { textContent: search ? "No chat has these words." : "Your chats will be kept here." }));
  if (more) rows.push(make("button", { className: "more", textContent: "Show more", onclick: () => look(most + PAGE) }));
  const focused = part(".list").contains(document.activeElement) && document.activeElement.id;
  part(".list").replaceChildren(...rows);
  if (focused) document.getElementById(focused)?.focus();
  if (search !== part("input").value) searchSoon(); // an older list has overtaken the search's
}

function searchSoon() {
  clearTimeout(typing);
  typing = setTimeout(look, 150, PAGE);
}

function look(count) {
  most = count;
  trigger("input", { search: part("input").value, most });
}

function showChat() {
  mark("drawer", false);
  mull.showTab("chat");
  if (matchMedia("(hover)").matches) mull.gradio.find("textBox").focus();
}

function open(action, chat, more) {
  history.pushState(null, "", location.href);
  complain("");
  showChat();
  return act(action, chat, more);
}

// The dialog stays open, with its text, until the server has taken it.
function prompt(title, text, verb, save, { hint = "", editing = false } = {}) {
  const [dialog, box] = [part("dialog"), part("textarea")];
  part("h2").textContent = title;
  part("dialog .hint").textContent = hint;
  part("dialog .problem").textContent = "";
  Object.assign(part(".save"), { textContent: verb, disabled: false });
  dialog.classList.toggle("editing", editing);
  box.value = text;
  showAdded([]);
  part("form").onsubmit = async (event) => {
    if (event.submitter !== part(".save")) return;
    event.preventDefault();
    part(".save").disabled = true;
    const problem = await save(box.value);
    part(".save").disabled = false;
    part("dialog .problem").textContent = problem;
    if (!problem) dialog.close();
  };
  dialog.showModal();
}

function showAdded(files) {
  added = files;
  const chip = (file) => {
    const remove = () => showAdded(added.filter((other) => other !== file));
    return make("li", {}, file.name, make("button", { type: "button", textContent: "✕", ariaLabel: `Remove ${file.name}`, onclick: remove }));
  };
  part("dialog ul").replaceChildren(...files.map(chip));
}

mull.hear("attach-to-edit", async (files) => {
  part(".save").disabled = true;
  const response = await mull.gradio.upload(files);
  if (response.ok) showAdded([...added, ...(await response.json()).map((path, at) => ({ path, name: files[at].name }))]);
  part("dialog .problem").textContent = response.ok ? "" : await response.text();
  part(".save").disabled = false;
});

async function download(chat, kind) {
  const response = await fetch(`export/${chat.id}.${kind}`);
  if (!response.ok) return complain(await response.text());
  const missing = decodeURIComponent(response.headers.get("Mull-Missing") ?? "");
  complain(missing && `The export leaves out what is missing from Mull's folder: ${missing}`);
  const href = URL.createObjectURL(await response.blob());
  make("a", { href, download: `${chat.title}.${kind}` }).click();
  setTimeout(URL.revokeObjectURL, 60_000, href);
}

async function remove(chat) {
  if (complain(await act("delete", chat.id))) return;
  const deletion = { id: chat.id };
  showDeleted([...deleted, deletion]);
  setTimeout(() => showDeleted(deleted.filter((other) => other !== deletion)), 1000 * (props.value.undo_seconds - 2));
}

async function signOut(everywhere) {
  try {
    await mull.call(everywhere ? "sign-out?everywhere" : "sign-out", {});
    mull.tell("signed-out");
  } catch (error) {
    complain(error.message);
  }
}

function showDeleted(chats) {
  deleted = chats;
  part(".undo").hidden = !chats.length;
  part(".undo span").textContent = chats.length > 1 ? `${chats.length} chats deleted` : "Chat deleted";
}

mull.hear("action", ({ action, turn, picture, call, model, question, answer }) => {
  if (action === "edit") prompt("Edit message", question, "Send", (text) => act(action, turn, { text, files: added }), { editing: true });
  else if (action === "case") prompt("Save as a test case: what should the answer contain?", answer, "Save", (text) => act(action, turn, { text }), { hint: props.value.temporary ? KEPT_CASE : "" });
  else act(action, turn, { picture, call, model });
});
document.addEventListener("click", ({ target }) => {
  if (target.closest("#header .new-chat")) open("open");
  if (target.closest("#header .open-chats, #chats .shade")) mark("drawer");
  if (target.closest("#chats .temporary")) open("temporary");
  if (target.closest("#chats .import")) document.querySelector("#importer").click();
  if (target.closest("#chats .menu > *")) part(".menu").hidePopover();
  if (target.closest("#chats .rename")) {
    prompt("Rename chat", chosen.title, "Save", (text) => act("rename", chosen.id, { text }));
    part("textarea").select();
  }
  if (target.matches("#chats .menu :is(.md, .zip)")) download(chosen, target.className);
  if (target.matches("#chats .sign-out")) signOut(target.matches(".everywhere"));
  if (target.closest("#chats .pin")) act(chosen.pinned ? "unpin" : "pin", chosen.id);
  if (target.closest("#chats .delete")) remove(chosen);
  if (target.closest("#chats .undo button")) {
    const undone = deleted;
    act("undo", undone.map(({ id }) => id)).then((problem) => complain(problem) || showDeleted(deleted.filter((other) => !undone.includes(other))));
  }
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && event.target === part("textarea") && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    part(".save").click();
  }
  if (event.code === "KeyO" && event.shiftKey && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    open("open");
  }
});
part("input").addEventListener("input", (event) => {
  event.stopPropagation();
  searchSoon();
});
addEventListener("popstate", () => {
  const address = new URL(location).searchParams;
  if (address.has("project")) act("project", address.get("project"));
  else act(address.has("temporary") ? "temporary" : "open", address.get("chat"));
});
mull.hear("open-chat", ({ chat, project }) => (chat ? open("open", chat) : open("project", project)));
mull.tell("theme-select", part(".theme select"));
mull.listen("change", ({ target }) => mull.gradio?.around("importPicker", target) && !target.closest("#bench") && showChat());
mull.hear("refused", (problem) => [...waiting.keys()].forEach((ticket) => settle(ticket, problem)));
mull.follow("who", ({ name, note }) => {
  [part(".who").hidden, part(".who span").textContent] = [!name && !note, name || note];
  for (const button of element.querySelectorAll(".sign-out")) button.hidden = !name;
  mark("public", Boolean(note));
});
watch("value", show);
show();
