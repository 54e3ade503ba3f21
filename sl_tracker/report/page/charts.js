const PLOTLY_CONFIG = { responsive: true, displayModeBar: false, showTips: false, typesetMath: false };

function draw(element, { data, layout }) {
  const shared = {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: "#1f2933" },
    margin: { l: 10, r: 10, t: 8, b: 10 },
    legend: { orientation: "h", x: 0, xref: "container", y: 0, yref: "container", yanchor: "bottom", font: { size: 11.5 } },
    showlegend: true,
    hovermode: "closest",
    hoverlabel: { bgcolor: "white", bordercolor: "#8a949e", font: { color: "#1f2933" } },
    // On a touch screen a drag should scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
  };
  return Plotly.react(element, data, { ...shared, ...layout }, PLOTLY_CONFIG);
}

async function startChart(element, figure, cards) {
  for (const trace of figure.data) trace.text = trace.customdata?.map((number) => cards[number].hover);
  await draw(element, figure);
  element.on("plotly_click", ({ points }) => showCard(cards[points[0].customdata]));
}
