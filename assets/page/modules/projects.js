// The Projects tab: the list of projects, and one project with its search, chats, files and instructions.

import { showSource } from "./source.js";

/**
 * @typedef {{ stage: string, fraction: number }} Progress
 * @typedef {{ id: string, name: string, folders: string[], files: number, unreadable: number,
 *   progress: Progress | null, notices: string[] }} Summary
 * @typedef {Summary & { instructions: string, uploads: string[], problems: [string, string][],
 *   chats: { id: string, title: string }[] }} Project
 * @typedef {{ source: import("./source.js").Source, seconds: number | null, label: string, thumbnail: string }} Hit
 */

const { make } = mull;
/** The id of the project that is shown, or "" for the list. */
let open = "";
/** The name and the instructions as the form last had them from the server. */
let saved = "";
/** What each list was last drawn from, so that progress does not take the focus from a button. */
const drawn = new Map();
let searches = 0;
let refreshes = 0;
let uploading = "";

/** @param {string} selector */
const part = (selector) => /** @type {HTMLElement} */ (document.querySelector(`#projects ${selector}`));
/**
 * @param {string} form
 * @param {string} name
 */
const field = (form, name) => /** @type {HTMLInputElement} */ (part(`form[name=${form}] [name=${name}]`));
/** @param {number} count */
const files = (count) => `${count.toLocaleString("en")} file${count === 1 ? "" : "s"}`;
/** @param {Summary} project */
const state = ({ files: count, progress }) => [files(count), progress?.stage].filter(Boolean).join(" · ");
const edited = () => ({ name: field("edit", "title").value, instructions: field("edit", "instructions").value });

/** @param {() => Promise<unknown>} action */
async function attempt(action) {
  part(".problem").textContent = "";
  try {
    await action();
  } catch (error) {
    part(".problem").textContent = /** @type {Error} */ (error).message;
    part(".problem").scrollIntoView({ block: "nearest" });
  }
  await refresh();
}

/**
 * @template T
 * @param {string} selector
 * @param {T[]} items
 * @param {(item: T) => (Node | string)[]} row
 */
function draw(selector, items, row) {
  if (drawn.get(selector) === JSON.stringify(items)) return;
  drawn.set(selector, JSON.stringify(items));
  part(selector).replaceChildren(...items.map((item) => make("li", {}, ...row(item))));
}

/**
 * @param {string} name
 * @param {string} remark
 */
const words = (name, remark) => [make("b", { textContent: name }), make("span", { textContent: remark })];

/** @param {[name: string, kind: string]} entry */
function removable([name, kind]) {
  const button = make("button", { className: "link", textContent: "Remove", ariaLabel: `Remove ${name}` });
  const loss = kind === "Added" ? "Mull's copy is erased" : "The folder stays as it is, but its index is erased";
  button.onclick = () =>
    confirm(`Remove ${name}? ${loss}.`) && attempt(() => mull.call(`projects/${open}/remove`, { text: name }));
  return [make("div", {}, ...words(name, kind)), button];
}

/** @param {Project} project */
function showProject(project) {
  part(".one h2").textContent = project.name;
  part(".status span").textContent = uploading || state(project);
  Object.assign(part(".status progress"), { hidden: !project.progress, value: project.progress?.fraction ?? 0 });
  draw(".notices", project.notices, (notice) => [notice]);
  part(".its-chats").hidden = !project.chats.length;
  draw(".its-chats ul", project.chats, ({ id, title }) => [
    make("button", { textContent: title, onclick: () => mull.tell("open-chat", { chat: id }) }),
  ]);
  /** @type {(names: string[], kind: string) => [string, string][]} */
  const of = (names, kind) => names.map((name) => [name, kind]);
  draw(".parts", [...of(project.folders, "Watched folder"), ...of(project.uploads, "Added")], removable);
  part(".unreadable").hidden = !project.unreadable;
  part(".unreadable summary").textContent = `${files(project.unreadable)} cannot be read`;
  draw(".unreadable ul", project.problems, ([name, problem]) => [make("div", {}, ...words(name, problem))]);
  if (!saved || saved === JSON.stringify(edited())) {
    field("edit", "title").value = project.name;
    field("edit", "instructions").value = project.instructions;
    saved = JSON.stringify(edited());
  }
  showWhetherEdited();
}

function showWhetherEdited() {
  part("form[name=edit] .plain").toggleAttribute("disabled", saved === JSON.stringify(edited()));
}

async function refresh() {
  if (!document.querySelector("#page[data-tab=projects]")) return;
  const own = ++refreshes;
  /** @type {{ projects: Summary[], names_folders: boolean } | null} */
  const all = await mull.call("projects/").catch(() => null);
  const isThere = all?.projects.some(({ id }) => id === open);
  const project = isThere ? await mull.call(`projects/${open}`).catch(() => null) : null;
  if (!all || own !== refreshes) return;
  if (!isThere) open = "";
  part(".view").classList.toggle("names-folders", all.names_folders);
  draw(".listed", all.projects, (listed) => [
    make("button", { onclick: () => go(listed.id) }, ...words(listed.name, state(listed))),
  ]);
  if (project) showProject(project);
  part(".all").hidden = Boolean(open);
  part(".one").hidden = !open;
}

/** @param {string} project */
function go(project) {
  if (project !== open) {
    saved = field("search", "query").value = "";
    searches++;
    part(".hits").replaceChildren();
  }
  open = project;
  part(".problem").textContent = "";
  return refresh();
}

/**
 * From shortly before the first of the query's words, which are marked.
 * @param {string} passage
 */
function snippet(passage) {
  const text = passage.replace(/^\[[\d:]+\] /gm, "").replace(/(\s*\|)+\s*/g, " · ");
  const wanted = field("search", "query").value.match(/[\p{L}\p{N}]{4,}/gu) ?? ["(?!)"];
  const pieces = text.split(new RegExp(`(${wanted.join("|")})`, "iu"));
  if (pieces.length > 1) pieces[0] = pieces[0].replace(/^.{40,}\s(?=.{40})/s, "… ");
  return make("span", {}, ...pieces.map((textContent, at) => (at % 2 ? make("mark", { textContent }) : textContent)));
}

/** @param {Hit} hit */
function result({ source, seconds, label, thumbnail }) {
  const kind = make("i", { textContent: source.name.match(/\.(\w{1,4})$/)?.[1] ?? "txt", ariaHidden: "true" });
  const picture = thumbnail ? make("img", { src: thumbnail, alt: "", loading: "lazy" }) : kind;
  const button = make("button", {}, picture, make("div", {}, make("b", { textContent: label }), snippet(source.text)));
  button.onclick = () => showSource("open", { source, seconds }, button);
  return make("li", {}, button);
}

async function search() {
  const own = ++searches;
  /** @param {string} textContent */
  const remark = (textContent) => make("li", { className: "hint", textContent });
  /** @param {Node[]} rows */
  const show = (rows) => own === searches && part(".hits").replaceChildren(...rows);
  show([remark("Searching…")]);
  try {
    /** @type {{ hits: Hit[], notes: string[] }} */
    const { hits, notes } = await mull.call(`projects/${open}/search`, { text: field("search", "query").value });
    show([...notes.map(remark), ...(hits.length ? hits.map(result) : [remark("Nothing was found.")])]);
  } catch (error) {
    show([]);
    throw error;
  }
}

/** @param {import("./dropped.js").Dropped[]} added */
async function upload(added) {
  const project = open;
  if (!project) throw new Error("Open or make a project first, and then drop its files.");
  const problems = [];
  for (const [done, [path, file]] of added.entries()) {
    uploading = `Adding ${done + 1} of ${files(added.length)}`;
    part(".status span").textContent = uploading;
    try {
      await mull.call(`projects/${project}/files?path=${encodeURIComponent(path)}`, file);
    } catch (error) {
      problems.push(/** @type {Error} */ (error).message);
    }
  }
  uploading = "";
  if (problems.length) throw new Error([...new Set(problems)].slice(0, 5).join(" "));
}

async function save() {
  const [project, sent] = [open, edited()];
  await mull.call(`projects/${project}`, sent);
  if (project === open) saved = JSON.stringify(sent);
}

/** @type {Record<string, (form: HTMLFormElement) => Promise<unknown>>} */
const FORMS = {
  search,
  async create(form) {
    const wanted = { name: field("create", "title").value, folder: field("create", "folder").value };
    await go(await mull.call("projects/", wanted));
    form.reset();
  },
  async folders(form) {
    await mull.call(`projects/${open}/folders`, { text: field("folders", "folder").value });
    form.reset();
  },
  edit: save,
};

/** @type {Record<string, () => unknown>} */
const BUTTONS = {
  back: () => go(""),
  chat: () => mull.tell("open-chat", { project: open }),
  upload: () => part("input[type=file]").click(),
  retry: () => attempt(() => mull.call(`projects/${open}/retry`, {})),
  delete: () =>
    confirm("Delete this project? Its index, instructions and added files are erased. Its folders and chats stay.") &&
    attempt(() => mull.call(`projects/${open}/delete`, {})),
};

mull.listen("submit", (event) => {
  const form = event.target;
  if (!(form instanceof HTMLFormElement && form.closest("#projects"))) return;
  event.preventDefault();
  event.stopPropagation();
  attempt(async () => FORMS[form.name]?.(form));
});
mull.listen("click", ({ target }) => {
  if (target instanceof HTMLButtonElement && target.closest("#projects")) BUTTONS[target.name]?.();
});
mull.listen("input", ({ target }) => {
  if (target instanceof Element && target.closest("#projects form[name=edit]")) showWhetherEdited();
  if (target instanceof HTMLInputElement && target.matches("#projects [type=search]") && !target.value) {
    searches++;
    part(".hits").replaceChildren();
  }
});
mull.listen("change", ({ target }) => {
  // Leaving a field saves it, so that nothing typed is lost with the view.
  if (target instanceof Element && target.closest("#projects form[name=edit]")) attempt(save);
  if (!(target instanceof HTMLInputElement && target.matches("#projects [type=file]"))) return;
  const chosen = [...(target.files ?? [])];
  target.value = "";
  attempt(() => upload(chosen.map((file) => [file.name, file])));
});
mull.hear("drop-in-project", (dropped) => attempt(async () => upload(await dropped)));
mull.hear("projects-changed", refresh);
mull.follow("tab", refresh);

// The chat says which project it is in.
mull.follow("chats", (/** @type {{ project: { id: string, name: string } | null }} */ { project }) => {
  document.body.classList.toggle("in-project", Boolean(project));
  for (const place of document.querySelectorAll("#header .project, #welcome .project")) {
    if (!(place instanceof HTMLElement)) continue;
    place.textContent = project?.name ?? "";
    place.onclick = () => {
      go(project?.id ?? "");
      mull.showTab("projects");
    };
  }
});
