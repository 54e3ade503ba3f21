const PLOTLY_CONFIG = { displayModeBar: false, showTips: false, typesetMath: false, doubleClick: false };
// Below this width a chart has no room at its side, so the colour scale moves to the top.
const NARROW = 420;

const sequence = (first, last) => Array.from({ length: Math.max(last - first + 1, 0) }, (_, index) => first + index);
const tickTexts = {
  plain: (value) => `${+value.toPrecision(10)}`.replace("-", "−"),
  percent: (value) => `${tickTexts.plain(100 * value)}%`,
  size: (value) => formatSize(value, 8),
  power: (value) => {
    const [factor, exponent] = value.toExponential(8).split("e");
    const raised = [...`${+exponent}`].map((digit) => "⁰¹²³⁴⁵⁶⁷⁸⁹"[digit] ?? "⁻").join("");
    return `${+factor === 1 ? "" : `${+factor}×`}10${raised}`;
  },
};

// Gives the densest round ticks whose labels stay apart, for the range and the length that the axis has now.
function ticks({ type, range, format }, pixels, isAcross) {
  const log = type === "log";
  const [low, high] = range.map((end) => (log ? 10 ** end : end));
  const place = (value) => (pixels * ((log ? Math.log10(value) : value) - range[0])) / (range[1] - range[0]);
  const text = tickTexts[format];
  const room = (a, b) => (isAcross ? 3.7 * (text(a).length + text(b).length) + Math.max(18, pixels / 18) : Math.max(24, pixels / 16));
  const densest = (choices) =>
    choices
      .map((values) => values.filter((value) => value >= low && value <= high))
      .find((values) => values.slice(1).every((value, at) => place(value) - place(values[at]) >= room(value, values[at]))) ?? [];

  const unit = 10 ** Math.floor(Math.log10(high - low) - 1);
  const multiples = (step) => sequence(Math.ceil(low / step), Math.floor(high / step)).map((count) => count * step);
  let values = densest([1, 2, 5, 10, 20, 50, 100].map((factor) => multiples(factor * unit)));
  if (log) {
    const decades = sequence(Math.floor(range[0]), Math.ceil(range[1]));
    // Losses span less than a decade, so they are read in finer steps than sizes are.
    const fine = format === "plain" && values.length < 5 ? [[1, 1.5, 2, 3, 4, 6, 8], [1, 2, 3, 5, 7]] : [];
    const powers = densest([
      ...[...fine, [1, 2, 5], [1, 3]].map((factors) => decades.flatMap((decade) => factors.map((factor) => factor * 10 ** decade))),
      ...[1, 2, 3, 5, 10].map((every) => decades.filter((decade) => decade % every === 0).map((decade) => 10 ** decade)),
    ]);
    if (powers.length >= Math.min(values.length, 4)) values = powers;
  }
  return { tickvals: values, ticktext: values.map(text) };
}

function themed(figure) {
  const style = getComputedStyle(document.body);
  return JSON.parse(JSON.stringify(figure), (key, value) =>
    key.endsWith("color") && value.startsWith?.("var(") ? style.getPropertyValue(value.slice(4, -1)).trim() : value,
  );
}

// Draws the element's figure for the present theme, width and zoom.
function draw(element) {
  const { clientWidth: width, clientHeight: height, figure } = element;
  const { data, layout } = themed(figure);
  const [bar, narrow] = [layout.coloraxis?.colorbar, width < NARROW];
  if (narrow) {
    const everyOther = (values) => (values.length > 4 ? values.filter((_, index) => index % 2 === 0) : values);
    layout.annotations = everyOther(layout.annotations ?? []);
    if (bar) {
      Object.assign(bar, { orientation: "h", y: 1.02, tickvals: everyOther(bar.tickvals), ticktext: everyOther(bar.ticktext) });
      Object.assign(bar.title, { side: "top", font: { size: 12 } });
    }
  }
  // Margins that Plotly works out itself would have every dot drawn several times.
  const margin = { l: 62, r: bar && !narrow ? 88 : 20, t: bar && narrow ? 56 : 8, b: 46, autoexpand: false };
  for (const [name, pixels] of [["xaxis", width - margin.l - margin.r], ["yaxis", height - margin.t - margin.b]]) {
    const axis = Object.assign(layout[name], element.zoom?.[name]);
    Object.assign(axis, ticks(axis, pixels, name === "xaxis"));
  }
  const shared = themed({
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: "var(--ink)" },
    paper_bgcolor: "var(--paper)",
    plot_bgcolor: "var(--paper)",
    // The page has its own legend, which wraps like text.
    showlegend: false,
    hovermode: "closest",
    hoverlabel: { bgcolor: "var(--paper)", bordercolor: "var(--grey)", font: { color: "var(--ink)" } },
    // On a touch screen a drag should scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
  });
  element.drawnFor = `${width} ${document.documentElement.dataset.theme}`;
  return Plotly.react(element, data, { ...shared, ...layout, margin, width, height }, PLOTLY_CONFIG);
}

async function showFigure(element, figure) {
  const isFirst = !element.figure;
  Object.assign(element, { figure, zoom: null });
  const drawn = draw(element);
  if (!isFirst) return;
  const refresh = () => element.drawnFor !== `${element.clientWidth} ${document.documentElement.dataset.theme}` && draw(element);
  const zoomTo = (zoom) => {
    element.zoom = zoom;
    setTimeout(() => draw(element));
  };
  new ResizeObserver(refresh).observe(element);
  addEventListener("themechange", refresh);
  await drawn;
  element.on("plotly_relayout", (changes) => {
    const { xaxis, yaxis } = element.layout;
    // A double click is followed by this event too, with no changes.
    if (Object.keys(changes).length) zoomTo({ xaxis: { range: xaxis.range }, yaxis: { range: yaxis.range } });
  });
  element.on("plotly_doubleclick", () => zoomTo(null));
}

async function startChart(element, figure, cards) {
  for (const trace of figure.data) trace.text = trace.customdata?.map((number) => cards[number].hover);
  await showFigure(element, figure);
  element.on("plotly_click", ({ points }) => showCard(cards[points[0].customdata]));
}
