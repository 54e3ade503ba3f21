const byId = (id) => document.getElementById(id);

// MLflow shows an artifact from a blob, in a frame that may neither open a tab nor leave the page.
const inViewer = location.protocol === "blob:";

// The job that wrote this page may know MLflow by another address than the reader does.
function fromHere(url) {
  return inViewer ? (document.referrer || `${location.origin}/`) + url.slice(url.indexOf("#")) : url;
}

function showCard({ name, detail, url }) {
  byId("card-name").textContent = name;
  byId("card-detail").textContent = detail;
  byId("card-link").hidden = !url;
  if (url) {
    byId("card").querySelector("a").href = byId("card").querySelector("input").value = fromHere(url);
    byId("card-link").querySelector("button").textContent = "Copy";
  }
  byId("card").hidden = false;
}

// The browser itself opens a tab for a click with Ctrl, ⌘ or Shift, which the frame cannot forbid.
const isBlocked = (event) => inViewer && !(event.ctrlKey || event.metaKey || event.shiftKey);

function copyFrom(element, button) {
  if (element.select) element.select();
  else getSelection().selectAllChildren(element);
  // The clipboard API is closed to the viewer's frame.
  if (document.execCommand("copy")) button.textContent = "Copied";
}

function startLinks() {
  byId("card-hint").hidden = !inViewer;
  for (const link of document.querySelectorAll("a.run")) {
    link.href = fromHere(link.getAttribute("href"));
    link.onclick = (event) => {
      if (!isBlocked(event)) return;
      event.preventDefault();
      showCard({ name: link.textContent, detail: "", url: link.href });
    };
  }
  // The viewer's frame may not follow a link even to its own page.
  for (const link of document.querySelectorAll('a[href^="#"]:not(.run)')) {
    link.onclick = (event) => {
      event.preventDefault();
      byId(link.hash.slice(1)).scrollIntoView();
    };
  }
  const copy = () => copyFrom(byId("card").querySelector("input"), byId("card-link").querySelector("button"));
  byId("card-link").querySelector("button").onclick = copy;
  byId("card").querySelector("a").onclick = (event) => {
    if (!isBlocked(event)) return;
    event.preventDefault();
    copy();
  };
  byId("card-close").onclick = () => (byId("card").hidden = true);
  addEventListener("keydown", (event) => event.key === "Escape" && (byId("card").hidden = true));
}
