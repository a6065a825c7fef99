// Light, dark, or as the system has it. The browser keeps the choice, so a phone and a desk may differ.

const KEY = "mull-theme";
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");

function stored() {
  try {
    return localStorage.getItem(KEY);
  } catch {
    return null; // a browser may deny storage to a page inside another, such as a Space
  }
}

let theme = new URL(location.href).searchParams.get("__theme") ?? stored() ?? "system";
/** @type {HTMLSelectElement | undefined} */
let select;

function apply() {
  const isDark = theme === "dark" || (theme !== "light" && systemIsDark.matches);
  if (document.body.classList.contains("dark") !== isDark) document.body.classList.toggle("dark", isDark);
  if (select) select.value = theme;
}

mull.follow("theme-select", (element) => {
  select = element;
  element.onchange = () => {
    theme = element.value;
    apply();
    const address = new URL(location.href);
    address.searchParams.delete("__theme"); // or it would overrule this choice at the next reload
    history.replaceState(null, "", address);
    localStorage.setItem(KEY, theme);
  };
  apply();
});
addEventListener("storage", ({ key, newValue }) => {
  if (key !== KEY) return;
  theme = newValue ?? "system";
  apply();
});
systemIsDark.addEventListener("change", apply);
new MutationObserver(apply).observe(document.body, { attributeFilter: ["class"] }); // Gradio follows the system alone
apply();
