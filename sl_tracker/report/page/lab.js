// The budget lab's form, its answer in words and charts, and the command that gives the same answer.
const BUDGETS = ["flops", "days", "dollars"];
const COUNT = { least: 100, most: 1e30, suffix: true };
// What each field takes. A field may be left empty unless it is `needed`.
const FIELDS = {
  flops: { least: 1, most: 1e60, suffix: true, example: "1e21 or 5.76e23" },
  gpus: { least: 1, most: 1e9, suffix: true, whole: true, needed: true, example: "8 or 1,024" },
  days: { least: 1e-9, most: 1e15, example: "0.5 or 30" },
  dollars: { least: 1e-9, most: 1e15, suffix: true, example: "50,000 or 2M" },
  max_params: { ...COUNT, example: "7B or 7e9" },
  params: { ...COUNT, several: true, example: "7B, or 7B 13B to choose among" },
  served_tokens: { least: 0, most: 1e30, suffix: true, example: "10T or 1e13" },
  quality: { least: 0.01, most: 100, needed: true, example: "0.5 or 2" },
  mfu: { least: 1e-9, most: 1, needed: true, example: "0.4 or 40%" },
  price: { least: 1e-9, most: 1e6, needed: true, example: "2.5" },
};

// What the reader has to change before there is an answer, and the field in which to do so.
class Refusal extends Error {
  constructor(message, field) {
    super(message);
    this.field = field;
  }
}

function readField(input) {
  const { least, most, suffix, whole, needed, several, example } = FIELDS[input.name];
  const refuse = (problem) => new Refusal(`${input.ariaLabel} ${problem}, such as ${example}.`, input);
  const readOne = (word) => {
    const text = ["dollars", "price"].includes(input.name) ? word.replace(/^\$/, "") : word;
    const value = input.name === "mfu" && text.endsWith("%") ? readNumber(text.slice(0, -1)) / 100 : readNumber(text, suffix);
    if (Number.isNaN(value)) throw refuse(`takes a positive number${suffix ? "" : " with no unit"}`);
    if (value < least) throw refuse(least < 0.01 ? "must be above zero" : `must be at least ${least}`);
    if (value > most) throw refuse(`must be at most ${formatFlops(most)}`);
    if (whole && value % 1) throw refuse("must be a whole number");
    return value;
  };
  const text = input.value.trim();
  if (!text && needed) throw refuse("needs a value");
  if (!text) return null;
  return several ? text.split(/,?\s+(?=[1-9])/).map(readOne) : readOne(text);
}

// Gives the keywords of `plan`: the report's own, with what the form holds in their place.
function readForm(lab, form) {
  const typed = Object.fromEntries(Object.keys(FIELDS).map((name) => [name, readField(form[name])]));
  const asked = { ...lab.request, ...typed, served_tokens: typed.served_tokens ?? 0 };
  const device = lab.devices[form.gpu.selectedIndex];
  const perGpuHour = device.peak * asked.mfu * 3600;
  const given = form[BUDGETS.find((name) => typed[name])];
  if (!given) throw new Refusal("Type a budget: FLOPs, days on these GPUs, or money.");
  if (asked.params && asked.max_params && Math.min(...asked.params) > asked.max_params) {
    throw new Refusal(`That model size is above the cap of ${formatSize(asked.max_params)}.`, form.params);
  }
  const budget = typed.flops ?? perGpuHour * (typed.days ? typed.days * 24 * typed.gpus : typed.dollars / typed.price);
  if (budget < lab.budgets[0] || budget > lab.budgets[1]) {
    const range = lab.budgets.map((end) => formatFlops(end)).join(" to ");
    throw new Refusal(`The lab covers ${range} FLOPs, and this is ${formatFlops(budget)}. Beyond that, ask sl-tracker plan.`, given);
  }
  return { ...asked, gpu: device.gpu, hours: typed.days && typed.days * 24, budget, perGpuHour };
}

// Only numbers and the names of known devices go into the command, so it holds no text of the user's.
function commandFor(lab, asked) {
  const always = { gpus: asked.hours, price: asked.dollars };
  const names = Object.keys(lab.defaults).filter((name) => asked[name] && (always[name] || asked[name] !== lab.defaults[name]));
  const written = (name, value) => (typeof value === "string" ? value : /params$|_tokens$/.test(name) ? formatSize(value, 15) : formatFlops(value, 15));
  const words = (name, quote) => [asked[name]].flat().map((value) => quote(written(name, value)));
  if (lab.isCustom) {
    const keywords = names.map((name) => `${name}=${name === "params" ? `[${words(name, JSON.stringify)}]` : words(name, JSON.stringify)}`);
    return `sl_tracker.plan(sl_tracker.Fit.load("fit.json"), ${keywords.join(", ")})`;
  }
  const flags = names.flatMap((name) => [`--${name.replaceAll("_", "-")}`, ...words(name, (word) => (word.includes(" ") ? `"${word}"` : word))]);
  return ["sl-tracker plan --fit fit.json", ...flags].join(" ");
}

// Gives the sentences that say why a run is a bet, which are none if it is not.
function reasonsForBet(lab, plan) {
  const listed = (parts) => new Intl.ListFormat("en-GB").format(parts);
  const scales = [plan.params, plan.tokens, plan.flops].map((amount, at) => {
    const [low, high] = lab.trusted[at];
    return { symbol: "NDC"[at], reach: amount / lab.largest[at], held: lab.supported[at], isAbove: amount > high, isBelow: amount < low };
  });
  const above = scales.filter(({ isAbove }) => isAbove);
  const below = scales.filter(({ isBelow }) => isBelow).map(({ symbol }) => symbol);
  const taken = listed(above.map(({ reach, symbol }) => `${formatRough(reach)}× the largest ${symbol}`));
  const held = listed(above.map(({ held, symbol }) => `${formatRough(held)}× in ${symbol}`));
  return [
    above.length && `It takes ${taken}, but backtests vouch only for ${held}.`,
    below.length && `No fitted run is like it: it has under half the smallest ${listed(below)}.`,
    plan.epochs > 1.001 * lab.safeEpochs &&
      `It takes ${formatRough(plan.epochs)} epochs, and the law of repeats is supported up to ${formatRough(lab.safeEpochs)}.`,
  ].filter(Boolean);
}

function tilesOf(lab, asked, plan) {
  const between = (ends, show) => ends.map((end) => show(end)).join(" to ");
  const hours = plan.flops / asked.perGpuHour;
  const [least, most] = plan.sizes;
  const atCap = plan.params >= 0.9999 * plan.tradeoff.cap;
  const interval = most > 1.01 * least ? `95%: about ${between(plan.sizes, (size) => formatSize(size, 2))}` : "";
  const serving = `; serving adds ${formatFlops(plan.serving)} FLOPs, ${formatDollars((plan.serving / asked.perGpuHour) * asked.price)}`;
  const [value, ends, inLoss] =
    lab.ceiling === null
      ? [plan.loss, plan.losses, ""]
      : [lab.ceiling - plan.loss, plan.losses.map((loss) => lab.ceiling - loss).reverse(), `; L is ${plan.loss.toPrecision(4)}`];
  return {
    size: [formatSize(plan.params), [asked.params ? "as asked" : atCap && "at the cap", interval].filter(Boolean).join("; ") || "set by the constraints"],
    run: [formatSize(plan.tokens), `${formatRough(plan.tokens / plan.params)} times N${plan.epochs ? `, ${formatRough(plan.epochs)} epochs` : ""}`],
    loss: [value.toPrecision(4), `95%: about ${between(ends, (end) => end.toPrecision(3))}${inLoss}`],
    price: [
      `${(100 * plan.wasted).toFixed(1)}%`,
      plan.isHeld
        ? `+${plan.extraLoss.toFixed(4)} in loss against the best size, ${formatSize(plan.best.params)}`
        : `${between(plan.valley, formatSize)} do almost as well`,
    ],
    cost: [formatDollars(hours * asked.price), `${formatDuration(hours / asked.gpus / 24)}, ${formatRough(hours)} GPU-hours${plan.serving ? serving : ""}`],
  };
}

function showAnswer(lab, asked, plan) {
  const model = `${formatSize(plan.params)} ${lab.sizeUnit} on ${formatSize(plan.tokens)} ${lab.dataUnit}`;
  const shares = `, spending ${formatFlops(plan.flops)} FLOPs on training and keeping ${formatFlops(plan.serving)} FLOPs for serving`;
  const serving = plan.serving ? shares : "";
  byId("lab-answer").textContent = `With ${formatFlops(plan.spent)} FLOPs, train ${model}${serving}.`;
  for (const [name, [value, detail]] of Object.entries(tilesOf(lab, asked, plan))) {
    byId(`lab-${name}`).querySelector("strong").textContent = value;
    byId(`lab-${name}`).querySelector("span").textContent = detail;
  }
  const remarks = {
    bet: reasonsForBet(lab, plan).join(" "),
    idle: plan.spent < 0.99 * asked.budget && `The limits on size or data bind, not the budget: this run uses ${formatRough((100 * plan.spent) / asked.budget, 2)}% of it.`,
    corpus: !asked.unique_tokens && lab.corpus && plan.tokens > lab.corpus &&
      `Every token is taken to be fresh, but the largest corpus that the runs recorded has ${formatSize(lab.corpus)}.`,
  };
  for (const [name, text] of Object.entries(remarks)) {
    byId(`lab-${name}`).hidden = !text;
    byId(`lab-${name}`).querySelector("p").textContent = text || "";
  }
  // Each word is kept whole, or a line would break after the dashes of a flag.
  const words = commandFor(lab, asked).split(" ").map((word) => Object.assign(document.createElement("span"), { textContent: word }));
  byId("lab-command").replaceChildren(...words.flatMap((word) => [" ", word]).slice(1));
  byId("lab-copy").textContent = "Copy";
}

function geometric(low, high, count) {
  return sequence(0, count - 1).map((step) => low * (high / low) ** (step / (count - 1)));
}

// Fills in the traces of a chart that Python laid out, and sets its axes around the given values.
function moveChart(id, { data, layout }, marks, x, y) {
  const around = (axis, values, margin) => {
    const places = values.map((value) => (axis.type === "log" ? Math.log10(value) : value));
    const [low, high] = [Math.min(...places), Math.max(...places)];
    const room = Math.max(margin * (high - low), axis.type === "log" ? 0.05 : 1e-6);
    return { ...axis, range: [low - room, high + room] };
  };
  const axes = { xaxis: around(layout.xaxis, x, 0.04), yaxis: around(layout.yaxis, y, 0.08) };
  showFigure(byId(id), { data: data.map((trace, at) => ({ ...trace, x: marks[at][0], y: marks[at][1] })), layout: { ...layout, ...axes } });
}

function showCharts(lab, asked, plan) {
  const { free, best, spent, valley: [left, right] } = plan;
  const unheld = (x, y) => (plan.isHeld ? [[x], [y]] : [[], []]);
  // The chart ends where the loss has risen this far on each side, so that both walls always show.
  const top = best.loss + Math.max(6 * asked.within, 0.04 * best.loss, 1.3 * plan.extraLoss);
  const [first, last] = free.valley(spent, top);
  const sizes = [...geometric(first, best.params, 50), ...geometric(best.params, last, 50)];
  const valley = [
    [[left, right, right, left], [0, 0, 2 * top, 2 * top]],
    [sizes, sizes.map((size) => free.lossOn(size, spent))],
    unheld(best.params, best.loss),
    [[plan.params], [plan.loss]],
  ];
  moveChart("lab-valley", lab.valley, valley, [first, last, plan.params], [best.loss, top]);

  const budgets = geometric(Math.max(asked.budget / 100, lab.budgets[0]), Math.min(asked.budget * 100, lab.budgets[1]), 25);
  const runs = budgets.map((budget) => ({ budget, ...plan.tradeoff.best(budget) })).filter((run) => run.params);
  const [x, y] = ["budget", "params"].map((name) => runs.map((run) => run[name]));
  const ends = runs.map((run) => plan.tradeoff.sizeInterval(run, run.budget));
  const ridge = [
    [[...x, ...[...x].reverse()], [...ends.map(([low]) => low), ...ends.map(([, high]) => high).reverse()]],
    [x, y],
    unheld(spent, best.params),
    [[plan.budget], [plan.params]],
  ];
  moveChart("lab-ridge", lab.ridge, ridge, [...budgets, plan.budget], [...y, ...plan.sizes, best.params]);
}

function startLab(lab) {
  const form = document.querySelector("#lab form").elements;
  const start = lab.request;
  // Each slider types round values into its field. It moves in steps of the logarithm, about a starting value.
  const sliders = {
    budget: { field: form.flops, from: start.flops, show: formatFlops },
    size: { field: form.params, from: lab.run.params, show: formatSize },
    served: { field: form.served_tokens, from: lab.run.tokens, show: formatSize, startsAtNone: true },
    worth: { field: form.quality, from: 1, show: formatFlops },
  };
  const showBudget = (asked, plan) => {
    const hours = asked.budget / asked.perGpuHour;
    form.flops.placeholder = formatFlops(asked.budget);
    form.days.placeholder = formatRough(hours / asked.gpus / 24);
    form.dollars.placeholder = formatRough(hours * asked.price);
    const values = { budget: asked.budget, size: plan.params, served: asked.served_tokens || 1e-9, worth: asked.quality };
    return Object.entries(sliders).map(([name, { from }]) => [form[name], Math.log10(values[name] / from)]);
  };
  const update = (changed) => {
    for (const name of Object.keys(FIELDS)) form[name].ariaInvalid = null;
    let refusal;
    try {
      const asked = readForm(lab, form);
      const run = solve(lab, asked, asked.budget);
      if (!run) throw new Refusal(`No allowed model fits in this budget${asked.served_tokens ? " once its serving is paid for" : ""}.`);
      if (!(run.loss > 0)) throw new Refusal("The law has no value for a run like this one.");
      const plan = describe(lab, asked, run);
      for (const [slider, place] of showBudget(asked, plan)) if (slider !== changed) slider.value = place.toFixed(2);
      showAnswer(lab, asked, plan);
      showCharts(lab, asked, plan);
    } catch (error) {
      if (!(error instanceof Refusal)) throw error;
      refusal = error;
      if (error.field) error.field.ariaInvalid = true;
      for (const name of BUDGETS) form[name].placeholder = "";
    }
    // An earlier answer must not stand under a question that it does not answer. Its space is kept, so that
    // the page does not jump while a number is half typed.
    byId("lab-result").style.visibility = refusal ? "hidden" : "";
    byId("lab-answer").hidden = Boolean(refusal);
    byId("lab-problem").hidden = !refusal;
    byId("lab-problem").textContent = refusal?.message ?? "";
  };
  const reset = () => {
    for (const [name, { suffix }] of Object.entries(FIELDS)) {
      const show = suffix && !["flops", "gpus"].includes(name) ? formatSize : formatFlops;
      form[name].value = [start[name] || []].flat().map((value) => show(value, 15)).join(" ");
    }
    form.gpu.selectedIndex = 0;
    update();
  };
  byId("lab").querySelector("form").onsubmit = (event) => event.preventDefault();
  byId("lab").querySelector("form").oninput = ({ target }) => {
    const slider = sliders[target.name];
    if (slider) {
      const isNone = slider.startsAtNone && target.value === target.min;
      slider.field.value = isNone ? "" : slider.show(slider.from * 10 ** target.value, 2);
    }
    // The budget is whichever of the three was typed last. The other two show what it comes to.
    const { name } = slider?.field ?? target;
    if (BUDGETS.includes(name)) for (const other of BUDGETS) if (other !== name) form[other].value = "";
    update(target);
  };
  byId("lab-reset").onclick = reset;
  byId("lab-copy").onclick = () => copyFrom(byId("lab-command"), byId("lab-copy"));
  reset();
}
