// The list of chats, and the page's address. It also carries the transcript's buttons to Python.
const { make } = mull;
const act = (action, subject = null, text = null) => trigger("select", { action, subject, text });
const mark = (name, on) => document.querySelector("#page").toggleAttribute(`data-${name}`, on);
const PAGE = 50;
let most = PAGE;
let chosen; // the chat whose menu was opened last
let deleted = []; // those that Undo would bring back

function age(seconds) {
  const days = (new Date().setHours(0, 0, 0, 0) - seconds * 1000) / 86400000;
  return days <= 0 ? "Today" : days <= 1 ? "Yesterday" : days <= 7 ? "Last 7 days" : "Earlier";
}

function row(chat) {
  const link = make("a", { href: `?chat=${chat.id}`, textContent: chat.title, title: chat.title });
  if (chat.id === props.value.open) link.ariaCurrent = "page";
  link.addEventListener("click", (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    open("open", chat.id);
  });
  const options = make("button", { textContent: "⋯", ariaLabel: `Options for ${chat.title}` });
  options.addEventListener("click", () => showMenu(chat, options.getBoundingClientRect()));
  const item = make("div", { className: "row" });
  item.append(link, options);
  return item;
}

function showMenu(chat, beside) {
  chosen = chat;
  for (const kind of ["md", "zip"]) part(`.menu .${kind}`).href = `export/${chat.id}.${kind}`;
  Object.assign(part(".menu").style, { top: `${Math.min(beside.bottom, innerHeight - 170)}px`, left: `${beside.right - 190}px` });
  part(".menu").showPopover();
  part(".rename").focus();
}

function show() {
  if (!props.value) return;
  const { chats, more, search, open, temporary } = props.value;
  mark("temporary", temporary);
  const address = new URL(location);
  for (const [name, value] of [["chat", open], ["temporary", temporary && "1"]]) {
    if (value) address.searchParams.set(name, value);
    else address.searchParams.delete(name);
  }
  history.replaceState(null, "", address);
  const rows = chats.flatMap((chat, at) =>
    at && age(chats[at - 1].updated) === age(chat.updated) ? [row(chat)] : [make("h3", { textContent: age(chat.updated) }), row(chat)],
  );
  if (!chats.length) rows.push(make("p", { textContent: search ? "No chat has these words." : "Your chats will be kept here." }));
  if (more) rows.push(make("button", { className: "more", textContent: "Show more", onclick: () => look(most + PAGE) }));
  part(".list").replaceChildren(...rows);
}

function look(count) {
  most = count;
  trigger("input", { search: part("input").value, most });
}

function open(action, chat) {
  history.pushState(null, "", location.href);
  act(action, chat);
  mark("drawer", false);
  mull.showTab("chat");
  if (matchMedia("(hover)").matches) document.querySelector("#message textarea").focus();
}

function prompt(title, text, verb, save) {
  const [dialog, box] = [part("dialog"), part("textarea")];
  part("h2").textContent = title;
  part(".save").textContent = verb;
  [box.value, dialog.returnValue] = [text, ""];
  dialog.onclose = () => dialog.returnValue && save(box.value);
  dialog.showModal();
}

function remove(chat) {
  act("delete", chat.id);
  showDeleted([...deleted, chat.id]);
  setTimeout(() => showDeleted(deleted.filter((id) => id !== chat.id)), 1000 * (props.value.undo_seconds - 2));
}

function showDeleted(chats) {
  deleted = chats;
  part(".undo").hidden = !chats.length;
  part(".undo span").textContent = chats.length > 1 ? `${chats.length} chats deleted` : "Chat deleted";
}

document.addEventListener("click", ({ target, detail }) => {
  const button = target.closest(".transcript .actions button[class*=turn-]");
  // A second click would start a reply over; arrows may be clicked as fast as one likes.
  if (button && (detail < 2 || button.matches(".branch"))) {
    const [action, turn] = [button.classList[0], Number(button.classList[1].slice(5))];
    const typed = button.closest(".question")?.querySelector(".typed")?.textContent ?? "";
    if (action === "edit") prompt("Edit message", typed, "Send", (text) => act(action, turn, text));
    else if (action === "case") prompt("Save as a test case: what should the answer contain?", button.parentElement.querySelector(".source").textContent, "Save", (text) => act(action, turn, text));
    else act(action, turn);
  }
  if (target.closest("#header .new-chat")) open("open");
  if (target.closest("#header .open-chats, #chats .shade")) mark("drawer");
  if (target.closest("#chats .temporary")) open("temporary");
  if (target.closest("#chats .import")) document.querySelector("#importer").click();
  if (target.closest("#chats .menu > *")) part(".menu").hidePopover();
  if (target.closest("#chats .rename")) prompt("Rename chat", chosen.title, "Save", (text) => act("rename", chosen.id, text));
  if (target.closest("#chats .delete")) remove(chosen);
  if (target.closest("#chats .undo button")) {
    act("undo", deleted);
    showDeleted([]);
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
let typing;
part("input").addEventListener("input", (event) => {
  event.stopPropagation();
  clearTimeout(typing);
  typing = setTimeout(look, 150, PAGE);
});
addEventListener("popstate", () => {
  const address = new URL(location).searchParams;
  act(address.has("temporary") ? "temporary" : "open", address.get("chat"));
});
part(".sign-out").addEventListener("click", () => mull.call("sign-out", {}).finally(() => location.replace("./")));
mull.hear("who", ({ name, note }) => {
  [part(".who").hidden, part(".who span").textContent, part(".sign-out").hidden] = [!name && !note, name || note, !name];
  mark("public", Boolean(note));
});
setInterval(() => props.value?.temporary && look(most), 5 * 60_000); // or the server would take this page for closed
watch("value", show);
show();
