function unpack(id) {
  const bytes = Uint8Array.from(atob(byId(id).textContent), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

const [library, json] = await Promise.all([unpack("plotly"), unpack("data")]);
document.head.append(Object.assign(document.createElement("script"), { textContent: library }));
const { figures, cards, lab } = JSON.parse(json);
if (lab) startLab(lab);
for (const element of document.querySelectorAll("[data-figure]")) {
  await startChart(element, figures[element.dataset.figure], cards);
  // Lets the reader scroll while the rest are drawn.
  await new Promise((resume) => setTimeout(resume));
}
