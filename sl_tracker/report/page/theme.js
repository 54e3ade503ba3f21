// This runs before the page is first painted. The theme is the system's until the reader switches it.
{
  const system = matchMedia("(prefers-color-scheme: dark)");
  const apply = (dark) => {
    document.documentElement.dataset.theme = dark ? "dark" : "light";
    document.getElementById("theme")?.setAttribute("aria-pressed", dark);
    dispatchEvent(new Event("themechange"));
  };
  const isDark = () => document.documentElement.dataset.theme === "dark";
  apply(system.matches);
  system.onchange = () => apply(system.matches);
  addEventListener("DOMContentLoaded", () => {
    const button = document.getElementById("theme");
    button.setAttribute("aria-pressed", isDark());
    button.onclick = () => apply(!isDark());
  });
}
