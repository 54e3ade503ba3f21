const PLOTLY_CONFIG = { responsive: true, displayModeBar: false, showTips: false, typesetMath: false, doubleClick: "reset" };

function draw(element, { data, layout }) {
  const scale = layout.coloraxis?.colorbar;
  const shared = {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: "#1f2933" },
    // Margins that Plotly works out itself would have every dot drawn several times.
    margin: { l: 62, r: scale && !scale.orientation ? 88 : 14, t: scale?.orientation ? 56 : 8, b: 46, autoexpand: false },
    // The page has its own legend, which wraps like text.
    showlegend: false,
    hovermode: "closest",
    hoverlabel: { bgcolor: "white", bordercolor: "#8a949e", font: { color: "#1f2933" } },
    // On a touch screen a drag should scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
  };
  return Plotly.react(element, data, { ...shared, ...layout }, PLOTLY_CONFIG);
}

// A phone has no width to spare, so the colour scale moves to the top and labels are thinned.
function narrow({ xaxis, coloraxis, annotations }) {
  const everyOther = (values) => (values.length > 4 ? values.filter((_, index) => index % 2 === 0) : values);
  Object.assign(xaxis, { tickvals: everyOther(xaxis.tickvals), ticktext: everyOther(xaxis.ticktext) });
  annotations.splice(0, Infinity, ...everyOther(annotations));
  if (!coloraxis) return;
  const bar = coloraxis.colorbar;
  Object.assign(bar, { orientation: "h", y: 1.02, tickvals: everyOther(bar.tickvals), ticktext: everyOther(bar.ticktext) });
  Object.assign(bar.title, { side: "top", font: { size: 12 } });
}

async function startChart(element, figure, cards) {
  for (const trace of figure.data) trace.text = trace.customdata?.map((number) => cards[number].hover);
  if (element.clientWidth < 420) narrow(figure.layout);
  await draw(element, figure);
  element.on("plotly_click", ({ points }) => showCard(cards[points[0].customdata]));
}
