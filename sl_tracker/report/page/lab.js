// Every number here was computed in Python. This file only looks them up and prints them.
const short = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 });
const amount = (value) => short.format(value).replace("K", "k");
const rough = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 2 }).format;
const percent = new Intl.NumberFormat("en-US", { style: "percent" }).format;
const digits = (value) => value.toPrecision(4);

function duration({ days }) {
  const [count, unit] = days >= 2 ? [days, "days"] : days >= 1 / 12 ? [days * 24, "hours"] : [days * 1440, "minutes"];
  return `${rough(count)} ${unit}`;
}

function rowOf(columns, index) {
  return Object.fromEntries(Object.entries(columns).map(([name, values]) => [name, values[index]]));
}

function lookUp(lab, form) {
  const [budget, served, quality, size] = ["budget", "served", "quality", "size"].map((name) => +form[name].value);
  const costsAt = (step) => step * lab.labels.served.length + served;
  const bestAt = (step) => costsAt(step) * lab.labels.quality.length + quality;
  const first = bestAt(budget) * lab.sizes.length;
  const best = { ...rowOf(lab.best, bestAt(budget)), extra_loss: 0, wasted: 0 };
  const sized = {
    params: lab.sizes[size],
    ...rowOf(lab.valleys, first + size),
    ...rowOf(lab.costs, costsAt(budget) * lab.sizes.length + size),
  };
  return {
    budget: lab.budgets[budget],
    best,
    yours: form.follow.checked ? best : sized,
    valley: lab.valleys.loss.slice(first, first + lab.sizes.length),
    ridge: lab.budgets.map((_, step) => (lab.best.tokens[bestAt(step)] ? lab.best.params[bestAt(step)] : null)),
  };
}

function showNumbers({ best, yours }) {
  const possible = yours.tokens !== null;
  const tile = (name, words) => {
    const [value, detail] = possible ? words() : ["–", ""];
    byId(`lab-${name}`).querySelector("strong").textContent = value;
    byId(`lab-${name}`).querySelector("span").textContent = detail;
  };
  byId("lab-impossible").hidden = possible;
  tile("run", () => [
    amount(yours.tokens),
    `${rough(yours.reach_flops)}× the largest run's compute${yours.bet ? ": a bet" : ""}`,
  ]);
  tile("loss", () => [
    digits(yours.loss),
    `${yours === best ? "" : `the best size gives ${digits(best.loss)}, `}95%: ${digits(best.low)} to ${digits(best.high)}`,
  ]);
  tile("price", () => [
    percent(yours.wasted),
    yours === best
      ? `${amount(best.valley_low)} to ${amount(best.valley_high)} do almost as well`
      : `+${rough(yours.extra_loss)} in loss against the best size, ${amount(best.params)}`,
  ]);
  tile("cost", () => [`$${amount(yours.dollars)}`, `${duration(yours)}, ${amount(yours.gpu_hours)} GPU-hours`]);
}

function move(figure, marks, axes) {
  const moving = figure.data.length - marks.length;
  const data = figure.data.map((trace, index) => ({ ...trace, ...marks[index - moving] }));
  return { data, layout: { ...structuredClone(figure.layout), ...axes } };
}

function widened(axis, sizes) {
  const ends = [...axis.range, ...sizes.flatMap((size) => [Math.log10(size / 1.5), Math.log10(size * 1.5)])];
  const range = [Math.min(...ends), Math.max(...ends)];
  return { ...axis, range, tickmode: "linear", dtick: 1, exponentformat: "B", minexponent: 1 };
}

function showCharts(lab, { budget, best, yours, valley, ridge }) {
  const at = (run, x, y) => (run.tokens === null ? { x: [], y: [] } : { x: [x], y: [y] });
  const yoursAt = (x, y) => (yours === best ? { x: [null], y: [null] } : at(yours, x, y));
  const top = Math.max(1.15 * best.loss, 1.02 * yours.loss) || 1;
  const bottom = best.loss - 0.12 * (top - best.loss);
  const { valley_low: left, valley_high: right } = best;
  const valleyMarks = [
    { x: [left, right, right, left], y: [bottom, bottom, top, top] },
    { x: lab.sizes, y: valley },
    at(best, best.params, best.loss),
    yoursAt(yours.params, yours.loss),
  ];
  const yaxis = { ...lab.valley.layout.yaxis, range: [bottom, top], tickmode: "auto" };
  const xaxis = widened(lab.valley.layout.xaxis, [best.params / 3, yours.params]);
  draw(byId("lab-valley"), move(lab.valley, valleyMarks, { xaxis, yaxis }));
  const sizes = widened(lab.ridge.layout.yaxis, [best.params, yours.params]);
  const ridgeMarks = [{ x: lab.budgets, y: ridge }, at(best, budget, best.params), yoursAt(budget, yours.params)];
  draw(byId("lab-ridge"), move(lab.ridge, ridgeMarks, { yaxis: sizes }));
}

function startLab(lab) {
  const form = document.querySelector("#lab form").elements;
  form.size.max = lab.sizes.length - 1;
  for (const [name, labels] of Object.entries(lab.labels)) {
    form[name].max = labels.length - 1;
    form[name].value = lab.start[name];
  }
  const say = (name, text) => (form[`${name}_text`].value = form[name].ariaValueText = text);
  const update = (event) => {
    if (event?.target === form.size) form.follow.checked = false;
    const state = lookUp(lab, form);
    if (form.follow.checked) {
      const gaps = lab.sizes.map((size) => Math.abs(Math.log(size / state.best.params)));
      form.size.value = gaps.indexOf(Math.min(...gaps));
    }
    for (const [name, labels] of Object.entries(lab.labels)) say(name, labels[form[name].value]);
    say("size", `${amount(state.yours.params)} ${lab.unit}`);
    showNumbers(state);
    showCharts(lab, state);
  };
  document.querySelector("#lab form").oninput = update;
  update();
}
